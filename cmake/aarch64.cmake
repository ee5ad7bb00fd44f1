# Cross-compiles with conda-forge's gxx_linux-aarch64, and runs the tests under qemu-user. Debian's cross compiler
# is too old for <format>. TREADLE_AARCH64_PREFIX names the conda environment; .ci/run creates the default one.
set(aarch64_prefix $ENV{HOME}/.cache/treadle/aarch64)
if(DEFINED ENV{TREADLE_AARCH64_PREFIX})
  set(aarch64_prefix $ENV{TREADLE_AARCH64_PREFIX})
endif()
set(aarch64_triple aarch64-conda-linux-gnu)

set(CMAKE_SYSTEM_NAME Linux)
set(CMAKE_SYSTEM_PROCESSOR aarch64)
set(CMAKE_C_COMPILER ${aarch64_prefix}/bin/${aarch64_triple}-gcc)
set(CMAKE_CXX_COMPILER ${aarch64_prefix}/bin/${aarch64_triple}-g++)
set(CMAKE_CROSSCOMPILING_EMULATOR qemu-aarch64 -L ${aarch64_prefix}/${aarch64_triple}/sysroot)
if(NOT EXISTS ${CMAKE_CXX_COMPILER})
  message(FATAL_ERROR "${CMAKE_CXX_COMPILER} does not exist. Install it with: micromamba create "
                      "--prefix ${aarch64_prefix} --channel conda-forge gxx_linux-aarch64")
endif()

# libstdc++ and libgomp are beside libgcc, outside the sysroot. The linker looks for an -rpath inside the
# sysroot, so it also needs -rpath-link.
execute_process(COMMAND ${CMAKE_CXX_COMPILER} -print-libgcc-file-name OUTPUT_VARIABLE aarch64_libgcc
                COMMAND_ERROR_IS_FATAL ANY)
cmake_path(GET aarch64_libgcc PARENT_PATH aarch64_runtime_directory)
set(CMAKE_EXE_LINKER_FLAGS_INIT -Wl,-rpath,${aarch64_runtime_directory},-rpath-link,${aarch64_runtime_directory})
set(CMAKE_SHARED_LINKER_FLAGS_INIT ${CMAKE_EXE_LINKER_FLAGS_INIT})

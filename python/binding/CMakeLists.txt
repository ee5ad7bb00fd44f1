find_package(OpenMP REQUIRED COMPONENTS CXX)
find_package(Python 3.10 REQUIRED COMPONENTS Interpreter Development.Module)
if(NOT nanobind_DIR)  # set by the caller when building for another interpreter
  execute_process(COMMAND ${Python_EXECUTABLE} -m nanobind --cmake_dir
                  OUTPUT_VARIABLE nanobind_ROOT OUTPUT_STRIP_TRAILING_WHITESPACE COMMAND_ERROR_IS_FATAL ANY)
endif()
find_package(nanobind CONFIG REQUIRED)

# DLPack's header comes from the apache-tvm-ffi package, which is located without importing it. When building for
# another interpreter, it is in the same environment as nanobind. A system's own copy may predate the exchange API.
execute_process(COMMAND ${Python_EXECUTABLE} -c
                        "import importlib.util as u; s = u.find_spec('tvm_ffi'); print(s.origin if s else '')"
                OUTPUT_VARIABLE tvm_ffi_module OUTPUT_STRIP_TRAILING_WHITESPACE COMMAND_ERROR_IS_FATAL ANY)
cmake_path(GET tvm_ffi_module PARENT_PATH tvm_ffi_directory)
find_path(DLPACK_INCLUDE_DIR dlpack/dlpack.h HINTS ${tvm_ffi_directory} ${nanobind_DIR}/../../tvm_ffi
          PATH_SUFFIXES include NO_DEFAULT_PATH NO_CMAKE_FIND_ROOT_PATH NO_CACHE)
if(NOT DLPACK_INCLUDE_DIR)
  message(FATAL_ERROR "dlpack/dlpack.h was not found. Run `${Python_EXECUTABLE} -m pip install apache-tvm-ffi`, "
                      "or set DLPACK_INCLUDE_DIR to the include directory of DLPack 1.2 or later.")
endif()
add_library(treadle_dlpack INTERFACE)
target_include_directories(treadle_dlpack SYSTEM INTERFACE ${DLPACK_INCLUDE_DIR})

file(GLOB binding_sources CONFIGURE_DEPENDS *.cpp)
nanobind_add_module(_core NOMINSIZE NB_SUPPRESS_WARNINGS ${binding_sources})
target_include_directories(_core PRIVATE ${PROJECT_SOURCE_DIR}/include ${PROJECT_SOURCE_DIR}/src)
# Linked as libraries, the objects follow the module's own on the link line, in their original order.
target_link_libraries(_core PRIVATE ${TREADLE_OBJECTS} ${TREADLE_LIBRARIES} treadle_dlpack)
# PyTorch loads the system's libstdc++ first, which may be older than the compiler's.
target_link_options(_core PRIVATE -static-libstdc++ -static-libgcc LINKER:--exclude-libs,ALL)
if(SKBUILD)
  install(TARGETS _core LIBRARY DESTINATION treadle)
endif()

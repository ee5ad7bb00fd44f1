# The kernels' own source, compiled as C++ over the CUDA emulator of src/cuda/ptx.
find_package(Boost CONFIG REQUIRED COMPONENTS context)
find_package(OpenMP REQUIRED COMPONENTS CXX)
file(GLOB kernels CONFIGURE_DEPENDS ${PROJECT_SOURCE_DIR}/src/cuda/kernels/*.cu)
file(GLOB sweep_kernels CONFIGURE_DEPENDS ${PROJECT_SOURCE_DIR}/src/cuda/kernels/sweep_*.cu)
set_source_files_properties(${kernels} PROPERTIES LANGUAGE CXX)
list(REMOVE_ITEM kernels ${sweep_kernels})

add_library(treadle_emulator OBJECT ${kernels} hopper_units.cpp simt.cpp runtime.cpp)
target_include_directories(treadle_emulator PUBLIC . ${PROJECT_SOURCE_DIR}/src ${PROJECT_SOURCE_DIR}/include)
target_compile_options(treadle_emulator PUBLIC -Wall -Wextra -Wno-missing-field-initializers -O1 -fno-strict-aliasing)
target_link_libraries(treadle_emulator PUBLIC Boost::context INTERFACE ${TREADLE_CPU_OBJECTS} OpenMP::OpenMP_CXX)

# Only for the compilation database.
add_library(treadle_emulator_sweep OBJECT EXCLUDE_FROM_ALL ${sweep_kernels})
target_link_libraries(treadle_emulator_sweep PRIVATE treadle_emulator)

add_executable(treadle_emulator_tests transfer.cpp ${PROJECT_SOURCE_DIR}/src/ops/backend.cpp)
target_compile_definitions(treadle_emulator_tests PRIVATE TREADLE_CUDA)
target_link_libraries(treadle_emulator_tests PRIVATE treadle_emulator treadle_cuda_tests)
add_test(NAME treadle_emulator_tests COMMAND treadle_emulator_tests)
add_test(NAME treadle_emulator_tests_on_hopper COMMAND treadle_emulator_tests --gtest_filter=-*/0:*DeathTest*)
set_tests_properties(treadle_emulator_tests_on_hopper PROPERTIES ENVIRONMENT TREADLE_EMULATE_HOPPER=1)

# Checks primitives.txt, the expected output that tools/gpu-check compares a GPU's with.
set_source_files_properties(../primitives.cu PROPERTIES LANGUAGE CXX)
add_executable(treadle_emulator_primitives ../primitives.cu hopper_units.cpp simt.cpp runtime.cpp transfer.cpp)
target_include_directories(treadle_emulator_primitives PRIVATE . ${PROJECT_SOURCE_DIR}/src ${PROJECT_SOURCE_DIR}/include)
target_compile_options(treadle_emulator_primitives PRIVATE -fno-strict-aliasing -ffp-contract=off)
target_link_libraries(treadle_emulator_primitives PRIVATE Boost::context)
add_test(NAME treadle_emulator_primitives WORKING_DIRECTORY ${CMAKE_CURRENT_SOURCE_DIR}/..
         COMMAND sh -c "'$<TARGET_FILE:treadle_emulator_primitives>' | diff primitives.txt -")

# A copy of the Python package that runs on the emulator, in python/ under the current build directory.
if(TREADLE_PYTHON)
  find_package(Python REQUIRED COMPONENTS Interpreter Development.Module)
  find_package(nanobind CONFIG REQUIRED)
  file(GLOB binding CONFIGURE_DEPENDS ${PROJECT_SOURCE_DIR}/python/binding/*.cpp)
  set(package ${CMAKE_CURRENT_BINARY_DIR}/python/treadle)
  nanobind_add_module(emulator_core NB_SUPPRESS_WARNINGS ${binding} backend.cpp)
  set_target_properties(emulator_core PROPERTIES OUTPUT_NAME _core LIBRARY_OUTPUT_DIRECTORY ${package} EXPORT_COMPILE_COMMANDS OFF)
  target_link_libraries(emulator_core PRIVATE treadle_emulator treadle_dlpack)
  file(GLOB entries CONFIGURE_DEPENDS RELATIVE ${PROJECT_SOURCE_DIR}/python/treadle ${PROJECT_SOURCE_DIR}/python/treadle/*)
  list(FILTER entries EXCLUDE REGEX "^_core|__pycache__")
  file(MAKE_DIRECTORY ${package})
  foreach(entry ${entries})
    file(CREATE_LINK ${PROJECT_SOURCE_DIR}/python/treadle/${entry} ${package}/${entry} SYMBOLIC)
  endforeach()
endif()

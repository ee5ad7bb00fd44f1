# The same tests, on a GPU and on the CUDA emulator.
find_package(GTest REQUIRED)
find_package(OpenMP REQUIRED COMPONENTS CXX)
file(GLOB sources CONFIGURE_DEPENDS *_test.cpp)
add_library(treadle_cuda_tests OBJECT ${sources})
target_include_directories(treadle_cuda_tests PRIVATE ${PROJECT_SOURCE_DIR}/include ${PROJECT_SOURCE_DIR}/src)
target_compile_options(treadle_cuda_tests PRIVATE -O0)  # compiles several times faster, and runs no kernel
target_link_libraries(treadle_cuda_tests PUBLIC GTest::gtest_main)

# Linked to the objects, since the tests read the launch log. Not a CTest, because most
# machines that build it have no GPU. tools/gpu-check runs it.
if(TREADLE_CUDA)
  add_executable(treadle_gpu_tests transfer.cu)
  target_link_libraries(treadle_gpu_tests PRIVATE treadle_cuda_tests ${TREADLE_OBJECTS} ${TREADLE_LIBRARIES})

  add_test(NAME wgmma_is_not_serialized COMMAND ${PROJECT_SOURCE_DIR}/tools/count-sass --pattern Hopper $<TARGET_OBJECTS:treadle_hopper> COMMAND_EXPAND_LISTS)
  set_tests_properties(wgmma_is_not_serialized PROPERTIES ENVIRONMENT_MODIFICATION PATH=path_list_prepend:${CUDAToolkit_BIN_DIR})

  add_executable(treadle_gpu_primitives primitives.cu transfer.cu ${PROJECT_SOURCE_DIR}/src/cuda/ptx/runtime.cu)
  target_include_directories(treadle_gpu_primitives PRIVATE ${PROJECT_SOURCE_DIR}/include ${PROJECT_SOURCE_DIR}/src)
  target_compile_options(treadle_gpu_primitives PRIVATE ${TREADLE_NVCC_FLAGS})
  target_link_libraries(treadle_gpu_primitives PRIVATE CUDA::cublas)
endif()

if(TREADLE_CUDA_EMULATOR)
  add_subdirectory(emulator)
endif()

# The program that `python -m bench.native` runs.
add_executable(time_calls arguments.cpp tensors.cpp time_calls.cpp workloads.cpp)
target_include_directories(time_calls PRIVATE ${PROJECT_SOURCE_DIR}/src)
target_compile_options(time_calls PRIVATE -Wall -Wextra -Wno-missing-field-initializers)
target_link_libraries(time_calls PRIVATE treadle::treadle)

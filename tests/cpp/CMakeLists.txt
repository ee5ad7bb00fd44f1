set(TREADLE_GTEST_SOURCE "" CACHE PATH "GoogleTest's sources, for a target that has no installed copy")
if(TREADLE_GTEST_SOURCE)
  set(BUILD_GMOCK OFF)
  add_subdirectory(${TREADLE_GTEST_SOURCE} googletest EXCLUDE_FROM_ALL)
else()
  find_package(GTest REQUIRED)
endif()

include_directories(${PROJECT_SOURCE_DIR}/src)  # for the element types

set(extract_examples ${PROJECT_SOURCE_DIR}/cmake/extract_examples.cmake)
get_target_property(public_headers treadle HEADER_SET)
add_custom_command(OUTPUT examples_test.cpp
                   COMMAND ${CMAKE_COMMAND} -DSOURCE_DIRECTORY=${PROJECT_SOURCE_DIR} -DOUTPUT=examples_test.cpp
                           -P ${extract_examples}
                   DEPENDS ${extract_examples} ${public_headers} ${PROJECT_SOURCE_DIR}/docs/cpp.md VERBATIM)

# The library does not export its ISA selection, so the tests compile it again.
add_executable(treadle_tests attention_test.cpp quantized_cache_test.cpp errors_test.cpp limits_test.cpp operators_test.cpp
               linear_test.cpp isa_selection_test.cpp ${PROJECT_SOURCE_DIR}/src/cpu/isa_selection.cpp
               ${CMAKE_CURRENT_BINARY_DIR}/examples_test.cpp)
target_link_libraries(treadle_tests PRIVATE treadle::treadle GTest::gtest_main)
add_test(NAME treadle_tests COMMAND treadle_tests)

# A separate executable, because it replaces operator new.
find_package(OpenMP REQUIRED COMPONENTS CXX)
add_executable(treadle_memory_tests allocation_tracker.cpp memory_test.cpp)
target_link_libraries(treadle_memory_tests PRIVATE treadle::treadle GTest::gtest_main OpenMP::OpenMP_CXX)
add_test(NAME treadle_memory_tests COMMAND treadle_memory_tests)
set_tests_properties(treadle_tests treadle_memory_tests PROPERTIES TIMEOUT 600)  # a hang is a failure

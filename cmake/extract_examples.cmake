# Writes the C++ examples of the public headers and of docs/cpp.md to OUTPUT, as one GoogleTest case each.
#
#   cmake -DSOURCE_DIRECTORY=<repository> -DOUTPUT=<file> -P extract_examples.cmake
#
# In a header, an example is the lines indented by "//   " after a line "// Example:".
cmake_minimum_required(VERSION 4.4)

set(source "#undef NDEBUG\n#include <gtest/gtest.h>\n\n#include <cassert>\n#include <cmath>\n")
set(tests "")

# Appends a test for each match of `pattern` in the file at `path`. The first group of the pattern is the code.
function(append_examples path pattern)
  file(READ ${path} text)
  cmake_path(GET path STEM name)
  set(count 0)
  while(text MATCHES "${pattern}")
    string(FIND "${text}" "${CMAKE_MATCH_0}" begin)
    string(LENGTH "${CMAKE_MATCH_0}" length)
    string(REPLACE "\n//   " "\n  " code "\n${CMAKE_MATCH_1}")
    math(EXPR end "${begin} + ${length}")
    string(SUBSTRING "${text}" ${end} -1 text)
    math(EXPR count "${count} + 1")
    string(APPEND tests "\nTEST(Examples, ${name}_${count}) {${code}}\n")
  endwhile()
  if(count EQUAL 0)
    message(FATAL_ERROR "${path} has no example.")
  endif()
  return(PROPAGATE tests)
endfunction()

file(GLOB headers ${SOURCE_DIRECTORY}/include/treadle/*.h)
foreach(header IN LISTS headers)
  string(APPEND source "#include \"${header}\"\n")
  append_examples(${header} "// Example:\n((//   [^\n]*\n)+)")
endforeach()
append_examples(${SOURCE_DIRECTORY}/docs/cpp.md "```cpp\n([^`]+)```")
file(WRITE ${OUTPUT} "${source}\nusing namespace treadle;\n${tests}")

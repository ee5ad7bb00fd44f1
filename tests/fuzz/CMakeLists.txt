# The library's sources are compiled again, because libFuzzer needs all of them instrumented.
find_package(OpenMP REQUIRED COMPONENTS CXX)

set(root ${PROJECT_SOURCE_DIR})
file(GLOB library CONFIGURE_DEPENDS ${root}/src/core/*.cpp ${root}/src/ops/*.cpp ${root}/src/cpu/*.cpp
     ${root}/src/cpu/*/*.cpp)
# One instruction set is enough to fuzz the arguments, so portable_isa.cpp replaces the ISA selection.
list(REMOVE_ITEM library ${root}/src/cpu/isa_dispatch.cpp ${root}/src/ops/runtime.cpp)
file(GLOB target CONFIGURE_DEPENDS *.cpp)

add_executable(fuzz_operators ${library} ${target})
target_include_directories(fuzz_operators PRIVATE ${root}/include ${root}/src)
target_compile_definitions(fuzz_operators PRIVATE TREADLE_ISA=portable TREADLE_ISA_HEADER="cpu/simd/portable.h"
                                                  TREADLE_GUARD_SCRATCH _GLIBCXX_ASSERTIONS)
set(sanitizers -fsanitize=fuzzer,address,undefined -fno-sanitize-recover=all)
# Tracing every comparison would slow the kernels' inner loops tenfold.
target_compile_options(fuzz_operators PRIVATE -O1 -gline-tables-only ${sanitizers} -fno-sanitize-coverage=trace-cmp)
target_link_options(fuzz_operators PRIVATE ${sanitizers})
target_link_libraries(fuzz_operators PRIVATE OpenMP::OpenMP_CXX)

find_package(OpenMP REQUIRED COMPONENTS CXX)

function(add_objects name)
  add_library(${name} OBJECT ${ARGN})
  target_include_directories(${name} PRIVATE ${PROJECT_SOURCE_DIR}/include ${CMAKE_CURRENT_SOURCE_DIR})
  target_compile_options(${name} PRIVATE -Wall -Wextra -Wno-missing-field-initializers -fno-math-errno)
  set(objects ${objects} $<TARGET_OBJECTS:${name}> PARENT_SCOPE)
endfunction()

file(GLOB baseline_sources CONFIGURE_DEPENDS core/*.cpp ops/*.cpp cpu/*.cpp)
list(FILTER baseline_sources EXCLUDE REGEX backend.cpp$)
add_objects(treadle_baseline ${baseline_sources})
target_compile_definitions(treadle_baseline PRIVATE TREADLE_VERSION="${PROJECT_VERSION}")
target_link_libraries(treadle_baseline PRIVATE OpenMP::OpenMP_CXX)

# The same kernel sources, once for each ISA. The arguments after its name are its flags.
file(GLOB kernel_sources CONFIGURE_DEPENDS cpu/*/*.cpp)
# Otherwise the speed of a microkernel's K loop depends on where the linker places it in a cache line.
file(GLOB compute_sources CONFIGURE_DEPENDS cpu/compute/*.cpp)
set_source_files_properties(${compute_sources} PROPERTIES COMPILE_OPTIONS -falign-loops=64)
macro(add_isa isa)
  add_objects(treadle_${isa} ${kernel_sources})
  target_compile_definitions(treadle_${isa} PRIVATE TREADLE_ISA=${isa} TREADLE_ISA_HEADER="cpu/simd/${isa}.h")
  target_compile_options(treadle_${isa} PRIVATE -ffp-contract=fast ${ARGN})
endmacro()

# Oldest first: of the copies of a shared inline function, such as the standard library's, the linker
# keeps the first, and every caller must be able to run it. A static archive would not keep this order.
add_isa(portable)
if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64")
  add_isa(avx2 -mavx2 -mfma -mf16c)
  add_isa(avx512 -mavx512f -mavx512bw -mavx512dq -mavx512vl -mfma -mf16c)
  # Editors and linters need the kernels only once.
  set_target_properties(treadle_portable treadle_avx2 PROPERTIES EXPORT_COMPILE_COMMANDS OFF)
elseif(CMAKE_SYSTEM_PROCESSOR MATCHES "aarch64|arm64")
  add_isa(neon)
endif()
set(TREADLE_CPU_OBJECTS ${objects} PARENT_SCOPE)

add_objects(treadle_backend ops/backend.cpp)
set(libraries OpenMP::OpenMP_CXX)
if(TREADLE_CUDA)
  add_subdirectory(cuda)
  target_compile_definitions(treadle_backend PRIVATE TREADLE_CUDA)
  list(APPEND objects $<TARGET_OBJECTS:treadle_cuda> $<TARGET_OBJECTS:treadle_hopper>)
  list(APPEND libraries CUDA::cublas CUDA::cudart_static)
endif()
set(TREADLE_OBJECTS ${objects} PARENT_SCOPE)
set(TREADLE_LIBRARIES ${libraries} PARENT_SCOPE)

if(NOT SKBUILD)
  add_library(treadle SHARED ${objects})
  add_library(treadle::treadle ALIAS treadle)
  target_compile_features(treadle PUBLIC cxx_std_23)
  target_link_libraries(treadle PRIVATE ${libraries})
  set(exports ${PROJECT_SOURCE_DIR}/cmake/exports.map)
  target_link_options(treadle PRIVATE $<$<PLATFORM_ID:Linux>:LINKER:--version-script=${exports}>)
  set_target_properties(treadle PROPERTIES LINK_DEPENDS ${exports} VERSION ${PROJECT_VERSION}
                        SOVERSION ${PROJECT_VERSION_MAJOR}.${PROJECT_VERSION_MINOR})
  include(${PROJECT_SOURCE_DIR}/cmake/install.cmake)
endif()

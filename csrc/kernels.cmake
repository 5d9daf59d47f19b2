# The kernels as a library with no Python in it, so that tests can also cross-compile and sanitise them.
add_library(stapes_kernels STATIC
  ${CMAKE_CURRENT_LIST_DIR}/dispatch.cpp
  ${CMAKE_CURRENT_LIST_DIR}/parallel.cpp
  ${CMAKE_CURRENT_LIST_DIR}/isa/portable.cpp)
set_target_properties(stapes_kernels PROPERTIES POSITION_INDEPENDENT_CODE ON CXX_VISIBILITY_PRESET hidden)
target_compile_features(stapes_kernels PUBLIC cxx_std_17)
target_link_libraries(stapes_kernels PUBLIC ${CMAKE_DL_LIBS})
# Multiplies and adds are fused only where the source says so. If the compiler chose, a row's last bits
# could depend on its place in a tile, and so on the batch.
target_compile_options(stapes_kernels PRIVATE -ffp-contract=off -fno-math-errno -Wall -Wno-psabi
  $<$<CXX_COMPILER_ID:GNU>:-Wno-maybe-uninitialized -Wno-uninitialized>)  # GCC 12 warns about its own headers

macro(stapes_add_isa name)
  target_sources(stapes_kernels PRIVATE ${CMAKE_CURRENT_LIST_DIR}/isa/${name}.cpp)
  set_source_files_properties(${CMAKE_CURRENT_LIST_DIR}/isa/${name}.cpp PROPERTIES COMPILE_OPTIONS "${ARGN}")
endmacro()

if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64|amd64")
  stapes_add_isa(avx2 -mavx2 -mfma -mf16c -mtune=skylake)
  stapes_add_isa(avx512 -mavx512f -mavx512bw -mavx512dq -mavx512vl -mavx512vnni -mfma -mf16c)
elseif(CMAKE_SYSTEM_PROCESSOR MATCHES "aarch64|arm64")
  stapes_add_isa(neon -march=armv8.2-a+dotprod)
endif()

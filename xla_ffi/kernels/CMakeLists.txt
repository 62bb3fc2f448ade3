add_library(jaxcoll_kernels STATIC
  gemm/gemm.cc gemm_blocks.cc gemm_common.cc gemm_packed.cc gemm_streamed.cc gemm_word_dots.cc
  gemm_words.cc paths.cc packed_weight.cc reduce/reduce.cc spans.cc)
target_compile_features(jaxcoll_kernels PUBLIC cxx_std_20)
target_include_directories(jaxcoll_kernels PUBLIC ${CMAKE_CURRENT_SOURCE_DIR}/..)
set_target_properties(jaxcoll_kernels PROPERTIES POSITION_INDEPENDENT_CODE ON)

# The loops are vectorized and unrolled in the source, so more optimization only adds compile time.
set(JAXCOLL_LOOP_FLAGS -O2 CACHE STRING "How to optimize the inner loops")

# Compiles the inner loops for one vector path. Further arguments are compiler flags.
function(jaxcoll_add_vector_path name source)
  set(target jaxcoll_kernels_${name})
  add_library(${target} OBJECT ${source})
  target_compile_features(${target} PRIVATE cxx_std_20)
  target_include_directories(${target} PRIVATE ${CMAKE_CURRENT_SOURCE_DIR}/..)
  set_target_properties(${target} PROPERTIES POSITION_INDEPENDENT_CODE ON)
  # Contraction would make finish() round differently from one path to the other.
  target_compile_options(${target} PRIVATE -ffp-contract=off ${ARGN})
  if(JAXCOLL_SANITIZE)
    target_compile_options(${target} PRIVATE -Og -fno-sanitize-address-use-after-scope)
  else()
    target_compile_options(${target} PRIVATE ${JAXCOLL_LOOP_FLAGS})
  endif()
  target_sources(jaxcoll_kernels PRIVATE $<TARGET_OBJECTS:${target}>)
endfunction()

jaxcoll_add_vector_path(portable simd/path.cc)
if(CMAKE_SYSTEM_PROCESSOR MATCHES "^(x86_64|AMD64|amd64)$")
  jaxcoll_add_vector_path(avx2 simd/path.cc -DJAXCOLL_AVX2 -mavx2 -mfma -mf16c)
  jaxcoll_add_vector_path(avx512 gemm/isa/avx512/loops.cc -DJAXCOLL_AVX512 -mavx512bw -mavx512vl)
  jaxcoll_add_vector_path(avx512bf16 gemm/isa/avx512/loops.cc -DJAXCOLL_AVX512BF16 -mavx512bw -mavx512vbmi
                          -mavx512bf16)
  target_compile_definitions(jaxcoll_kernels PRIVATE JAXCOLL_X86)
endif()

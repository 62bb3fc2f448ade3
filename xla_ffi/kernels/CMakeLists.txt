add_library(jaxcoll_kernels STATIC gemm.cc isa.cc reduce.cc)
target_compile_features(jaxcoll_kernels PUBLIC cxx_std_20)
target_include_directories(jaxcoll_kernels PUBLIC ${CMAKE_CURRENT_SOURCE_DIR}/..)
set_target_properties(jaxcoll_kernels PROPERTIES POSITION_INDEPENDENT_CODE ON)

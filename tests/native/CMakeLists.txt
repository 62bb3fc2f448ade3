add_executable(kernels_test kernels_test.cc twin/amx.cc twin/avx512.cc)
target_link_libraries(kernels_test PRIVATE jaxcoll_kernels Threads::Threads)
# The twins' own arithmetic is slow enough without a sanitizer, which still sees their memcpy.
set(twin_flags -Wno-psabi -iquote ${CMAKE_CURRENT_SOURCE_DIR}/twin)
set_source_files_properties(twin/amx.cc twin/avx512.cc
                            PROPERTIES COMPILE_OPTIONS "${twin_flags};-O3;-fno-sanitize=all")
list(APPEND twin_flags -DJAXCOLL_TWIN -Og)
jaxcoll_add_isa(kernels_test amx_twin 64 SOURCES gemm/isa/amx/isa.cc FLAGS ${twin_flags})
jaxcoll_add_isa(kernels_test avx512_twin 64 SOURCES gemm/isa/avx512/isa.cc FLAGS ${twin_flags})
jaxcoll_add_isa(kernels_test avx512bf16_twin 64 SOURCES gemm/isa/avx512/isa.cc
                FLAGS ${twin_flags} -DJAXCOLL_PAIRS)
add_test(NAME kernels COMMAND kernels_test)

target_compile_definitions(jaxcoll_core PRIVATE JAXCOLL_JITTER)
add_executable(runtime_test runtime_test.cc runtime_harness.cc)
target_link_libraries(runtime_test PRIVATE jaxcoll_core)
add_test(NAME threads COMMAND runtime_test threads)
add_test(NAME processes COMMAND runtime_test processes)
set_tests_properties(kernels threads processes PROPERTIES TIMEOUT 900)

cmake_minimum_required(VERSION 3.25)
project(jaxcoll LANGUAGES CXX)

option(JAXCOLL_PYTHON "Build the extension module" ON)
option(JAXCOLL_CUDA "Also build the CUDA back end" OFF)
option(JAXCOLL_NETWORK "Build the transport between hosts, which needs UCX's headers" ON)
option(JAXCOLL_TESTS "Build the native tests" OFF)
option(JAXCOLL_UNITY "Compile several files at once, which is much faster" ON)
set(JAXCOLL_SANITIZE "" CACHE STRING "A value for -fsanitize")

set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_SCAN_FOR_MODULES OFF)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_EXPORT_COMPILE_COMMANDS ON)
if(NOT CMAKE_BUILD_TYPE)
  set(CMAKE_BUILD_TYPE Release)
endif()

add_compile_options("$<$<COMPILE_LANGUAGE:CXX>:-Wall;-Wextra>")
if(JAXCOLL_SANITIZE)
  add_compile_options(-fsanitize=${JAXCOLL_SANITIZE} -fno-sanitize-recover=all -O1 -g1)
  add_link_options(-fsanitize=${JAXCOLL_SANITIZE})
endif()
include_directories(xla_ffi jaxcoll/include)
find_package(Threads REQUIRED)

if(JAXCOLL_PYTHON)
  set(python_parts Development.Module ${SKBUILD_SABI_COMPONENT})
endif()
find_package(Python 3.11 REQUIRED COMPONENTS Interpreter ${python_parts})
# Found without importing, which would need all of jaxlib's dependencies.
function(find_python_package name variable)
  execute_process(
    COMMAND ${Python_EXECUTABLE} -c
            "import importlib.util as u; print(u.find_spec('${name}').submodule_search_locations[0])"
    OUTPUT_VARIABLE folder OUTPUT_STRIP_TRAILING_WHITESPACE COMMAND_ERROR_IS_FATAL ANY)
  set(${variable} ${folder} PARENT_SCOPE)
endfunction()

add_subdirectory(xla_ffi/kernels)

file(GLOB core_sources CONFIGURE_DEPENDS xla_ffi/cpu/*/*.cc)
add_library(jaxcoll_core STATIC ${core_sources})
set_target_properties(jaxcoll_core jaxcoll_kernels PROPERTIES UNITY_BUILD ${JAXCOLL_UNITY}
                                                              UNITY_BUILD_BATCH_SIZE 13)
# GCC takes the files of a unity build for headers.
target_compile_options(jaxcoll_core PRIVATE $<$<CXX_COMPILER_ID:GNU>:-Wno-subobject-linkage>)
target_link_libraries(jaxcoll_core PUBLIC jaxcoll_kernels Threads::Threads ${CMAKE_DL_LIBS})
if(JAXCOLL_NETWORK)
  # Only UCX's headers, which are the same on every architecture. The library is loaded at run time.
  find_python_package(libucx ucx_folder)
  target_include_directories(jaxcoll_core SYSTEM PRIVATE ${ucx_folder}/include)
else()
  target_compile_definitions(jaxcoll_core PRIVATE JAXCOLL_NO_NETWORK)
endif()

if(JAXCOLL_PYTHON)
  find_python_package(jaxlib jaxlib_folder)
  find_python_package(nanobind nanobind_folder)
  find_package(nanobind CONFIG REQUIRED PATHS ${nanobind_folder}/cmake NO_DEFAULT_PATH)

  add_library(jaxcoll_handlers OBJECT xla_ffi/handlers/decode.cc xla_ffi/handlers/entry.cc
              xla_ffi/handlers/decode_attention.cc xla_ffi/handlers/decode_matmul.cc
              xla_ffi/handlers/frame.cc xla_ffi/handlers/attributes.cc)
  set_target_properties(jaxcoll_handlers PROPERTIES UNITY_BUILD ${JAXCOLL_UNITY})
  target_include_directories(jaxcoll_handlers SYSTEM PUBLIC ${jaxlib_folder}/include)
  target_link_libraries(jaxcoll_handlers PUBLIC jaxcoll_kernels)

  nanobind_add_module(_native STABLE_ABI NOMINSIZE NB_SUPPRESS_WARNINGS NB_DOMAIN jaxcoll
                      xla_ffi/module.cc xla_ffi/handlers/cpu.cc)
  target_link_libraries(_native PRIVATE jaxcoll_handlers jaxcoll_core)
  install(TARGETS _native LIBRARY DESTINATION jaxcoll)
  if(JAXCOLL_CUDA)
    add_subdirectory(xla_ffi/cuda)
  endif()
endif()

if(JAXCOLL_TESTS)
  enable_testing()
  add_subdirectory(tests/native)
endif()

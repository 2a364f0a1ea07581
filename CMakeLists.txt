cmake_minimum_required(VERSION 3.18)
project(aiocoll LANGUAGES CXX)

option(AIOCOLL_WERROR "Treat warnings as errors" OFF)
set(AIOCOLL_SANITIZE "" CACHE STRING "Value for -fsanitize, such as address,undefined or thread")
set(AIOCOLL_BUNDLED_OPENSSL "$ENV{AIOCOLL_BUNDLED_OPENSSL}" CACHE PATH
    "For a wheel that runs on other machines: the folder that scripts/static-openssl has filled")

set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
find_package(Python 3.11 REQUIRED COMPONENTS Interpreter Development.Module NumPy)
find_package(nanobind CONFIG REQUIRED)
find_package(Threads REQUIRED)
if(AIOCOLL_BUNDLED_OPENSSL)
  set(OPENSSL_ROOT_DIR ${AIOCOLL_BUNDLED_OPENSSL})
  set(OPENSSL_USE_STATIC_LIBS ON)
  find_package(OpenSSL 3.5 REQUIRED)
else()
  find_package(OpenSSL 1.1.1)  # without it, only encryption is lacking
endif()

if(AIOCOLL_SANITIZE)
  add_compile_options(-fsanitize=${AIOCOLL_SANITIZE} -fno-sanitize-recover=all -fno-omit-frame-pointer -g -O1)
  add_link_options(-fsanitize=${AIOCOLL_SANITIZE})
endif()

file(GLOB sources CONFIGURE_DEPENDS aiocoll/_engine/*/*.cpp)
nanobind_add_module(native NOMINSIZE NOSTRIP NB_SUPPRESS_WARNINGS ${sources})
if(AIOCOLL_SANITIZE)
  # nanobind 3.1 copies zero bytes from a null pointer when a constructor is given no arguments.
  target_compile_options(nanobind-static PRIVATE -fno-sanitize=nonnull-attribute)
endif()
target_include_directories(native PRIVATE aiocoll/_engine)
target_link_libraries(native PRIVATE Python::NumPy Threads::Threads)
if(OpenSSL_FOUND)
  target_link_libraries(native PRIVATE OpenSSL::SSL)
  set_source_files_properties(aiocoll/_engine/links/tls.cpp PROPERTIES COMPILE_DEFINITIONS AIOCOLL_OPENSSL)
endif()
if(AIOCOLL_BUNDLED_OPENSSL)
  set_property(SOURCE aiocoll/_engine/links/tls.cpp APPEND PROPERTY COMPILE_DEFINITIONS AIOCOLL_BUNDLED_OPENSSL)
  # One symbol is exported, so this OpenSSL and libstdc++ neither replace Python's or torch's nor yield to them.
  file(WRITE ${CMAKE_BINARY_DIR}/exports.map "{ global: PyInit_native; local: *; };\n")
  target_link_options(native PRIVATE -static-libstdc++ LINKER:--version-script=${CMAKE_BINARY_DIR}/exports.map)
  file(GLOB nanobind_licence ${nanobind_DIR}/../../nanobind-*.dist-info/licenses/LICENSE)
  install(FILES ${nanobind_licence} DESTINATION ${SKBUILD_METADATA_DIR}/licenses/nanobind)
  install(FILES ${AIOCOLL_BUNDLED_OPENSSL}/LICENSE.txt DESTINATION ${SKBUILD_METADATA_DIR}/licenses/openssl)
endif()
# Fused multiply-add would give different bits on different processors.
target_compile_options(native PRIVATE -Wall -Wextra -Wno-missing-field-initializers -ffp-contract=off -fno-plt
                                      $<$<BOOL:${AIOCOLL_WERROR}>:-Werror>)
# GCC would merge the kernels' passes over two inputs, and then fail to vectorize them.
target_compile_options(native PRIVATE $<$<CXX_COMPILER_ID:GNU>:-fno-loop-unroll-and-jam>)
if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64")
  set_source_files_properties(aiocoll/_engine/kernels/kernels_avx2.cpp PROPERTIES COMPILE_OPTIONS "-mavx2;-mf16c;-fno-lto")
endif()
# The path of a small call crosses many files. The AVX2 file stays out, so that none of its code can reach the others.
include(CheckIPOSupported)
check_ipo_supported(RESULT can_link_whole LANGUAGES CXX)
if(can_link_whole AND NOT AIOCOLL_SANITIZE)
  set_property(TARGET native PROPERTY INTERPROCEDURAL_OPTIMIZATION_RELEASE ON)
  # GCC otherwise runs out of room to inline in, once it sees the whole module.
  target_link_options(native PRIVATE $<$<CXX_COMPILER_ID:GNU>:--param=inline-unit-growth=200>)
  target_compile_options(native PRIVATE $<$<CXX_COMPILER_ID:GNU>:--param=inline-unit-growth=200>)
endif()
install(TARGETS native LIBRARY DESTINATION aiocoll/_engine)

# The kernels and op libraries for C++ programs: see docs/cpp.md. pip does not use this file.
cmake_minimum_required(VERSION 3.24)
project(complexnorm LANGUAGES CXX)

option(COMPLEXNORM_OPS "Build the op libraries, which need LibTorch" ON)
option(COMPLEXNORM_CUDA "Build for CUDA too" OFF)
option(COMPLEXNORM_TESTS "Build the C++ tests, which need doctest" OFF)
option(COMPLEXNORM_SANITIZE "Build with AddressSanitizer and UBSan" OFF)

if(PROJECT_IS_TOP_LEVEL)
  set(CMAKE_EXPORT_COMPILE_COMMANDS ON)
endif()
set(CMAKE_POSITION_INDEPENDENT_CODE ON)

include(cmake/Manifest.cmake)

# What every target here is compiled with. Consumers do not inherit it.
add_library(complexnorm_flags INTERFACE)
complexnorm_read_flags(cxx CXX cxx_flags)
target_compile_options(complexnorm_flags INTERFACE ${cxx_flags})
if(COMPLEXNORM_SANITIZE)
  set(sanitizers -fsanitize=address,undefined -fno-sanitize-recover=all -fno-omit-frame-pointer)
  target_compile_options(complexnorm_flags INTERFACE "$<$<COMPILE_LANGUAGE:CXX>:${sanitizers}>")
  # Instrumented loops compile five times as fast without forced inlining: see csrc/core/inline.h.
  # GCC then warns of each constant that has several copies, and only -w stops that.
  set(loop_flags "$<$<CXX_COMPILER_ID:GNU>:-fno-weak;-w>")
endif()

# Adds complexnorm::<name>, built from one of the manifest's groups of sources.
function(complexnorm_add_library name type group)
  complexnorm_read_sources(${group} sources)
  add_library(complexnorm_${name} ${type} ${sources})
  add_library(complexnorm::${name} ALIAS complexnorm_${name})
  target_link_libraries(complexnorm_${name} PRIVATE complexnorm_flags)
  if(COMPLEXNORM_SANITIZE)
    # Public, because the sanitizers' runtime must be the first library that a program loads.
    target_link_options(complexnorm_${name} PUBLIC ${sanitizers})
  endif()
endfunction()

# Adds the shared library that registers the ops for `device`.
function(complexnorm_add_ops device)
  set(target complexnorm_${device})
  complexnorm_add_library(${device} SHARED ${device}_ops)
  target_link_libraries(${target} PRIVATE complexnorm_binding complexnorm_${device}_kernels)
  if(CMAKE_EXECUTABLE_FORMAT STREQUAL "ELF")
    target_link_options(${target} PRIVATE LINKER:--no-undefined)
    # Programs use none of its symbols, so --as-needed would drop the library and with it the ops.
    target_link_options(${target} INTERFACE
      "LINKER:--push-state,--no-as-needed,$<TARGET_FILE:${target}>,--pop-state")
  endif()
endfunction()

complexnorm_add_library(core STATIC core)
target_include_directories(complexnorm_core PUBLIC csrc)
target_compile_features(complexnorm_core PUBLIC cxx_std_17)

complexnorm_add_library(cpu_kernels STATIC cpu_kernels)
target_link_libraries(complexnorm_cpu_kernels PUBLIC complexnorm_core)
target_compile_options(complexnorm_cpu_kernels PRIVATE ${loop_flags})

if(COMPLEXNORM_OPS)
  include(cmake/LibTorch.cmake)
  complexnorm_read_flags(torch CXX torch_flags)
  complexnorm_add_library(binding STATIC ops)
  target_compile_options(complexnorm_binding PUBLIC ${torch_flags})
  target_link_libraries(complexnorm_binding PUBLIC complexnorm_core complexnorm_torch_cpu)
  complexnorm_add_ops(cpu)
endif()

if(COMPLEXNORM_CUDA)
  enable_language(CUDA)
  find_package(CUDAToolkit REQUIRED)
  complexnorm_read_flags(nvcc CUDA nvcc_flags)
  complexnorm_add_library(cuda_kernels STATIC cuda_kernels)
  target_compile_options(complexnorm_cuda_kernels PRIVATE ${nvcc_flags})
  target_link_libraries(complexnorm_cuda_kernels PUBLIC complexnorm_core CUDA::cudart)
  set_target_properties(complexnorm_cuda_kernels PROPERTIES CUDA_RUNTIME_LIBRARY Shared)
  if(COMPLEXNORM_OPS)
    complexnorm_import_torch(torch_cuda)
    complexnorm_add_ops(cuda)
    # The CPU library declares the schemas.
    target_link_libraries(complexnorm_cuda PRIVATE complexnorm_torch_cuda PUBLIC complexnorm_cpu)
    set_target_properties(complexnorm_cuda PROPERTIES CUDA_RUNTIME_LIBRARY Shared)
  endif()
endif()

if(COMPLEXNORM_TESTS)
  enable_testing()
  add_subdirectory(tests/cpp)
endif()

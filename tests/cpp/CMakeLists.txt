# doctest is one header, so the host's copy serves a cross build too.
find_path(DOCTEST_INCLUDE_DIR doctest/doctest.h NO_CMAKE_FIND_ROOT_PATH)
if(NOT DOCTEST_INCLUDE_DIR)
  message(FATAL_ERROR "The C++ tests need doctest. On Debian: apt-get install doctest-dev")
endif()
find_package(Threads REQUIRED)

# What the tests of the kernels and of the ops have in common.
add_library(complexnorm_truth STATIC support/main.cpp support/problem.cpp support/truth.cpp)
target_include_directories(complexnorm_truth PUBLIC .)
# Searched last, so that a cross compiler's own headers win over the host's.
target_compile_options(complexnorm_truth PUBLIC "-idirafter${DOCTEST_INCLUDE_DIR}")
target_link_libraries(complexnorm_truth PUBLIC complexnorm::core complexnorm_flags)

add_executable(test_kernels
  support/buffer.cpp support/isa_wide.cpp support/layer.cpp support/machine.cpp
  test_accuracy.cpp test_dtype.cpp test_isa.cpp test_per_sample.cpp test_schedule.cpp
  test_scratch.cpp)
target_link_libraries(test_kernels
  PRIVATE complexnorm::cpu_kernels complexnorm_truth Threads::Threads)
# Vectors wider than the target's have no settled calling convention. None leaves this file.
set_source_files_properties(support/isa_wide.cpp
  PROPERTIES COMPILE_OPTIONS "-Wno-psabi;${loop_flags}")
add_test(NAME kernels COMMAND test_kernels)

if(COMPLEXNORM_OPS)
  complexnorm_import_torch(c10)
  add_executable(test_ops test_ops.cpp)
  # ATen's headers need C++20. The last -std wins, so this must follow the manifest's.
  set_source_files_properties(test_ops.cpp PROPERTIES COMPILE_OPTIONS -std=c++20)
  target_link_libraries(test_ops
    PRIVATE complexnorm::cpu complexnorm_truth complexnorm_torch_cpu complexnorm_c10)
  add_test(NAME ops COMMAND test_ops)
endif()

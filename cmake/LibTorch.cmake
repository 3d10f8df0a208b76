# Finds LibTorch. The stable ABI takes only its headers and one library per device, whereas
# find_package(Torch) demands a whole CUDA toolkit of a CUDA build and rewrites nvcc's flags.

# TORCH_INSTALL_PREFIX is set if the enclosing project has found Torch. "../.." leads to the root
# from torch.utils.cmake_prefix_path.
find_path(COMPLEXNORM_TORCH_ROOT include/torch/csrc/stable/library.h
  HINTS ${TORCH_INSTALL_PREFIX} ${CMAKE_PREFIX_PATH} ENV CMAKE_PREFIX_PATH
  PATH_SUFFIXES . ../..
  NO_DEFAULT_PATH)
mark_as_advanced(COMPLEXNORM_TORCH_ROOT)
if(NOT COMPLEXNORM_TORCH_ROOT)
  message(FATAL_ERROR
    "complexnorm needs LibTorch 2.11 or newer. Set CMAKE_PREFIX_PATH to its folder or to "
    "torch.utils.cmake_prefix_path, or build only the kernels with -DCOMPLEXNORM_OPS=OFF.")
endif()

# Adds the target complexnorm_<library>.
function(complexnorm_import_torch library)
  find_library(${library}_path ${library} PATHS "${COMPLEXNORM_TORCH_ROOT}/lib"
    NO_DEFAULT_PATH NO_CACHE)
  if(NOT ${library}_path)
    message(FATAL_ERROR "The LibTorch in ${COMPLEXNORM_TORCH_ROOT} has no ${library} library.")
  endif()
  add_library(complexnorm_${library} SHARED IMPORTED GLOBAL)
  set_target_properties(complexnorm_${library} PROPERTIES
    IMPORTED_LOCATION "${${library}_path}"
    INTERFACE_INCLUDE_DIRECTORIES "${COMPLEXNORM_TORCH_ROOT}/include")
endfunction()

complexnorm_import_torch(torch_cpu)

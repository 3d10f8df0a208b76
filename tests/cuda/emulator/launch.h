// Checks a launch against CUDA's limits, runs its blocks one after another, and keeps a log.
#pragma once

#include <cuda_runtime_api.h>

#include <string>
#include <vector>

#include "block.h"
#include "memory.h"

namespace emulator {

// After a failure, cudaGetErrorString() gives the diagnosis.
cudaError_t run_grid(const cudaLaunchConfig_t& config, const Kernel& kernel);

struct Launch {
  std::string kernel;
  unsigned blocks;
  cudaStream_t stream;
  memory::Traffic traffic;
};

// Logging is off until the first call. Returns the launches since the last one.
std::vector<Launch> take_launches();

}  // namespace emulator

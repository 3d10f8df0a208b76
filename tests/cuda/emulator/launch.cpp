#include "launch.h"

#include <cxxabi.h>
#include <dlfcn.h>

#include <cstdlib>
#include <memory>
#include <optional>
#include <utility>

namespace emulator {
namespace {

constexpr unsigned kMaxBlocks = 0x7fffffff;
constexpr size_t kMaxArgumentBytes = 4096;

std::string diagnosis;
std::optional<std::vector<Launch>> launches;

std::string name_of(const void* kernel) {
  Dl_info symbol;
  if (!dladdr(kernel, &symbol) || !symbol.dli_sname) return "a kernel";
  const std::unique_ptr<char, void (*)(void*)> name(
      abi::__cxa_demangle(symbol.dli_sname, nullptr, nullptr, nullptr), std::free);
  return name ? name.get() : symbol.dli_sname;
}

const char* refusal(const cudaLaunchConfig_t& config, const Kernel& kernel) {
  const dim3 grid = config.gridDim, block = config.blockDim;
  if (grid.x == 0 || grid.x > kMaxBlocks) return "the number of blocks";
  if (block.x == 0 || block.x > kMaxThreads) return "the number of threads";
  if (kernel.argument_bytes > kMaxArgumentBytes) return "the size of the arguments";
  // CUDA allows these within limits, such as 65,535 for grid.y. The kernels need none of them.
  if (grid.y != 1 || grid.z != 1 || block.y != 1 || block.z != 1) return "a second dimension";
  if (config.dynamicSmemBytes != 0 || config.numAttrs != 0) return "a feature that is not emulated";
  return nullptr;
}

}  // namespace

cudaError_t run_grid(const cudaLaunchConfig_t& config, const Kernel& kernel) {
  if (const char* reason = refusal(config, kernel)) {
    diagnosis = std::string("invalid launch: ") + reason + ", in " + name_of(kernel.address);
    return cudaErrorInvalidConfiguration;
  }
  memory::begin_launch(kernel.arguments, kernel.argument_bytes);
  for (unsigned block = 0; block < config.gridDim.x; ++block) {
    const std::string failure = run_block(kernel, block, config.blockDim.x);
    if (failure.empty()) continue;
    diagnosis = failure + ", block " + std::to_string(block) + " of " + name_of(kernel.address);
    return cudaErrorLaunchFailure;
  }
  if (launches) {
    launches->push_back(
        {name_of(kernel.address), config.gridDim.x, config.stream, memory::traffic()});
  }
  return cudaSuccess;
}

std::vector<Launch> take_launches() {
  if (!launches) launches.emplace();
  return std::exchange(*launches, {});
}

}  // namespace emulator

const char* cudaGetErrorString(cudaError_t) { return emulator::diagnosis.c_str(); }

cudaError_t cudaGetLastError() { return cudaSuccess; }

cudaError_t cudaFuncGetAttributes(cudaFuncAttributes*, const void*) { return cudaSuccess; }

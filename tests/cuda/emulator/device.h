// What nvcc gives device code, for g++. Force-included ahead of an unchanged .cu file.
#pragma once

#include <cuda_runtime.h>

#include <cstdint>
#include <tuple>
#include <type_traits>

#include "block.h"
#include "launch.h"
#include "mutant.h"

// The library's thread-local storage serves as shared memory: see memory.cpp.
#undef __shared__
#define __shared__ static thread_local
#undef __launch_bounds__
#define __launch_bounds__(...)

#define threadIdx (emulator::thread_index())
#define blockIdx (emulator::block_index())
#define __stwb(address, value) void(*(address) = (value))
#define __popc __builtin_popcount
#define __byte_perm emulator::permute_bytes
#define __syncthreads() emulator::barrier(__LINE__)
#define __syncthreads_or(vote) emulator::barrier(__LINE__, vote)
#define __shfl_xor_sync(mask, value, lanes) emulator::shuffle(mask, value, lanes, __LINE__)
#define __syncwarp() void(__shfl_xor_sync(0xffffffff, 0u, 0))
#define cudaLaunchKernelEx emulator::launch

namespace emulator {

// Each hexadecimal digit of `selector` names one of the eight bytes.
inline uint32_t permute_bytes(uint32_t low, uint32_t high, uint32_t selector) {
  const uint64_t bytes = uint64_t{high} << 32 | low;
  const auto pick = [&](int i) {
    return uint32_t(bytes >> 8 * (selector >> 4 * i & 7) & 0xff) << 8 * i;
  };
  return pick(0) | pick(1) | pick(2) | pick(3);
}

template <class T>
T shuffle(unsigned mask, T value, int lanes, int line) {
  static_assert(std::is_unsigned_v<T>, "only bits are shuffled");
  return T(shuffle_xor(mask, value, lanes, line));
}

template <class... Parameters, class... Arguments>
cudaError_t launch(const cudaLaunchConfig_t* config, void (*kernel)(Parameters...),
                   Arguments&&... arguments) {
  struct Call {
    void (*kernel)(Parameters...);
    std::tuple<Parameters...> parameters;
  };
  const Call call{kernel, {arguments...}};
  const auto body = [](const void* erased) {
    const auto& call = *static_cast<const Call*>(erased);
    std::apply(call.kernel, call.parameters);
  };
  return run_grid(*config, {reinterpret_cast<const void*>(kernel), body, &call, sizeof call});
}

}  // namespace emulator

// Launching blocks, and combining values across the threads of one.
#pragma once

#include <cuda_runtime.h>

#include <cstdint>
#include <stdexcept>
#include <string>
#include <type_traits>

#include "core/dtype.h"
#include "cuda/tiling.h"

#define CN_DEVICE __device__ __forceinline__
#define CN_UNROLL _Pragma("unroll")

namespace complexnorm::cuda {

// For __launch_bounds__: 64 registers a thread, which is half occupancy or more on every card.
constexpr int kResidentBlocks = 4;
// The float64 algebra of the finish phase would spill from 64 registers, so it gets 128. Its
// kernels have few blocks.
constexpr int kResidentBlocksWithAlgebra = 2;

// std::array's members are not device functions.
template <class T, int kCount>
struct Array {
  T values[kCount];

  CN_DEVICE T& operator[](int i) { return values[i]; }
  CN_DEVICE const T& operator[](int i) const { return values[i]; }
};

// The `value` of the lane whose index differs from ours in the bits `lanes`. The whole warp calls
// it.
template <class T>
CN_DEVICE T exchange(const T& value, int lanes) {
  using Word = std::conditional_t<sizeof(T) % 8 == 0, unsigned long long, unsigned>;
  constexpr int kWords = sizeof(T) / sizeof(Word);
  auto words = bit_cast<Array<Word, kWords>>(value);
  CN_UNROLL
  for (int i = 0; i < kWords; ++i) words[i] = __shfl_xor_sync(0xffffffff, words[i], lanes);
  return bit_cast<T>(words);
}

struct ScalarSum {
  double value;
};

CN_DEVICE ScalarSum merge(ScalarSum a, ScalarSum b) { return {a.value + b.value}; }

// Merges the values of threads whose indices are equal modulo `width`, a power of two up to a warp,
// in a fixed order. The first `width` threads get the results. The whole block calls it.
// `per_thread` is shared memory, of which each thread writes only its own.
template <class T>
CN_DEVICE T merge_across_block(T value, int width, T (&per_thread)[kThreads]) {
  const int thread = threadIdx.x;
  for (int lanes = width; lanes < kWarpSize; lanes *= 2)
    value = merge(value, exchange(value, lanes));
  if (thread % kWarpSize < width) per_thread[thread] = value;
  __syncthreads();
  if (thread < width) {
    for (int other = thread + kWarpSize; other < kThreads; other += kWarpSize)
      value = merge(value, per_thread[other]);
  }
  return value;
}

template <class... Parameters, class... Arguments>
void launch(void (*kernel)(Parameters...), int64_t blocks, cudaStream_t stream,
            const Arguments&... arguments) {
  if (blocks == 0) return;
  cudaLaunchConfig_t config = {};
  config.gridDim = dim3(unsigned(blocks));
  config.blockDim = dim3(kThreads);
  config.stream = stream;
  const cudaError_t status = cudaLaunchKernelEx(&config, kernel, arguments...);
  if (status == cudaSuccess) return;
  cudaGetLastError();  // clears it, or the next unrelated check would report it again
  throw std::runtime_error(std::string("complexnorm could not launch a CUDA kernel: ") +
                           cudaGetErrorString(status));
}

}  // namespace complexnorm::cuda

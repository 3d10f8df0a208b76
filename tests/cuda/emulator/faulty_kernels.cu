// Small kernels with one classic fault each, which `faulty` switches on. They prove that the
// emulator sees every kind of fault that it claims to, and that it passes the same kernel without
// the fault.
#include <cuda_runtime.h>

#include <map>
#include <string>

namespace {

constexpr int kThreads = 64, kBlocks = 2, kCount = kThreads * kBlocks;
constexpr unsigned kAllLanes = 0xffffffff;

struct Case {
  const float* in;  // kCount values
  float* out;       // room for as many
  float* state;     // as many values, which may be overwritten
  bool faulty;
};

__device__ int global_index() { return blockIdx.x * kThreads + threadIdx.x; }

__global__ void read_past_the_end(Case c) {
  c.out[global_index()] = c.in[global_index() + c.faulty];
}

__global__ void read_before_the_start(Case c) {
  c.out[global_index()] = c.in[global_index() - c.faulty];
}

__global__ void write_past_the_end(Case c) { c.out[global_index() + c.faulty] = 1; }

__global__ void write_to_an_input(Case c) {
  (c.faulty ? const_cast<float*>(c.in) : c.out)[global_index()] = 1;
}

__global__ void vector_over_the_tail(Case c) {
  const int count = kCount / 4 + c.faulty;
  if (global_index() >= count) return;
  const float4 values = reinterpret_cast<const float4*>(c.in)[global_index()];
  c.out[global_index()] = values.x + values.y + values.z + values.w;
}

__global__ void misaligned_vector(Case c) {
  c.out[global_index()] = reinterpret_cast<const float4*>(c.in + (c.faulty ? 2 : 4))->x;
}

__global__ void uninitialised_global(Case c) {
  c.out[global_index()] = (c.faulty ? c.out : c.in)[global_index()] + 1;
}

// The first block writes all of it: what that leaves behind must not count for the second.
__global__ void uninitialised_shared(Case c) {
  __shared__ float staged[kThreads];
  if (!c.faulty || blockIdx.x == 0 || threadIdx.x > 0) staged[threadIdx.x] = 1;
  __syncthreads();
  c.out[global_index()] = staged[kThreads - 1 - threadIdx.x];
}

__global__ void shared_index_out_of_range(Case c) {
  __shared__ float staged[kThreads];
  staged[threadIdx.x + c.faulty] = 1;
  __syncthreads();
  c.out[global_index()] = staged[1];
}

// In the order in which the emulator runs threads, the next two still compute the right values.
__global__ void no_barrier_before_reading(Case c) {
  __shared__ float staged[kThreads];
  staged[threadIdx.x] = c.in[global_index()];
  if (!c.faulty) __syncthreads();
  c.out[global_index()] = staged[threadIdx.x / 2];
}

__global__ void no_barrier_before_reuse(Case c) {
  __shared__ float staged[kThreads];
  staged[threadIdx.x] = c.in[global_index()];
  __syncthreads();
  c.out[global_index()] = staged[kThreads - 1];
  if (!c.faulty) __syncthreads();
  staged[threadIdx.x] = 0;
}

__global__ void threads_write_one_place(Case c) { c.out[global_index() / (1 + c.faulty)] = 1; }

__global__ void blocks_write_one_place(Case c) {
  c.out[c.faulty ? threadIdx.x : global_index()] = 1;
}

__global__ void block_reads_another_blocks_result(Case c) {
  c.out[global_index()] = 1;
  __syncthreads();
  const float first = c.out[c.faulty ? 0 : blockIdx.x * kThreads];
  __syncthreads();
  c.out[global_index()] = first + 1;
}

__global__ void block_overwrites_what_another_read(Case c) {
  c.out[global_index()] = c.state[c.faulty ? kCount - 1 : global_index()];
  __syncthreads();
  c.state[global_index()] = 1;
}

__global__ void divergent_barrier(Case c) {
  if (!c.faulty || threadIdx.x < 32) __syncthreads();
}

__global__ void two_different_barriers(Case c) {
  if (c.faulty && threadIdx.x < 32) {
    __syncthreads();
  } else {
    __syncthreads();
  }
}

__global__ void shuffle_with_an_exited_lane(Case c) {
  if (c.faulty && threadIdx.x == 5) return;
  c.out[global_index()] = __shfl_xor_sync(kAllLanes, 1u, 1);
}

__global__ void offset_overflows_32_bits(Case c) {
  const int row = global_index(), stride = 1 << 25;
  c.out[row] = c.faulty ? row * stride : int64_t{row} * stride;
}

__global__ void sum_over_warp(Case c) {
  unsigned sum = c.in[global_index()];
  for (int lanes = 1; lanes < 32; lanes *= 2) sum += __shfl_xor_sync(kAllLanes, sum, lanes);
  c.out[global_index()] = sum;
}

__global__ void copy_vectors(Case c) {
  if (global_index() >= kCount / 4) return;
  reinterpret_cast<float4*>(c.out)[global_index()] =
      reinterpret_cast<const float4*>(c.in)[global_index()];
}

__global__ void read_half_sectors(Case c) {
  for (int i = 2 * global_index(); i < 2 * global_index() + 2 && i < kCount / 4; ++i)
    reinterpret_cast<float4*>(c.out)[i] = reinterpret_cast<const float4*>(c.in)[i];
}

__global__ void broadcast(Case c) { c.out[global_index()] = c.in[0]; }

__global__ void read_twice(Case c) {
  const float first = c.in[global_index()];
  __syncthreads();
  c.out[global_index()] = first + c.in[global_index()];
}

const std::map<std::string, void (*)(Case)> kKernels = {
    {"read_past_the_end", read_past_the_end},
    {"read_before_the_start", read_before_the_start},
    {"write_past_the_end", write_past_the_end},
    {"write_to_an_input", write_to_an_input},
    {"vector_over_the_tail", vector_over_the_tail},
    {"misaligned_vector", misaligned_vector},
    {"uninitialised_global", uninitialised_global},
    {"uninitialised_shared", uninitialised_shared},
    {"shared_index_out_of_range", shared_index_out_of_range},
    {"no_barrier_before_reading", no_barrier_before_reading},
    {"no_barrier_before_reuse", no_barrier_before_reuse},
    {"threads_write_one_place", threads_write_one_place},
    {"blocks_write_one_place", blocks_write_one_place},
    {"block_reads_another_blocks_result", block_reads_another_blocks_result},
    {"block_overwrites_what_another_read", block_overwrites_what_another_read},
    {"broadcast", broadcast},
    {"read_twice", read_twice},
    {"divergent_barrier", divergent_barrier},
    {"two_different_barriers", two_different_barriers},
    {"shuffle_with_an_exited_lane", shuffle_with_an_exited_lane},
    {"offset_overflows_32_bits", offset_overflows_32_bits},
    {"sum_over_warp", sum_over_warp},
    {"copy_vectors", copy_vectors},
    {"read_half_sectors", read_half_sectors},
};

}  // namespace

// Returns the emulator's diagnosis, or null. `shape` is grid.x, grid.y and block.x.
extern "C" const char* run_kernel(const char* name, bool faulty, const unsigned* shape,
                                  const float* in, float* out, emulator::memory::Traffic* traffic) {
  using emulator::memory::Use;
  emulator::memory::forget_all();
  emulator::memory::declare(in, kCount * sizeof(float), Use::kInput);
  emulator::memory::declare(out, kCount * sizeof(float), Use::kOutput);
  static float state[kCount];
  emulator::memory::declare(state, sizeof state, Use::kUpdate);
  cudaLaunchConfig_t config = {};
  config.gridDim = dim3(shape[0], shape[1]);
  config.blockDim = dim3(shape[2]);
  const cudaError_t status =
      cudaLaunchKernelEx(&config, kKernels.at(name), Case{in, out, state, faulty});
  *traffic = emulator::memory::traffic();
  return status == cudaSuccess ? nullptr : cudaGetErrorString(status);
}

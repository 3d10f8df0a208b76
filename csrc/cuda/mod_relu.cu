// modReLU: one pass each way, and a small launch that adds up the bias's gradient.
#include "core/mod_relu.h"
#include "cuda/apply.cuh"
#include "cuda/cuda.h"
#include "cuda/parameter_table.cuh"
#include "cuda/partial_sums.cuh"

namespace complexnorm::cuda {

// The square root and the division take so many registers that a thread gets 128. The loop for
// whole rounds would save little beside them.
template <class Order, int kInputs>
using ModReluReader =
    PackReader<Order, kInputs, kPacksInFlight<typename Order::Format, kInputs>, false>;

template <class Order, class Real = typename Order::Format::Real>
CN_DEVICE Real bias_of(const Order& order, const ChannelArray& bias) {
  return bias.scalar(OneChannelAs<Real>{order.cell().channel.first});
}

template <class Order, class F = typename Order::Format>
__global__ void __launch_bounds__(kThreads, kResidentBlocksWithAlgebra)
    mod_relu_forward_kernel(const Wave wave, const ModReluForwardJob job) {
  const Order order(wave, blockIdx.x);
  const Operand<F> y = order.operand(job.output);
  ModReluReader<Order, 1> reader(order, y, {{order.operand(job.input)}});
  const auto bias = bias_of(order, job.bias);
  reader.for_each([&](const Place& place, const auto& samples) {
    const auto results = encode_each<F>([&](int i) {
      return mod_relu<typename F::Real>(F::decode(samples[0][i]), bias, job.by_angle);
    });
    y.store(place, F::pack(order.warp_transpose(results)));
  });
}

template <class Order, class F = typename Order::Format>
__global__ void __launch_bounds__(kThreads, kResidentBlocksWithAlgebra)
    mod_relu_backward_kernel(const Wave wave, const ModReluBackwardJob job, ScalarSum* sums) {
  using Real = typename F::Real;
  const Order order(wave, blockIdx.x);
  const Operand<F> x = order.operand(job.input), dx = order.operand(job.grad_input);
  ModReluReader<Order, 2> reader(order, x, {{order.operand(job.grad_output), x}});
  const Real bias = bias_of(order, job.bias);
  ScalarSum sum{};
  reader.for_each([&](const Place& place, const auto& samples) {
    Real of_pack = 0;  // a sample that does not count is zero, and adds nothing
    const auto results = encode_each<F>([&](int i) {
      const auto gradients = mod_relu_gradients<Real>(F::decode(samples[0][i]),
                                                      F::decode(samples[1][i]), bias, job.by_angle);
      of_pack += gradients.bias;
      return gradients.input;
    });
    if (sums) sum.value += of_pack;
    if (job.grad_input) dx.store(place, F::pack(order.warp_transpose(results)));
  });
  if (!sums) return;
  __shared__ ScalarSum per_thread[kThreads];
  sum = merge_across_block(sum, order.width(), per_thread);
  if (order.reports()) sums[order.sum_index()] = sum;
}

__global__ void __launch_bounds__(kThreads, kResidentBlocks)
    mod_relu_bias_kernel(const PartialSums<ScalarSum> channels, const ChannelArray grad_bias) {
  channels.for_each_total(
      [&](int64_t c, const ScalarSum& total) { grad_bias.set(OneChannel{c}, total.value); });
}

namespace {

// Calls visit(Tag<Order>, wave) with all cells in one wave.
template <class Visit>
void with_wave(const Geometry& geometry, Visit visit) {
  if (geometry.batches * geometry.channels > kMostCellsPerWave)
    throw std::invalid_argument("complexnorm: on CUDA, modReLU takes at most 2^30 channels");
  const Wave wave = make_wave(Tiling(geometry), {0, geometry.batches, 0, geometry.channels});
  const auto with_this = [&](auto order) { visit(order, wave); };
  geometry.dtype == DType::kFloat64 ? with_order<double>(wave.tiling, with_this)
                                    : with_order<float>(wave.tiling, with_this);
}

}  // namespace

void run(const ModReluForwardJob& job, cudaStream_t stream, ScratchGuard&) {
  with_wave(job.geometry, [&](auto order, const Wave& wave) {
    launch(mod_relu_forward_kernel<typename decltype(order)::Type>, wave.blocks, stream, wave, job);
  });
}

void run(const ModReluBackwardJob& job, cudaStream_t stream, ScratchGuard& scratch) {
  with_wave(job.geometry, [&](auto order, const Wave& wave) {
    const int64_t splits = job.grad_bias ? wave.tiling.sums_per_cell : 0;
    ScalarSum* const sums = scratch.take<ScalarSum>(splits * wave.cells());
    launch(mod_relu_backward_kernel<typename decltype(order)::Type>, wave.blocks, stream, wave, job,
           sums);
    const PartialSums<ScalarSum> channels(sums, wave.count, wave.batches, splits);
    if (sums) launch(mod_relu_bias_kernel, channels.blocks, stream, channels, job.grad_bias);
  });
}

}  // namespace complexnorm::cuda

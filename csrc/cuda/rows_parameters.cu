// The gradients of the rows' parameters. They are sums over each channel of all entries, as in a
// batch norm, so this walks the tensors in the orders of cells.
#include "cuda/accumulator.cuh"
#include "cuda/order.cuh"
#include "cuda/parameter_table.cuh"
#include "cuda/partial_sums.cuh"
#include "cuda/row_phases.h"

namespace complexnorm::cuda {

// So that a thread reads it in three vectors.
template <class Real>
struct alignas(16) AlignedCentring {
  Centring<Real> value;
};

template <class T>
CN_DEVICE ColumnSums<double> in_float64(const ColumnSums<T>& sums) {
  return {in_float64(sums.affine), sums.slope};
}

CN_DEVICE ColumnSums<double> merge(const ColumnSums<double>& a, const ColumnSums<double>& b) {
  return {merge(a.affine, b.affine), a.slope + b.slope};
}

// A centring takes fewer registers than the whole algebra, so float32 makes do with 80.
template <class Order>
constexpr int kResidentParameterBlocks =
    std::is_same_v<typename Order::Format::Real, float> ? 3 : kResidentBlocksWithAlgebra;

// A block works through its entries in slices. For each, every thread first derives the centring of
// one row, so the loop over the samples needs no float64. A block's channels lie in at most
// 2^group_bits groups.
template <class Order>
__global__ void __launch_bounds__(kThreads, kResidentParameterBlocks<Order>)
    rows_parameters_kernel(const Wave wave, const RowShape shape, const int group_bits,
                           const RowBackwardJob job, ColumnSums<double>* sums) {
  using F = typename Order::Format;
  using Real = typename F::Real;
  __shared__ AlignedCentring<Real> centrings[kThreads];
  __shared__ ColumnSums<double> per_thread[kThreads];
  const Order order(wave, blockIdx.x);
  const OneChannel channel = order.cell().channel;
  const ColumnParameters<Real>& column = make_per_slot(order, [&] {
    return job.parameters.activated ? read_column<Real>(job.parameters, channel.first)
                                    : ColumnParameters<Real>{};
  });
  const auto group_of = [&](int64_t c) { return unsigned(c) / unsigned(shape.members); };
  const unsigned first_group = group_of(order.first_channel());
  const auto* const of_own_group = centrings + (group_of(channel.first) - first_group);

  per_thread[threadIdx.x] = {};
  const int most_entries = kThreads >> group_bits;
  for (int first = 0; first < order.rows(); first += most_entries) {
    const Order slice = order.slice(first, smaller(most_entries, order.rows() - first));
    const Operand<F> g = slice.operand(job.grad_output);
    PackReader<Order, 2> reader(slice, g, {{g, slice.operand(job.input)}});
    const int entry = threadIdx.x >> group_bits;
    const unsigned group = first_group + threadIdx.x - (entry << group_bits);
    if (entry < slice.rows() && group < shape.groups) {
      const OneChannel row{(slice.first_row() + entry) * shape.groups + group};
      centrings[threadIdx.x] = {cast<Real>(saved_centring<Real>(job, row))};
    }
    __syncthreads();
    const auto add = [&](bool is_activated, auto& recent, const Place& place, const auto& samples) {
      CN_UNROLL
      for (int i = 0; i < F::kPack; ++i) {
        if (!contains(place.owned, i)) continue;
        spare_registers<F>();
        Vec2<Real> gradient = F::decode(samples[0][i]);
        const Vec2<Real> z = whiten(of_own_group[slice.row_of(place, i) << group_bits].value,
                                    F::decode(samples[1][i]));
        if (is_activated) {
          const Vec2<Real> before = evaluate(column.affine, z);
          recent.slope = plus_slope_gradient(recent.slope, before, gradient);
          gradient = leak_gradient(before, gradient, column.slope);
        }
        accumulate(recent.affine, gradient, z);
      }
    };
    // One branch for each pack, so that the compiler can leave the activation out.
    add_packs<Real>(reader, per_thread[threadIdx.x], [&](auto&... pack) {
      job.parameters.activated ? add(true, pack...) : add(false, pack...);
    });
    __syncthreads();
  }
  const auto total = merge_across_block(per_thread[threadIdx.x], order.width(), per_thread);
  if (!order.reports()) return;
  if (sums) {
    sums[order.sum_index()] = total;
  } else {
    job.gradients.set(channel, total.affine, total.slope);
  }
}

__global__ void __launch_bounds__(kThreads, kResidentBlocks)
    finish_parameters_kernel(const PartialSums<ColumnSums<double>> channels, const int64_t first,
                             const ParameterGradients gradients) {
  channels.for_each_total([&](int64_t c, const ColumnSums<double>& total) {
    gradients.set(OneChannel{first + c}, total.affine, total.slope);
  });
}

template <class Real>
void reduce_parameter_gradients(const Wave& wave, const RowShape& shape, const RowBackwardJob& job,
                                ColumnSums<double>* sums, cudaStream_t stream) {
  const int64_t splits = wave.tiling.sums_per_cell;
  // For a block that starts at any column, so that waves do not move the slices.
  const int64_t groups =
      std::min(shape.groups, ceil_div(wave.tiling.width - 1, shape.columns()) + 1);
  const int group_bits = __builtin_ctz(power_of_two_at_least(groups, kWarpSize));
  with_order<Real>(wave.tiling, [&](auto order) {
    launch(rows_parameters_kernel<typename decltype(order)::Type>, wave.blocks, stream, wave, shape,
           group_bits, job, splits > 1 ? sums : nullptr);
  });
  const PartialSums<ColumnSums<double>> channels(sums, wave.count, 1, splits);
  if (splits > 1)
    launch(finish_parameters_kernel, channels.blocks, stream, channels, wave.first, job.gradients);
}

template void reduce_parameter_gradients<float>(const Wave&, const RowShape&, const RowBackwardJob&,
                                                ColumnSums<double>*, cudaStream_t);
template void reduce_parameter_gradients<double>(const Wave&, const RowShape&,
                                                 const RowBackwardJob&, ColumnSums<double>*,
                                                 cudaStream_t);

}  // namespace complexnorm::cuda

// The gradients of the rows' parameters. They are sums over each channel of all entries, as in a
// batch norm, so this walks the tensors in the orders of cells.
#include "cuda/accumulator.cuh"
#include "cuda/order.cuh"
#include "cuda/partial_sums.cuh"
#include "cuda/row_phases.h"

namespace complexnorm::cuda {

// In float64, which is cheaper here than to derive a Centring for a row that gives the thread one
// sample or one pack.
template <class Record, class Real>
CN_DEVICE Vec2<Real> whiten_by(const Record& row, const Vec2<Real>& x) {
  const auto& r = row.whitening;
  return cast<Real>(multiply_add({r.xx, r.xy, r.xy, r.yy}, cast<double>(x) - row.mean, {}));
}

template <class Order, class Record>
__global__ void __launch_bounds__(kThreads, kResidentBlocksWithAlgebra)
    rows_parameters_kernel(const Wave wave, const RowShape shape, const RowBackwardJob job,
                           const Record* statistics, AffineGradients* sums) {
  using F = typename Order::Format;
  const Order order(wave, blockIdx.x);
  const Operand<F> g = order.operand(job.grad_output);
  // Eight vectors, as this has half as many threads on a multiprocessor as the passes of cells. Two
  // packs of eight samples would spill.
  constexpr int kPacks = F::kPack == 8 ? 1 : 4 / F::kVectors;
  PackReader<Order, 2, kPacks, false> reader(order, g, {{g, order.operand(job.input)}});
  const OneChannel channel = order.cell().channel;
  // Only a group norm has these records, and several rows in an entry.
  const unsigned groups = std::is_same_v<Record, Statistics> ? unsigned(shape.groups) : 1;
  statistics += order.first_row() * groups + (groups > 1 ? channel.first / shape.members : 0);

  __shared__ AffineGradients per_thread[kThreads];
  const AffineGradients own = sum_packs<typename F::Real>(
      reader, per_thread[threadIdx.x], [&](auto& recent, const Place& place, const auto& samples) {
        if (!place.owned) return;
        CN_UNROLL
        for (int i = 0; i < F::kPack; ++i) {
          // A sample that does not count is zero, and adds nothing. Without a branch around the
          // arithmetic, the loads of all these statistics can be under way together.
          const uint64_t row = uint64_t{order.row_of(place, i)} * groups;
          const Record saved = contains(place.owned, i) ? statistics[row] : Record{};
          accumulate(recent, F::decode(samples[0][i]), whiten_by(saved, F::decode(samples[1][i])));
        }
      });
  const AffineGradients total = merge_across_block(own, order.width(), per_thread);
  if (!order.reports()) return;
  if (sums) {
    sums[order.sum_index()] = total;
  } else {
    job.gradients.set(channel, total, 0.0);
  }
}

__global__ void __launch_bounds__(kThreads, kResidentBlocks)
    finish_parameters_kernel(const PartialSums<AffineGradients> channels, const int64_t first,
                             const ParameterGradients gradients) {
  channels.for_each_total([&](int64_t c, const AffineGradients& total) {
    gradients.set(OneChannel{first + c}, total, 0.0);
  });
}

template <class Real>
void reduce_parameter_gradients(const Wave& wave, const RowShape& shape, const RowBackwardJob& job,
                                AffineGradients* sums, cudaStream_t stream) {
  const int64_t splits = wave.tiling.sums_per_cell;
  with_order<Real>(wave.tiling, [&](auto order) {
    using Order = typename decltype(order)::Type;
    AffineGradients* const partial = splits > 1 ? sums : nullptr;
    if (!job.statistics) {
      launch(rows_parameters_kernel<Order, Statistics>, wave.blocks, stream, wave, shape, job,
             job.of_groups.statistics, partial);
    } else if constexpr (!Order::kOneChannel) {  // a layer norm has no planes
      launch(rows_parameters_kernel<Order, RowStatistics>, wave.blocks, stream, wave, shape, job,
             job.statistics, partial);
    }
  });
  const PartialSums<AffineGradients> channels(sums, wave.count, 1, splits);
  if (splits > 1)
    launch(finish_parameters_kernel, channels.blocks, stream, channels, wave.first, job.gradients);
}

template void reduce_parameter_gradients<float>(const Wave&, const RowShape&, const RowBackwardJob&,
                                                AffineGradients*, cudaStream_t);
template void reduce_parameter_gradients<double>(const Wave&, const RowShape&,
                                                 const RowBackwardJob&, AffineGradients*,
                                                 cudaStream_t);

}  // namespace complexnorm::cuda

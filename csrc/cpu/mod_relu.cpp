// Shares the blocks of a modReLU among the threads.
#include <algorithm>

#include "cpu/cpu.h"
#include "cpu/huge_pages.h"
#include "cpu/isa.h"
#include "cpu/tiling.h"

namespace complexnorm::cpu {
namespace {

// Calls visit(block, biases, split), where the split is one tile of one batch.
template <class Visit>
void for_each_block(const Tiling& tiling, const ChannelArray& bias, const ThreadPool& pool,
                    Visit visit) {
  const Geometry& geometry = tiling.geometry();
  const int64_t width = tiling.block_channels(), across = ceil_div(geometry.channels, width);
  const int64_t samples = geometry.batches * geometry.channels * geometry.samples_per_cell();
  pool.for_samples(samples).for_each(geometry.batches * tiling.tiles() * across, [&](int64_t task) {
    const int64_t split = task / across, first = task % across * width;
    const CellRun cells{split / tiling.tiles(), first, std::min(width, geometry.channels - first),
                        0};
    double biases[kMaxColumns];
    for (int64_t c = 0; c < cells.count; ++c) biases[c] = bias.scalar(OneChannel{first + c});
    tiling.for_each_block(cells, split % tiling.tiles(), Direction::kAscending,
                          [&](const Block& block) { visit(block, biases, split); });
  });
}

Tiling tiling_for(const Geometry& geometry, const View& output, const ThreadPool& pool) {
  if (output) request_huge_pages(geometry, output);
  const bool streams = output && is_worth_streaming(geometry, /*reduces=*/false, pool);
  return {geometry, /*reduces=*/false, streams};
}

}  // namespace

void run(const ModReluForwardJob& job, const ThreadPool& pool, ScratchGuard&) {
  const Tiling tiling = tiling_for(job.geometry, job.output, pool);
  const ModReluPasses passes = current_isa().mod_relu(job.geometry, tiling.order());
  for_each_block(tiling, job.bias, pool, [&](const Block& block, const double* biases, int64_t) {
    passes.forward(block, {biases, job.by_angle}, job.input, job.output);
  });
}

void run(const ModReluBackwardJob& job, const ThreadPool& pool, ScratchGuard& scratch) {
  const Tiling tiling = tiling_for(job.geometry, job.grad_input, pool);
  const ModReluPasses passes = current_isa().mod_relu(job.geometry, tiling.order());
  const int64_t channels = job.geometry.channels;
  const int64_t splits = job.grad_bias ? job.geometry.batches * tiling.tiles() : 0;
  double* const sums = scratch.take<double>(splits * channels);
  std::fill_n(sums, splits * channels, 0.0);
  for_each_block(
      tiling, job.bias, pool, [&](const Block& block, const double* biases, int64_t split) {
        passes.backward(block, {biases, job.by_angle}, job.grad_output, job.input, job.grad_input,
                        splits ? sums + split * channels + block.first_channel : nullptr);
      });
  for (int64_t c = 0; splits && c < channels; ++c) {
    double total = 0;
    for (int64_t split = 0; split < splits; ++split) total += sums[split * channels + c];
    job.grad_bias.set(OneChannel{c}, total);
  }
}

}  // namespace complexnorm::cpu

#include "cuda/row_tiling.h"

#include <algorithm>
#include <stdexcept>

namespace complexnorm::cuda {
namespace {

// As many as a large card holds at once. Threads get less than they could hold until there are so
// many blocks, but no less than one pack.
constexpr int64_t kLeastBlocks = 256;

}  // namespace

// Rows that do not fill whole packs leave room for a partial one at each end.
int RowTiling::longest_piece(int64_t columns, const Geometry& geometry) {
  const int pack = pack_of(geometry);
  return kThreads * held_samples(size_of(geometry.dtype)) - (columns % pack ? pack : 0);
}

RowTiling::RowTiling(const RowShape& shape, const Geometry& geometry, const Parameters& parameters,
                     std::initializer_list<View> views)
    : shape(shape),
      pack(pack_of(geometry)),
      piece(int(shape.columns())),
      reciprocal(unsigned(ceil_div(int64_t{1} << 31, shape.inner))) {
  const int64_t rows = shape.rows(), columns = shape.columns(), bytes = size_of(geometry.dtype);
  if (shape.channels() > kMostRowChannels) {
    throw std::invalid_argument(
        "complexnorm: on CUDA, a layer norm's rows must not exceed 2^29 values");
  }
  if (const int longest = longest_piece(columns, geometry); columns > longest) {
    const int64_t wanted = std::max(ceil_div(columns, longest), ceil_div(kLeastBlocks, rows));
    const int64_t warps = ceil_div(columns, wanted * kWarpSize * pack);
    piece = int(std::clamp<int64_t>(warps * kWarpSize * pack, kThreads * pack, longest));
    pieces = int(ceil_div(columns, piece));
  }
  const int64_t packs = packs_to_cover(columns, pack);
  const bool stages = shape.members <= most_staged_channels(bytes);
  row_threads =
      std::max(kThreads / kMostBlockRows,
               power_of_two_at_least(ceil_div(packs * pack, held_samples(bytes)), kThreads));
  for (;; row_threads *= 2) {
    block_rows = kThreads / row_threads;
    staged_channels = stages ? int(std::min<int64_t>(block_rows, shape.groups) * shape.members) : 0;
    const bool has_few_blocks = ceil_div(rows, block_rows) < kLeastBlocks && row_threads < packs;
    if (block_rows == 1 || !(has_few_blocks || staged_channels > most_staged_channels(bytes)))
      break;
  }
  const auto is_aligned = [&](const View& view) {
    const auto im = geometry.interleaved ? 0 : uintptr_t(view.im);
    return (uintptr_t(view.re) | im | view.outer_stride * bytes) % kVectorBytes == 0;
  };
  const bool is_whole = shape.groups == 1 && shape.inner == 1 && !parameters.activated &&
                        columns % pack == 0 && std::all_of(views.begin(), views.end(), is_aligned);
  if (is_whole && (stages || has_any(parameters)))
    kind = stages ? RowKind::kWholeAndStaged : RowKind::kWhole;
}

}  // namespace complexnorm::cuda

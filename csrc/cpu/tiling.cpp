#include "cpu/tiling.h"

#include <numeric>

namespace complexnorm::cpu {
namespace {

// A block shares one pivot, so its length bounds the rounding error of the moments.
constexpr int64_t kPlaneBlockSamples = 8192;
constexpr int64_t kColumnBlockRows = 512;

// The rows of a block lie far apart, often a multiple of 4 KiB, and then compete for the same sets
// of the cache. So a block of short planes is low, and as wide as it takes to read long stretches.
constexpr int64_t kPlaneBlockRows = 16;
constexpr int64_t kStretchSamples = 2048;

// So many rows repay the scalar work on a further column.
constexpr int64_t kRowsForColumn = 16;

// The columns into which narrow halves are folded. They must be whole packs, and one is slower.
constexpr int64_t kFoldedHalves = 4 * kWidestVector;

// In so long a plane, the cache lines that it shares with its neighbours are few.
constexpr int64_t kLongPlane = 1024;

// Enough tasks to occupy a large machine when there are few channels.
constexpr int64_t kTasksWanted = 64;

static_assert(kWidestVector <= kShortPlane, "columns order needs adjacent planes");

// Short planes leave lanes idle in planes order. Columns order fills them, but does some scalar
// work for each column, which only many rows repay.
Order order_for(const Geometry& geometry) {
  const int64_t shortest_plane = geometry.outer <= 32 ? kWidestVector / 2 : kWidestVector;
  return geometry.inner < shortest_plane ? Order::kColumns : Order::kPlanes;
}

// Cuts the rows into blocks of at most `most`, all alike, and as many as 2, 4 or 8 threads divide.
int64_t even_rows(int64_t rows, int64_t most) {
  const int64_t blocks = ceil_div(rows, most);
  const int64_t granule = blocks <= 2 ? 1 : blocks <= 4 ? 4 : 8;
  return blocks ? ceil_div(rows, ceil_div(blocks, granule) * granule) : most;
}

}  // namespace

Tiling::Tiling(const Geometry& geometry, bool reduces, bool streams)
    : geometry_(geometry), streams_(streams), order_(order_for(geometry)) {
  order_ == Order::kPlanes ? cut_planes(reduces) : cut_columns();
  blocks_ = ceil_div(geometry.outer, block_rows_) * pieces_;
  const int64_t ranges = geometry.batches * ceil_div(geometry.channels, block_channels_);
  tiles_ = std::max<int64_t>(1, std::min(blocks_, ceil_div(kTasksWanted, ranges)));
}

void Tiling::cut_planes(bool reduces) {
  const int64_t inner = geometry_.inner;
  const int64_t even_share = ceil_div(inner, ceil_div(inner, kPlaneBlockSamples));
  piece_ = ceil_div(even_share, kWidestVector) * kWidestVector;
  pieces_ = ceil_div(inner, piece_);
  streams_ &= inner >= kLongPlane || fills_cache_lines(geometry_, inner);
  int64_t most_rows = std::max<int64_t>(1, kPlaneBlockSamples / inner);
  // Each further block rounds the mean once more, and float64 data has no digits to spare for that.
  if (geometry_.dtype != DType::kFloat64) most_rows = std::min(most_rows, kPlaneBlockRows);
  block_rows_ = even_rows(geometry_.outer, most_rows);
  // A reduction takes fewer channels, which then stay in cache until they are applied. Small ones
  // still share a block, so that they can share the lanes of the finish phase.
  const int64_t samples = reduces ? std::max<int64_t>(1, geometry_.samples_per_cell()) : inner;
  const int64_t channels = std::max(kPlaneBlockSamples / samples, kStretchSamples / inner);
  block_channels_ = std::clamp<int64_t>(channels, 1, kMaxColumns);
}

void Tiling::cut_columns() {
  block_channels_ = kMaxColumns / geometry_.inner;
  const int64_t width = geometry_.channels * geometry_.inner;
  if (geometry_.dense_rows) {
    const int64_t fills_vectors = kWidestVector / std::gcd(width, kWidestVector);
    const int64_t most = std::min(kMaxColumns / width, geometry_.outer / kRowsForColumn);
    fold_ = std::clamp<int64_t>(most, 1, fills_vectors);
  } else if (geometry_.narrow_halves && geometry_.outer * width >= kRowsForColumn * kFoldedHalves) {
    fold_ = kFoldedHalves / width;
  }
  const int64_t block_width = std::min(width, block_channels_ * geometry_.inner) * fold_;
  streams_ &=
      fills_cache_lines(geometry_, width * fold_) && fills_cache_lines(geometry_, block_width);
  block_rows_ = even_rows(ceil_div(geometry_.outer, fold_), kColumnBlockRows) * fold_;
}

}  // namespace complexnorm::cpu

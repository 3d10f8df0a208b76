#include "cpu/tiling.h"

#include <numeric>

namespace complexnorm::cpu {
namespace {

// A block shares one pivot, so its length bounds the rounding error of the moments.
constexpr int64_t kPlaneBlockSamples = 8192;
constexpr int64_t kColumnBlockRows = 512;

// Enough tasks to occupy a large machine when there are few channels.
constexpr int64_t kTasksWanted = 64;

static_assert(kWidestVector <= kShortPlane, "columns order needs adjacent planes");

// Short planes leave lanes idle in planes order. Columns order fills them, but does some scalar
// work for each column, which only many rows repay.
Order order_for(const Geometry& geometry) {
  const int64_t shortest_plane = geometry.outer <= 32 ? kWidestVector / 2 : kWidestVector;
  return geometry.inner < shortest_plane ? Order::kColumns : Order::kPlanes;
}

}  // namespace

Tiling::Tiling(const Geometry& geometry, bool streams)
    : geometry_(geometry), streams_(streams), order_(order_for(geometry)) {
  order_ == Order::kPlanes ? cut_planes() : cut_columns();
  blocks_ = ceil_div(geometry.outer, block_rows_) * pieces_;
  const int64_t ranges = geometry.batches * ceil_div(geometry.channels, block_channels_);
  tiles_ = std::max<int64_t>(1, std::min(blocks_, ceil_div(kTasksWanted, ranges)));
}

void Tiling::cut_planes() {
  const int64_t inner = geometry_.inner;
  const int64_t even_share = ceil_div(inner, ceil_div(inner, kPlaneBlockSamples));
  piece_ = ceil_div(even_share, kWidestVector) * kWidestVector;
  pieces_ = ceil_div(inner, piece_);
  block_rows_ = std::max<int64_t>(1, kPlaneBlockSamples / inner);
  // Small channels share a block, so that they can share the lanes of the finish phase.
  const int64_t samples = std::max<int64_t>(1, geometry_.samples_per_cell());
  block_channels_ = std::clamp<int64_t>(kPlaneBlockSamples / samples, 1, 64);
}

void Tiling::cut_columns() {
  block_channels_ = kMaxColumns / geometry_.inner;
  const int64_t width = geometry_.channels * geometry_.inner;
  if (geometry_.dense_rows) {
    const int64_t fills_vectors = kWidestVector / std::gcd(width, kWidestVector);
    fold_ = std::clamp<int64_t>(kMaxColumns / width, 1, fills_vectors);
  }
  block_rows_ = kColumnBlockRows * fold_;
}

}  // namespace complexnorm::cpu

#include "cpu/tiling.h"

#include <numeric>

namespace complexnorm::cpu {
namespace {

constexpr int64_t kWidestVector = 16;  // in samples

// A block shares one pivot, so its length bounds the rounding error of the moments.
constexpr int64_t kPlaneBlockSamples = 8192;
constexpr int64_t kColumnBlockRows = 512;

// Enough tasks to occupy a large machine when there are few channels.
constexpr int64_t kTasksWanted = 64;

static_assert(kWidestVector <= kShortPlane, "columns order needs adjacent planes");

}  // namespace

Tiling::Tiling(const Geometry& geometry)
    : geometry_(geometry),
      order_(geometry.inner < kWidestVector ? Order::kColumns : Order::kPlanes) {
  order_ == Order::kPlanes ? cut_planes() : cut_columns();
  blocks_ = ceil_div(geometry.outer, block_rows_) * pieces_;
  const int64_t ranges = ceil_div(geometry.channels, block_channels_);
  tiles_ = std::max<int64_t>(1, std::min(blocks_, ceil_div(kTasksWanted, ranges)));
}

void Tiling::cut_planes() {
  const int64_t inner = geometry_.inner;
  const int64_t even_share = ceil_div(inner, ceil_div(inner, kPlaneBlockSamples));
  piece_ = ceil_div(even_share, kWidestVector) * kWidestVector;
  pieces_ = ceil_div(inner, piece_);
  block_rows_ = std::max<int64_t>(1, kPlaneBlockSamples / inner);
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

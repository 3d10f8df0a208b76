#include "cuda/tiling.h"

#include <algorithm>

namespace complexnorm::cuda {
namespace {

// Below this length, a plane's first and last memory sectors are too large a part of it.
constexpr int64_t kLeastPlane = 16;
static_assert(kLeastPlane <= kShortPlane, "columns order needs adjacent planes");

// The largest cards hold about 600 of these blocks at a time.
constexpr int64_t kBlocksWanted = 1024;

// The packs that a thread should take, at least, to be worth its block's reduction. A block of
// columns has a partial sum and coefficients for each, which this keeps to 3% of its traffic.
constexpr int64_t kLeastPlaneSteps = 8, kLeastColumnSteps = 16;

// So that 256 KiB of scratch hold a channel.
constexpr int64_t kMostSumsPerChannel = 4096;

// In rows or packs. It leaves room in an int for the steps that a thread takes past the end.
constexpr int64_t kLongestSide = 1 << 26;

// How many blocks should share a channel or column, if each is to have `least` of its `units`.
int64_t splits_wanted(int64_t blocks_across, int64_t units, int64_t least) {
  return std::max<int64_t>(1, std::min(ceil_div(kBlocksWanted, blocks_across), units / least));
}

}  // namespace

Tiling::Tiling(const Geometry& geometry)
    : geometry(geometry),
      by_columns(geometry.inner < kLeastPlane),
      pack(int(kVectorBytes / (size_of(geometry.dtype) * geometry.step()))) {
  by_columns ? cut_columns() : cut_planes();
  step_rows = kThreads / block_packs;
  step_packs = kThreads % block_packs;
  splits = ceil_div(geometry.outer, block_rows) * pieces;
  sums_per_channel = splits * (by_columns ? geometry.inner : 1);
}

void Tiling::cut_planes() {
  const int64_t inner = geometry.inner, outer = geometry.outer;
  // Enough to cover a plane wherever it starts.
  const int64_t plane_packs = inner % pack == 0 ? inner / pack : ceil_div(inner + pack - 1, pack);
  const int64_t splits =
      splits_wanted(geometry.channels, outer * plane_packs, kLeastPlaneSteps * kThreads);
  cut_rows(splits);
  const int64_t even_share = ceil_div(plane_packs, std::max<int64_t>(1, splits / outer));
  block_packs =
      int(std::min({ceil_div(even_share, kWarpSize) * kWarpSize, plane_packs, kLongestSide}));
  pieces = int(ceil_div(plane_packs, block_packs));
}

void Tiling::cut_columns() {
  const int64_t columns = geometry.channels * geometry.inner;
  width = std::max(pack, power_of_two_at_least(columns, kWarpSize));
  block_packs = width / pack;
  cut_rows(std::min(kMostSumsPerChannel / geometry.inner,
                    splits_wanted(ceil_div(columns, width), geometry.outer,
                                  kLeastColumnSteps * kThreads / block_packs)));
}

void Tiling::cut_rows(int64_t splits) {
  block_rows = int(std::clamp<int64_t>(ceil_div(geometry.outer, splits), 1, kLongestSide));
}

Wave make_wave(const Tiling& tiling, int64_t first, int64_t count) {
  Wave wave{tiling, first, count, 0, 0};
  const int64_t columns = wave.end_column() - wave.first_block_column();
  wave.blocks_across = unsigned(tiling.by_columns ? ceil_div(columns, tiling.width) : count);
  wave.blocks = unsigned(wave.blocks_across * tiling.splits);
  return wave;
}

int power_of_two_at_least(int64_t n, int most) {
  int power = 1;
  while (power < n && power < most) power *= 2;
  return power;
}

}  // namespace complexnorm::cuda

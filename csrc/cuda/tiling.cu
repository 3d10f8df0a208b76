#include "cuda/tiling.h"

#include <algorithm>

namespace complexnorm::cuda {
namespace {

// Below this length, a plane's first and last memory sectors are too large a part of it.
constexpr int64_t kLeastPlane = 16;
static_assert(kLeastPlane <= kShortPlane, "columns order needs adjacent planes");

// The largest cards hold about 600 of these blocks at a time. A large tensor gets two rounds of
// them, and one of middle size gets smaller blocks until they make one round.
constexpr int64_t kBlocksWanted = 1024, kBlocksToFillCard = 512;

// The packs of planes that a thread should take to be worth its block's reduction, and the fewest
// that it gets in order to fill the card.
constexpr int64_t kGoodPlaneSteps = 8, kLeastPlaneSteps = 2;

// A block of columns has a partial sum and coefficients for each. With so many bytes of each
// column, they are 3% of its traffic. So the card is filled with narrower blocks and not with
// shorter ones, down to two memory sectors of a row.
constexpr int64_t kLeastColumnBytes = 2048, kLeastRowBytes = 64;

// The rows of a block that keeps its width. Its partial sums are at most 3% of its traffic too.
constexpr int64_t kLeastWideRows = 256;

// So that 256 KiB of scratch hold them, and one block can merge them.
constexpr int64_t kMostSumsPerSet = 4096;

// In rows or packs. It leaves room in an int for the steps that a thread takes past the end.
constexpr int64_t kLongestSide = 1 << 26;

// How many blocks should share a channel or column to make `blocks` in all, if each is to have
// `least` of its `units`.
int64_t splits_for(int64_t blocks, int64_t blocks_across, int64_t units, int64_t least) {
  return std::max<int64_t>(1, std::min(ceil_div(blocks, blocks_across), units / least));
}

}  // namespace

Tiling::Tiling(const Geometry& geometry, bool has_row_statistics)
    : geometry(geometry), by_columns(geometry.inner < kLeastPlane), pack(pack_of(geometry)) {
  by_columns ? cut_columns(has_row_statistics) : cut_planes();
  step_rows = kThreads / block_packs;
  step_packs = kThreads % block_packs;
  splits = ceil_div(geometry.outer, block_rows) * pieces;
  sums_per_cell = splits * (by_columns ? geometry.inner : 1);
}

// In a fused block, most threads wait while a few run the algebra. With many rounds of blocks those
// waits would add up, whereas the finish kernel runs the algebra of all channels side by side.
bool Tiling::is_fused() const {
  return sums_per_cell == 1 && geometry.set_channels == 1 &&
         geometry.batches * ceil_div(geometry.channels, width) <= kBlocksToFillCard;
}

void Tiling::cut_planes() {
  const int64_t inner = geometry.inner, outer = geometry.outer;
  const int64_t plane_packs = packs_to_cover(inner, pack);
  const auto splits_with = [&](int64_t blocks, int64_t steps) {
    return splits_for(blocks, geometry.batches * geometry.channels, outer * plane_packs,
                      steps * kThreads);
  };
  int64_t splits = splits_with(kBlocksWanted, kGoodPlaneSteps);
  // A small channel stays whole, as one launch saves it more than further blocks would.
  if (splits > 1) splits = std::max(splits, splits_with(kBlocksToFillCard, kLeastPlaneSteps));
  cut_rows(splits);
  const int64_t even_share = ceil_div(plane_packs, std::max<int64_t>(1, splits / outer));
  block_packs =
      int(std::min({ceil_div(even_share, kWarpSize) * kWarpSize, plane_packs, kLongestSide}));
  pieces = int(ceil_div(plane_packs, block_packs));
}

void Tiling::cut_columns(bool has_row_statistics) {
  const int64_t columns = geometry.channels * geometry.inner;
  width = std::max(pack, power_of_two_at_least(columns, kWarpSize));
  const auto across = [&](int width) { return geometry.batches * ceil_div(columns, width); };
  const int64_t least_rows =
      has_row_statistics ? kLeastWideRows : kLeastColumnBytes / (2 * size_of(geometry.dtype));
  const int64_t most_splits =
      std::max<int64_t>(1, kMostSumsPerSet / (geometry.set_channels * geometry.inner));
  const int64_t splits =
      std::min(most_splits, splits_for(kBlocksWanted, across(width), geometry.outer, least_rows));
  const int least_width = has_row_statistics ? width : pack * kLeastRowBytes / kVectorBytes;
  while (width > least_width && across(width / 2) * splits <= kBlocksToFillCard) {
    width /= 2;
  }
  block_packs = width / pack;
  cut_rows(splits);
}

void Tiling::cut_rows(int64_t splits) {
  block_rows = int(std::clamp<int64_t>(ceil_div(geometry.outer, splits), 1, kLongestSide));
}

Wave make_wave(const Tiling& tiling, const CellRange& cells) {
  Wave wave{cells, tiling, 0, 0, 0};
  const int64_t columns = wave.end_column() - wave.first_block_column();
  wave.blocks_across = unsigned(tiling.by_columns ? ceil_div(columns, tiling.width) : cells.count);
  wave.blocks_per_batch = unsigned(wave.blocks_across * tiling.splits);
  wave.blocks = unsigned(wave.blocks_per_batch * cells.batches);
  return wave;
}

int pack_of(const Geometry& geometry) {
  return int(kVectorBytes / (size_of(geometry.dtype) * geometry.step()));
}

int64_t packs_to_cover(int64_t samples, int pack) {
  return samples % pack == 0 ? samples / pack : ceil_div(samples + pack - 1, pack);
}

int power_of_two_at_least(int64_t n, int most) {
  int power = 1;
  while (power < n && power < most) power *= 2;
  return power;
}

}  // namespace complexnorm::cuda

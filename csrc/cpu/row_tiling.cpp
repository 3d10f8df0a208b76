#include "cpu/row_tiling.h"

#include <algorithm>
#include <numeric>

#include "cpu/threads.h"

namespace complexnorm::cpu {
namespace {

// The engine of cells spends about 900 cycles of a step on each. From this size on, that is little.
constexpr int64_t kLargeCell = 1024;

// A block shares one pivot, so its length bounds the rounding error of the moments.
constexpr int64_t kBlockSamples = 8192;

// What a chunk and its tables may take of the second-level cache.
constexpr int64_t kCacheBytes = 256 << 10;

constexpr int64_t kMostTiles = 64;

// For each column, in the table of parameters and in a table of their gradients' sums.
constexpr int64_t kParameterBytes = kNumbersPerColumn * sizeof(float);
constexpr int64_t kSumBytes = kNumbersPerColumn * sizeof(double);

int64_t power_of_two_below(int64_t n) {
  int64_t power = 1;
  while (2 * power <= n) power *= 2;
  return power;
}

int64_t round_up(int64_t n, int64_t granule) { return ceil_div(n, granule) * granule; }

bool uses_tables_once(const RowShape& shape) {
  return shape.entries * shape.runs <= kChunkRows && !shape.runs_are_channels;
}

}  // namespace

RowShape RowShape::of_layer_norm(const Geometry& geometry) {
  return {geometry.outer, 1, geometry.channels, 1, geometry.channels};
}

std::optional<RowShape> RowShape::of_group_norm(const Geometry& geometry) {
  const int64_t members = geometry.set_channels, outer = geometry.outer, inner = geometry.inner;
  RowShape shape{geometry.batches, geometry.channels / members, members, 1, members * inner, inner};
  if (outer == 1 && (inner >= kShortPlane || members == 1)) {
    // The algebra runs on the rows of a chunk side by side, and few short ones would not repay it.
    const bool fills_lanes = shape.entries * members >= 8;
    // In instance norm a cell is a set, so cells have no more algebra, and they follow the memory.
    const bool suits_cells =
        members == 1 && geometry.channels >= kWidestVector && inner >= kWidestVector / 2;
    if (inner >= kLargeCell || !fills_lanes || suits_cells) return std::nullopt;
    return RowShape{shape.entries, shape.groups, members, members, inner, 1, true};
  }
  if (outer > 1) {
    if (inner > 1) return std::nullopt;
    // If nothing lies between the positions, a run takes as many as divide their number.
    if (shape.groups == 1 && geometry.dense_rows && outer * members <= kBlockSamples) {
      shape.positions = std::clamp<int64_t>(kMaxRowPiece / members, 1, outer);
      while (outer % shape.positions) --shape.positions;
    }
    shape.width *= shape.positions;
    shape.runs = outer / shape.positions;
    // A narrow run leaves lanes idle. Cells in columns order fill them, but pay for each channel,
    // and more so where those are few. The two were measured to break even here.
    const int64_t most_runs = (7 + 20 / geometry.channels) * std::min(shape.width, kWidestVector);
    if (shape.runs > most_runs) return std::nullopt;
  }
  const int64_t columns = shape.groups * round_up(shape.width, kWidestVector);
  const bool affords_tables = columns * (kParameterBytes + kSumBytes) <= geometry.bytes();
  return affords_tables || uses_tables_once(shape) ? std::optional(shape) : std::nullopt;
}

RowTiling::RowTiling(const RowShape& shape, int64_t sample_bytes, int tensors, bool sums,
                     bool streams, bool activated)
    : shape(shape), streams(streams), activated(activated) {
  const int64_t columns = shape.columns(), samples = shape.runs * shape.width;
  const int64_t granule = shape.runs_are_channels ? 1 : std::lcm(kWidestVector, shape.inner);
  // A run of several positions is a single piece, as its channels repeat.
  const int64_t most = shape.positions > 1
                           ? kMaxRowPiece
                           : std::min(kMaxRowPiece, kBlockSamples / (samples / columns));
  pieces = ceil_div(columns, std::max(granule, most / granule * granule));
  piece = pieces == 1 ? round_up(columns, shape.runs_are_channels ? 1 : kWidestVector)
                      : round_up(ceil_div(columns, pieces), granule);
  pieces = ceil_div(columns, piece);

  // A chunk should stay in cache, but has to repay its passes over the tables. If those do not stay
  // either, it is as tall as it can be.
  const int64_t row_bytes = samples * sample_bytes;
  const int64_t table_bytes = pieces * piece * (kParameterBytes + (sums ? kSumBytes : 0));
  is_one_chunk = uses_tables_once(shape);
  chunk_rows = std::max(kCacheBytes / (tensors * row_bytes), ceil_div(2 * table_bytes, row_bytes));
  if (is_one_chunk || table_bytes > kCacheBytes || chunk_rows > kChunkRows) chunk_rows = kChunkRows;

  // A power of two is what threads most often divide.
  tiles = std::min(kMostTiles, shape.entries);
  tiles = std::min(tiles, 2 * ceil_div(shape.entries, chunk_rows) - 1);
  if (sums) {
    // Each tile has a table to clear and to add up. Those may take a fifth of the tensor's size
    // until threads have eight tiles to share, and a twentieth beyond that.
    const int64_t ratio = shape.entries * row_bytes / (pieces * piece * kSumBytes);
    tiles = std::min(tiles, std::max(std::min<int64_t>(ratio / 5, 8), ratio / 20));
  }
  tiles = power_of_two_below(tiles);
}

RowBlock RowTiling::block(int64_t first_entry, int64_t entries, int64_t group,
                          int64_t index) const {
  const int64_t first = index * piece, count = std::min(piece, shape.columns() - first);
  if (shape.runs_are_channels) {
    return {first_entry, entries,     group,   first, count,
            0,           shape.width, streams, false, first_slope()};
  }
  return {first_entry,
          entries,
          group,
          0,
          shape.runs,
          first,
          count,
          streams,
          pieces > 1 && shape.runs == 1,
          first_slope()};
}

}  // namespace complexnorm::cpu

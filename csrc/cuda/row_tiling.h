// Cuts rows into thread blocks. As for cells, the cuts follow from the geometry alone.
//
// A thread holds its part of a row in registers through all three phases. Neighbouring threads lie
// along the row, and a block takes as many rows as it has threads for:
//
//   row 0   | thread 0 | thread 1 | thread 0 | thread 1 | ...
//   row 1   | thread 2 | thread 3 | thread 2 | thread 3 | ...
//
// A row that is too long for one block is cut into pieces, and each phase then has its own launch.
#pragma once

#include <cstdint>
#include <initializer_list>

#include "core/jobs.h"
#include "core/pointwise.h"
#include "core/view.h"
#include "cuda/tiling.h"

namespace complexnorm::cuda {

// What a thread holds of each tensor: as much as one float32 sum takes, which is at most eight
// vectors. Backward would spill with eight of float64.
CN_INLINE constexpr int held_samples(int64_t scalar_bytes) {
  return scalar_bytes == 8 ? 6 : kTermsPerFlush;
}

constexpr int64_t kMostRowChannels = 1 << 29;  // so that an index of one fits in an int

// A row has at least two threads, so that they move whole sectors of memory.
constexpr int kMostBlockRows = kThreads / 2;

// The channels whose parameters a block keeps in shared memory.
CN_INLINE constexpr int most_staged_channels(int64_t scalar_bytes) {
  return scalar_bytes == 8 ? 256 : 1024;
}

// An entry is `groups` rows, back to back. A row has `members` channels of `inner` samples each.
// In a layer norm, each entry is one row and each sample a channel.
struct RowShape {
  int64_t entries, groups, members, inner;

  CN_INLINE int64_t rows() const { return entries * groups; }
  CN_INLINE int64_t channels() const { return groups * members; }
  CN_INLINE int64_t columns() const { return members * inner; }
};

inline bool has_any(const Parameters& parameters) {
  return parameters.weights || parameters.biases || parameters.activated;
}

// Most layer norms have rows of whole packs, on vector boundaries in every tensor. They get shorter
// kernels, which give the same bits, and which know where the table of parameters lies.
enum class RowKind { kAny, kWholeAndStaged, kWhole };

struct RowTiling {
  // Of the geometry, only the format counts.
  RowTiling(const RowShape& shape, const Geometry& geometry, const Parameters& parameters,
            std::initializer_list<View> views);

  static int longest_piece(int64_t columns, const Geometry& geometry);

  RowShape shape;
  int pack;
  int piece, pieces = 1;  // the samples of a row that one block takes, and how many blocks do
  int row_threads;        // a power of two
  int block_rows;
  int staged_channels;  // those of a block's rows, or 0 if shared memory cannot hold them
  unsigned reciprocal;  // 2^31 / inner, rounded up
  RowKind kind = RowKind::kAny;
};

// The rows that one round of launches works on: all of them, unless scratch is limited.
struct RowWave {
  RowTiling tiling;
  int64_t first, count;

  int64_t blocks() const { return ceil_div(count, tiling.block_rows) * tiling.pieces; }
};

}  // namespace complexnorm::cuda

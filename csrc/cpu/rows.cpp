// Runs layer norm: all three phases on one chunk of rows, which stays in cache, then on the next.
//
//             piece 0   piece 1
//   chunk 0  [ block  ][ block  ] \ tile, which has its own sums of the parameters' gradients
//   chunk 1  [        ][        ] /
//   chunk 2  [        ][        ] \ tile
//   chunk 3  [        ][        ] /
//
// These cuts follow from the geometry alone. Threads take tiles, or pieces if the rows are few.
#include <algorithm>
#include <cstdint>
#include <functional>

#include "core/rows.h"
#include "cpu/cpu.h"
#include "cpu/huge_pages.h"
#include "cpu/isa.h"

namespace complexnorm::cpu {
namespace {

constexpr int64_t kMostTiles = 64;

struct RowTiling {
  RowTiling(const Geometry& geometry, bool has_column_sums, const ThreadPool& pool)
      : rows(geometry.outer),
        columns(geometry.channels),
        streams(is_worth_streaming(geometry, /*reduces=*/true, pool)) {
    const int64_t even_share = ceil_div(columns, ceil_div(columns, kMaxRowPiece));
    piece = ceil_div(even_share, kWidestVector) * kWidestVector;
    pieces = ceil_div(columns, piece);
    chunks = ceil_div(rows, kChunkRows);
    // Each tile has a table of sums as large as six rows of complex64. So there is one tile for
    // every two chunks until threads have eight to share, and then one for every eight chunks.
    const int64_t affordable = std::max({int64_t{1}, std::min<int64_t>(chunks / 2, 8), chunks / 8});
    tiles = std::min(kMostTiles, has_column_sums ? affordable : chunks);
  }

  int64_t table_size() const { return kNumbersPerColumn * piece * pieces; }

  int64_t first_chunk(int64_t tile) const { return chunks * tile / tiles; }

  Block block(int64_t chunk, int64_t index) const {
    const int64_t row = chunk * kChunkRows, column = index * piece;
    Block block{};
    block.first_channel = row;
    block.channels = std::min(kChunkRows, rows - row);
    block.first_inner = column;
    block.width = std::min(piece, columns - column);
    block.rows = block.row_step = block.inner = 1;
    block.streams = streams;
    return block;
  }

  int64_t rows, columns;
  bool streams;
  int64_t piece, pieces, chunks, tiles;
};

// The loops take each row for a channel with one plane.
View as_planes(const View& view) { return {view.re, view.im, 0, view.outer_stride}; }

// Where each column's numbers lie in a table. RowKernels describes the layout.
template <class Real>
class TableLayout {
 public:
  explicit TableLayout(const RowKernels<Real>& kernels) : pack_(kernels.pack) {
    for (int sample = 0; sample < pack_; ++sample) lanes_[sample] = kernels.lane_of(sample);
  }

  // Calls visit(column, where its first number lies, the distance to its next).
  template <class Visit>
  void for_each_column(const Block& block, Visit visit) const {
    const int64_t end = block.first_inner + block.width;
    for (int64_t first = block.first_inner; first < end; first += pack_) {
      for (int sample = 0; sample < std::min<int64_t>(pack_, end - first); ++sample) {
        visit(first + sample, kNumbersPerColumn * first + lanes_[sample], pack_);
      }
    }
  }

 private:
  int pack_, lanes_[kWidestVector];
};

constexpr int64_t kTableAlignment = 64;

template <class T>
T* take_tables(ScratchGuard& scratch, int64_t numbers) {
  char* const memory = scratch.take<char>(numbers * sizeof(T) + kTableAlignment);
  return reinterpret_cast<T*>(memory + -reinterpret_cast<uintptr_t>(memory) % kTableAlignment);
}

// The weights and biases as the loops read them. A layer without any needs only one piece of it.
template <class Real>
class ParameterTable {
 public:
  ParameterTable(const Parameters& parameters, const RowTiling& tiling)
      : parameters_(parameters),
        tiling_(tiling),
        pieces_(parameters.weights || parameters.biases ? tiling.pieces : 1) {}

  int64_t bytes() const { return pieces_ * piece_size() * sizeof(Real) + kTableAlignment; }

  void fill(const RowKernels<Real>& kernels, const ThreadPool& pool, ScratchGuard& scratch) {
    table_ = take_tables<Real>(scratch, pieces_ * piece_size());
    const TableLayout layout(kernels);
    pool.for_samples(tiling_.columns).for_each(pieces_, [&](int64_t index) {
      std::fill_n(table_ + index * piece_size(), piece_size(), Real(0));  // for the idle lanes
      layout.for_each_column(tiling_.block(0, index),
                             [&](int64_t column, int64_t at, int64_t step) {
                               const Mat2<double> w = parameters_.weight(OneChannel{column});
                               const Vec2<double> b = parameters_.bias(OneChannel{column});
                               const double numbers[] = {w.xx, w.xy, w.yx, w.yy, b.re, b.im};
                               for (int i = 0; i < kNumbersPerColumn; ++i)
                                 table_[at + i * step] = Real(numbers[i]);
                             });
    });
  }

  const Real* piece(int64_t index) const {
    return table_ + (pieces_ > 1 ? index * piece_size() : 0);
  }

 private:
  int64_t piece_size() const { return kNumbersPerColumn * tiling_.piece; }

  const Parameters& parameters_;
  const RowTiling& tiling_;
  const int64_t pieces_;
  Real* table_ = nullptr;
};

struct Chunk {
  int64_t index;
  int64_t slot;  // its tile's place in the wave, and so in scratch
  bool starts_tile;
  ThreadPool threads;  // for its pieces
};

// Calls run_chunk(chunk) on each, and end_wave(tiles) after each wave of at most `slots` tiles.
template <class RunChunk, class EndWave>
void for_each_chunk(const RowTiling& tiling, int64_t slots, const ThreadPool& pool,
                    RunChunk run_chunk, EndWave end_wave) {
  const ThreadPool alone{1, pool.parallel_for};
  for (int64_t first = 0; first < tiling.tiles; first += slots) {
    const int64_t tiles = std::min(slots, tiling.tiles - first);
    const bool by_tiles = tiles >= std::min(pool.threads, tiling.pieces);
    (by_tiles ? pool : alone).for_each(tiles, [&](int64_t slot) {
      const int64_t begin = tiling.first_chunk(first + slot),
                    end = tiling.first_chunk(first + slot + 1);
      for (int64_t index = begin; index < end; ++index) {
        run_chunk(Chunk{index, slot, index == begin, by_tiles ? alone : pool});
      }
    });
    end_wave(tiles);
  }
}

template <class Real>
void run_rows(const RowForwardJob& job, const RowKernels<Real>& kernels, const ThreadPool& pool,
              ScratchGuard& scratch) {
  const RowTiling tiling(job.geometry, /*has_column_sums=*/false, pool);
  const int64_t sums_per_tile = tiling.pieces * kChunkRows;
  ParameterTable<Real> parameters(job.parameters, tiling);
  scratch.require_room(parameters.bytes() + sums_per_tile * sizeof(Moments));
  parameters.fill(kernels, pool, scratch);
  const int64_t slots = scratch.how_many_fit(tiling.tiles, sums_per_tile * sizeof(Moments));
  Moments* const all_sums = scratch.take<Moments>(slots * sums_per_tile);
  const View x = as_planes(job.input), y = as_planes(job.output);

  const auto run_chunk = [&](const Chunk& chunk) {
    Moments* const sums = all_sums + chunk.slot * sums_per_tile;
    if (!job.replays) {
      chunk.threads.for_each(tiling.pieces, [&](int64_t i) {
        kernels.moments(tiling.block(chunk.index, i), x, sums + i * kChunkRows);
      });
    }
    Centring<PerRow<Real>> maps;
    kernels.finish_forward(job, tiling.block(chunk.index, 0),
                           {sums, job.replays ? 0 : tiling.pieces, kChunkRows}, maps);
    chunk.threads.for_each(tiling.pieces, [&](int64_t i) {
      const Block block = tiling.block(chunk.index, i);
      kernels.forward(block, maps, parameters.piece(i), x, y);
    });
  };
  for_each_chunk(tiling, slots, pool, run_chunk, [](int64_t) {});
}

template <class Real>
void store_gradients(const ParameterGradients& gradients, const double* table,
                     const RowKernels<Real>& kernels, const RowTiling& tiling,
                     const ThreadPool& pool) {
  const TableLayout layout(kernels);
  pool.for_samples(tiling.columns).for_each(tiling.pieces, [&](int64_t index) {
    layout.for_each_column(tiling.block(0, index), [&](int64_t column, int64_t at, int64_t step) {
      const auto sum = [&](int i) { return table[at + i * step]; };
      gradients.set(OneChannel{column},
                    AffineGradients{{sum(0), sum(1), sum(2), sum(3)}, {sum(4), sum(5)}}, 0.0);
    });
  });
}

template <class Real>
void run_rows(const RowBackwardJob& job, const RowKernels<Real>& kernels, const ThreadPool& pool,
              ScratchGuard& scratch) {
  const RowTiling tiling(job.geometry, bool(job.gradients), pool);
  // Each slot has its columns' sums and then its rows'. A single tile's sums are their own total.
  const int64_t table_size = job.gradients ? tiling.table_size() : 0;
  const int64_t total_size = tiling.tiles > 1 ? table_size : 0;
  const int64_t slot_size = table_size + tiling.pieces * kChunkRows * kNumbersPerColumn;
  const int64_t slot_bytes = slot_size * sizeof(double) + kTableAlignment;
  ParameterTable<Real> parameters(job.parameters, tiling);
  scratch.require_room(parameters.bytes() + total_size * sizeof(double) + kTableAlignment +
                       slot_bytes);
  parameters.fill(kernels, pool, scratch);
  double* const total = take_tables<double>(scratch, total_size);
  const int64_t slots = scratch.how_many_fit(tiling.tiles, slot_bytes);
  double* const memory = take_tables<double>(scratch, slots * slot_size);
  std::fill_n(total, total_size, 0.0);
  const View g = as_planes(job.grad_output), x = as_planes(job.input);
  const View dx = as_planes(job.grad_input);

  const auto run_chunk = [&](const Chunk& chunk) {
    double* const of_columns = memory + chunk.slot * slot_size;
    auto* const of_rows = reinterpret_cast<AffineGradients*>(of_columns + table_size);
    if (chunk.starts_tile) std::fill_n(of_columns, table_size, 0.0);
    Centring<PerRow<Real>> centrings;
    kernels.prepare_backward(job, tiling.block(chunk.index, 0), centrings);
    chunk.threads.for_each(tiling.pieces, [&](int64_t i) {
      const Block block = tiling.block(chunk.index, i);
      const int64_t at = kNumbersPerColumn * block.first_inner;
      kernels.gradient_sums(block, centrings, parameters.piece(i), g, x,
                            dx ? of_rows + i * kChunkRows : nullptr,
                            job.gradients ? of_columns + at : nullptr);
    });
    if (!dx) return;
    RowBackwardMap<PerRow<Real>> maps;
    kernels.finish_backward(job, tiling.block(chunk.index, 0), {of_rows, tiling.pieces, kChunkRows},
                            maps);
    chunk.threads.for_each(tiling.pieces, [&](int64_t i) {
      const Block block = tiling.block(chunk.index, i);
      kernels.backward(block, maps, parameters.piece(i), g, x, dx);
    });
  };
  for_each_chunk(tiling, slots, pool, run_chunk, [&](int64_t tiles) {
    constexpr int64_t kStretch = kNumbersPerColumn * kWidestVector;
    pool.for_samples(tiles * total_size).for_each(total_size / kStretch, [&](int64_t stretch) {
      double* const sum = total + stretch * kStretch;
      for (int64_t slot = 0; slot < tiles; ++slot) {
        const double* const term = memory + slot * slot_size + stretch * kStretch;
        std::transform(sum, sum + kStretch, term, sum, std::plus());
      }
    });
  });
  if (job.gradients)
    store_gradients(job.gradients, total_size ? total : memory, kernels, tiling, pool);
}

template <class Job>
void run_in_precision(const Job& job, const ThreadPool& all_threads, ScratchGuard& scratch) {
  const Geometry& geometry = job.geometry;
  const ThreadPool pool = all_threads.for_samples(geometry.outer * geometry.channels);
  const InstructionSet& isa = current_isa();
  geometry.dtype == DType::kFloat64 ? run_rows(job, isa.double_row_kernels(geometry), pool, scratch)
                                    : run_rows(job, isa.float_row_kernels(geometry), pool, scratch);
}

}  // namespace

void run(const RowForwardJob& job, const ThreadPool& pool, ScratchGuard& scratch) {
  request_huge_pages(job.geometry, job.output);
  run_in_precision(job, pool, scratch);
}

void run(const RowBackwardJob& job, const ThreadPool& pool, ScratchGuard& scratch) {
  if (job.grad_input) request_huge_pages(job.geometry, job.grad_input);
  if (job.grad_input || job.gradients) run_in_precision(job, pool, scratch);
}

}  // namespace complexnorm::cpu

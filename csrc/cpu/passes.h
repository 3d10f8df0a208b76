// The boundary between the portable driver and the loops that are compiled per instruction set.
//
// A pack is the samples that one load brings into vector registers. A block is what one call of a
// pass covers, and a piece the stretch of a long plane or row that it takes. A tile is consecutive
// blocks that share a partial sum, and may get a thread.
#pragma once

#include <array>
#include <cstdint>

#include "core/jobs.h"
#include "core/moments.h"
#include "core/pointwise.h"
#include "core/rows.h"
#include "core/view.h"

namespace complexnorm::cpu {

enum class Order {
  kPlanes,   // all lanes of a vector belong to one channel
  kColumns,  // the lanes of a vector run across channels
};

constexpr int64_t kWidestVector = 16;  // in samples

// The widest block in columns order. It bounds the tables that hold something for each lane, which
// lie on the stack and should stay in L1: the largest has 22 KiB.
constexpr int64_t kMaxColumns = 128;

// What one call of a pass covers. In planes order, that is `rows` runs of `width` adjacent samples
// in each of `channels`. In columns order it is `rows` runs in all, and column j of a run belongs
// to the block's channel j / inner % channels.
struct Block {
  int64_t batch, first_row, first_channel, first_inner;
  int64_t rows, row_step;  // in units of the outer index
  int64_t width;
  int64_t inner, channels;
  bool streams;  // the output is written past the caches, which changes no result
};

// Arrays hold one entry per channel of the block. Reductions merge into theirs.
template <class Real>
struct Passes {
  void (*moments)(const Block&, const View& x, Moments*);
  void (*forward)(const Block&, const ForwardMap<Real>*, bool activated, const View& x,
                  const View& y);
  void (*gradient_sums)(const Block&, const BackwardMap<Real>*, Saved, const View& g,
                        const View& saved, GradientSums<double>*);
  void (*backward)(const Block&, const BackwardMap<Real>*, Saved, const View& g, const View& saved,
                   const View& dx);
};

// Adjacent cells of one batch.
struct CellRun {
  int64_t batch, first, count;
  int64_t place;  // of the first one in its wave
};

// The sum of a run's cell j in some tile is sums[tile * tile_stride + j].
template <class Sum>
struct PartialSums {
  const Sum* sums;
  int64_t tiles, tile_stride;
};

// A set of several cells is finished in two steps, between which their shares are added up.
enum class Steps { kBoth, kShare, kMap };

// The finish phase. Sums, shares and maps are indexed from the run's first cell.
template <class Real>
struct Finishers {
  void (*moments)(int64_t cells, const PartialSums<Moments>&, Moments* totals);
  void (*forward)(const ForwardJob&, CellRun, const PartialSums<Moments>&, ForwardMap<Real>*);
  void (*prepare_backward)(const BackwardJob&, CellRun, BackwardMap<Real>*);
  void (*backward)(const BackwardJob&, CellRun, Steps, const PartialSums<GradientSums<double>>&,
                   AffineGradients* shares, BackwardMap<Real>*);
};

template <class Real>
struct Kernels {
  Passes<Real> passes;
  Finishers<Real> finish;
};

// The widest block of the row kernels. Its parameters and their gradients should stay in L1.
constexpr int64_t kMaxRowPiece = 512;

// The rows of a chunk: as many as float32 can sum down a column.
constexpr int64_t kChunkRows = kTermsPerFlush;

// One value for each row of a chunk. Centring<PerRow> is thus a struct of arrays, into which the
// finish phase stores whole vectors.
template <class Real>
using PerRow = std::array<Real, kChunkRows>;

// The same part of each of a chunk's rows. In a view, `batch_stride` then leads from one group to
// the next, `channel_stride` from entry to entry, and `outer_stride` from run to run.
struct RowBlock {
  int64_t first_entry, entries, group;
  int64_t first_run, runs;
  int64_t first_column, width;  // within each run
  bool streams;
  bool is_piece_of_run = false;  // each row is a single run, which takes several blocks
  int64_t slopes = 0;            // where those start in a table, or 0 if there is no activation
};

constexpr int64_t kTableAlignment = 64;

// A table has six numbers for each of the block's columns, in the order of an Affine. Its layout is
// that of the vectors: [pack][number][lane]. With an activation the slopes follow, as [pack][lane].
template <class Real>
struct RowKernels {
  int pack;  // in samples
  int (*lane_of)(int sample);
  // These two set one number of a table, in whole packs. The second reads up to the value that
  // follows the last, and returns how many columns it has done: none, if the stride is unusual.
  void (*fill)(Real value, int64_t columns, Real* table);
  int64_t (*copy)(const float* values, int64_t stride, int64_t columns, Real* table);

  void (*moments)(const RowBlock&, const View& x, Moments*);
  void (*forward)(const RowBlock&, const Centring<PerRow<Real>>&, const Real* parameters,
                  const View& x, const View& y);
  // It sets each row's sums and adds to the table of the columns' sums. Either may be null.
  void (*gradient_sums)(const RowBlock&, const Centring<PerRow<Real>>&, const Real* parameters,
                        const View& g, const View& x, AffineGradients* of_rows, double* of_columns);
  void (*backward)(const RowBlock&, const Centring<PerRow<Real>>&,
                   const RowBackwardMap<PerRow<Real>>&, const Real* parameters, const View& g,
                   const View& x, const View& dx);

  void (*finish_forward)(const RowForwardJob&, const RowBlock&, const PartialSums<Moments>&,
                         Centring<PerRow<Real>>&);
  void (*prepare_backward)(const RowBackwardJob&, const RowBlock&, Centring<PerRow<Real>>&);
  void (*finish_backward)(const RowBackwardJob&, const RowBlock&,
                          const PartialSums<AffineGradients>&, RowBackwardMap<PerRow<Real>>&);
};

struct ModReluBiases {
  const double* values;  // one for each channel of the block
  bool by_angle;
};

// Backward adds to each channel's entry of `sums`, unless that is null. `dx` may be absent.
struct ModReluPasses {
  void (*forward)(const Block&, ModReluBiases, const View& x, const View& y);
  void (*backward)(const Block&, ModReluBiases, const View& g, const View& x, const View& dx,
                   double* sums);
};

struct InstructionSet {
  const char* name;
  Kernels<float> (*float_kernels)(const Geometry&, Order);
  Kernels<double> (*double_kernels)(const Geometry&, Order);
  RowKernels<float> (*float_row_kernels)(const Geometry&, bool runs_are_channels);
  RowKernels<double> (*double_row_kernels)(const Geometry&, bool runs_are_channels);
  ModReluPasses (*mod_relu)(const Geometry&, Order);
};

}  // namespace complexnorm::cpu

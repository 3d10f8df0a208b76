// The boundary between the portable driver and the loops that are compiled per instruction set.
#pragma once

#include <cstdint>

#include "core/jobs.h"
#include "core/moments.h"
#include "core/pointwise.h"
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
  int64_t first_row, first_channel, first_inner;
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

struct ChannelRange {
  int64_t first, count;
};

// The sum of a range's channel j in some tile is sums[tile * tile_stride + j].
template <class Sum>
struct PartialSums {
  const Sum* sums;
  int64_t tiles, tile_stride;
};

// The finish phase, for a range of channels.
template <class Real>
struct Finishers {
  void (*moments)(const MomentsJob&, ChannelRange, const PartialSums<Moments>&);
  void (*forward)(const ForwardJob&, ChannelRange, const PartialSums<Moments>&, ForwardMap<Real>*);
  void (*prepare_backward)(const BackwardJob&, ChannelRange, BackwardMap<Real>*);
  void (*backward)(const BackwardJob&, ChannelRange, const PartialSums<GradientSums<double>>&,
                   BackwardMap<Real>*);
};

template <class Real>
struct Kernels {
  Passes<Real> passes;
  Finishers<Real> finish;
};

struct InstructionSet {
  const char* name;
  Kernels<float> (*float_kernels)(const Geometry&, Order);
  Kernels<double> (*double_kernels)(const Geometry&, Order);
};

}  // namespace complexnorm::cpu

// The boundary between the portable driver and the loops that are compiled per instruction set.
#pragma once

#include <cstdint>

#include "core/moments.h"
#include "core/pointwise.h"
#include "core/view.h"

namespace complexnorm::cpu {

enum class Order {
  kPlanes,   // all lanes of a vector belong to one channel
  kColumns,  // the lanes of a vector run across channels
};

// The widest block in columns order. It bounds the per-lane tables, which should stay in L1, and
// makes a row of complex64 a whole page.
constexpr int64_t kMaxColumns = 512;

// What one call of a pass covers: `rows` runs of `width` adjacent samples.
struct Block {
  int64_t first_row, first_channel, first_inner;
  int64_t rows, row_step;  // in units of the outer index
  int64_t width;
  // In columns order, column j belongs to the block's channel j / inner % channels.
  int64_t inner = 1, channels = 1;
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

struct InstructionSet {
  const char* name;
  Passes<float> (*float_passes)(const Geometry&, Order);
  Passes<double> (*double_passes)(const Geometry&, Order);
};

}  // namespace complexnorm::cpu

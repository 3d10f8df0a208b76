// Layer norm's order: a block takes a chunk of up to 32 whole rows, and reads them a second time
// from cache. Neighbouring threads are on different rows, so a warp reads each column's parameters
// once for all of them, and the first warp runs the algebra of all rows side by side.
//
//   row 0   | thread 0 | thread 2 | thread 4 | ...
//   row 1   | thread 1 | thread 3 | thread 5 | ...
//
// As in planes order, packs are laid on the vector boundaries of memory.
#pragma once

#include <cstdint>

#include "core/rows.h"
#include "core/scratch.h"
#include "cuda/order.cuh"

namespace complexnorm::cuda {

struct RowTiling {
  explicit RowTiling(const Geometry& geometry);

  int64_t rows;
  int columns;
  int chunk_rows;  // a power of two, at most a warp
  int64_t chunks;
};

// It has what order.cuh asks of an Order, with a row in the place of a cell.
template <class F>
class Rows {
 public:
  using Format = F;

  CN_DEVICE Rows(const RowTiling& tiling, int64_t chunk)
      : tiling_(tiling),
        first_row_(chunk * width()),
        count_(int(smaller<int64_t>(width(), tiling.rows - first_row_))),
        start_(int(threadIdx.x >> __popc(width() - 1)) * F::kPack) {}

  CN_DEVICE int64_t first_row() const { return first_row_; }
  CN_DEVICE int count() const { return count_; }
  CN_DEVICE OneChannel row() const { return {first_row_ + slot()}; }
  CN_DEVICE int width() const { return tiling_.chunk_rows; }
  CN_DEVICE bool reports() const { return int(threadIdx.x) < count_; }
  // A thread whose row is past the end idles on the last one.
  CN_DEVICE int slot() const { return smaller(lane(), count_ - 1); }
  CN_DEVICE int pivot() const { return 0; }

  CN_DEVICE Operand<F> operand(const View& view) const {
    return {view, row().first * view.outer_stride};
  }

  // The last pack may have been shifted back into the row.
  CN_DEVICE bool done() const { return start_ >= tiling_.columns + F::kPack - 1; }

  CN_DEVICE Place next(const Operand<F>& aligned_to) {
    const int start = start_ - aligned_to.misalignment(0);
    const Mask mask = lane() < count_ ? mask_of<F::kPack>(-start, tiling_.columns - start) : 0;
    start_ += (kThreads >> __popc(width() - 1)) * F::kPack;
    return {0, start, mask, mask};
  }

  CN_DEVICE typename F::Samples warp_transpose(const typename F::Samples& samples) const {
    return samples;
  }

 private:
  CN_DEVICE int lane() const { return threadIdx.x & (width() - 1); }

  const RowTiling& tiling_;
  const int64_t first_row_;
  const int count_;
  int start_;  // of the thread's next pack, before the shift
};

// The parameters as Real, so that a thread gets each with one load. Null stands for none.
template <class Real>
struct ParameterTable {
  struct alignas(16) Weight {
    Mat2<Real> value;
  };
  struct alignas(2 * sizeof(Real)) Bias {
    Vec2<Real> value;
  };

  // Queues the kernel that fills it.
  static ParameterTable of(const Parameters& parameters, int columns, cudaStream_t stream,
                           ScratchGuard& scratch);

  // Samples outside a pack's mask may ask for a column that does not exist.
  CN_DEVICE Mat2<Real> weight(int column) const {
    return weights ? weights[clamp(column, 0, last)].value : diagonal(Real(1), Real(1));
  }
  CN_DEVICE Vec2<Real> bias(int column) const {
    return biases ? biases[clamp(column, 0, last)].value : Vec2<Real>{};
  }

  Weight* weights;
  Bias* biases;
  int last;
};

}  // namespace complexnorm::cuda

// The rows' parameters as Real, so that a thread gets each with one load, whatever their dtype and
// packing. A table lies in a block's shared memory if it fits, and otherwise in scratch.
#pragma once

#include "core/jobs.h"
#include "core/scratch.h"
#include "cuda/block.cuh"
#include "cuda/row_tiling.h"

namespace complexnorm::cuda {

// As OneChannel, but without a detour through float64, which most cards convert slowly.
template <class Real>
struct OneChannelAs {
  using Number = Real;

  int64_t first;

  template <class Stored>
  CN_INLINE Real load(const Stored* entry, int64_t stride) const {
    return Real(to_double(entry[first * stride]));
  }
};

// y = leak(affine(z), slope)
template <class Real>
struct ColumnParameters {
  Affine<Real> affine;
  Real slope;
};

template <class Real>
CN_DEVICE ColumnParameters<Real> read_column(const Parameters& parameters, int64_t channel) {
  const OneChannelAs<Real> c{channel};
  return {{parameters.weight(c), parameters.bias(c)},
          parameters.activated ? parameters.slope(c) : 1};
}

template <class Real>
struct ParameterTable {
  struct alignas(16) Weight {
    Mat2<Real> value;
  };
  struct alignas(2 * sizeof(Real)) Bias {
    Vec2<Real> value;
  };

  // rows.cu. Unless the tiling stages the channels, this takes scratch and queues a kernel to fill
  // it.
  static ParameterTable in_scratch(const RowTiling& tiling, const Parameters& parameters,
                                   cudaStream_t stream, ScratchGuard& scratch);

  // Neighbouring threads are a pack apart, so what a warp asks for at one time is stored together.
  // The channels of one pack then lie at constant distances.
  static CN_DEVICE unsigned position(unsigned pack_index, unsigned in_pack, unsigned pack) {
    return (pack_index / kWarpSize * pack + in_pack) * kWarpSize + pack_index % kWarpSize;
  }

  CN_DEVICE void fill(unsigned index, unsigned pack, const Parameters& parameters,
                      int64_t channel) const {
    const ColumnParameters<Real> column = read_column<Real>(parameters, channel);
    const unsigned place = position(index / pack, index % pack, pack);
    weights[place] = {column.affine.matrix};
    biases[place] = {column.affine.offset};
    if (slopes) slopes[place] = column.slope;
  }

  CN_DEVICE Affine<Real> affine(int64_t place) const {
    return {weights[place].value, biases[place].value};
  }

  Weight* weights;  // in scratch, null for a layer without parameters or an activation
  Bias* biases;
  Real* slopes;  // null without an activation
};

// Makes a table of `count` channels from `first` on, which start again after the last of all
// `channels`. The whole block calls it, and may read the table after its next barrier.
template <class Real, bool kMayBeActivated>
CN_DEVICE ParameterTable<Real> stage(const Parameters& parameters, int64_t first, int count,
                                     int64_t channels, int pack) {
  using Table = ParameterTable<Real>;
  __shared__ typename Table::Weight weights[most_staged_channels(sizeof(Real))];
  __shared__ typename Table::Bias biases[most_staged_channels(sizeof(Real))];
  __shared__ Real slopes[most_staged_channels(sizeof(Real))];
  const Table table{weights, biases, kMayBeActivated && parameters.activated ? slopes : nullptr};
  for (int index = threadIdx.x; index < count; index += kThreads) {
    table.fill(index, pack, parameters, first + index - (first + index < channels ? 0 : channels));
  }
  return table;
}

}  // namespace complexnorm::cuda

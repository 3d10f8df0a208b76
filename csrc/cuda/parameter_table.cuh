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

  CN_DEVICE void fill(int index, int pack, const Parameters& parameters, int64_t channel) const {
    const OneChannelAs<Real> c{channel};
    if (weights) weights[position(index, pack)] = {parameters.weight(c)};
    if (biases) biases[position(index, pack)] = {parameters.bias(c)};
  }

  CN_DEVICE Affine<Real> at(int index, int pack) const {
    return {weights ? weights[position(index, pack)].value : diagonal(Real(1), Real(1)),
            biases ? biases[position(index, pack)].value : Vec2<Real>{}};
  }

  // Neighbouring threads are a pack apart, so what they ask for at one time is stored together.
  CN_DEVICE unsigned position(unsigned index, unsigned pack) const {
    return index % pack * packs + index / pack;
  }

  Weight* weights;  // null stands for none
  Bias* biases;
  int packs;
};

// Makes a table of `count` channels from `first` on, which start again after the last of all
// `channels`. The whole block calls it, and may read the table after its next barrier.
template <class Real>
CN_DEVICE ParameterTable<Real> stage(const Parameters& parameters, int64_t first, int count,
                                     int64_t channels, int pack) {
  using Table = ParameterTable<Real>;
  __shared__ typename Table::Weight weights[most_staged_channels(sizeof(Real))];
  __shared__ typename Table::Bias biases[most_staged_channels(sizeof(Real))];
  const Table table{parameters.weights ? weights : nullptr, parameters.biases ? biases : nullptr,
                    (count + pack - 1) / pack};
  for (int index = threadIdx.x; index < count; index += kThreads) {
    table.fill(index, pack, parameters, first + index - (first + index < channels ? 0 : channels));
  }
  return table;
}

}  // namespace complexnorm::cuda

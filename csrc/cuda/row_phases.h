// The launches of the engine of rows. Real is double for float64 data and otherwise float.
#pragma once

#include <cuda_runtime_api.h>

#include "core/rows.h"
#include "cuda/row_tiling.h"

namespace complexnorm::cuda {

template <class Real>
struct ParameterTable;

// The gradients of one channel's parameters.
template <class T>
struct ColumnSums {
  AffineGradientsOf<T> affine;
  T slope;
};

// Chooses what a launch on pieces does. With neither, it runs all three phases on whole rows.
template <class Sum, class Map>
struct Pieces {
  Sum* sums = nullptr;        // only reduce, into these
  const Map* maps = nullptr;  // only apply these, one for each row of the wave
};

template <class Real>
CN_INLINE WhiteBackwardMap<Real> finish_white_backward(const RowBackwardJob& job, OneChannel row,
                                                       const AffineGradients& sums) {
  const auto map = white_backward_map(job, as_matrix(saved_statistics(job, row).whitening), sums);
  return {cast<Real>(map.from_gradient), cast<Real>(map.from_white)};
}

// rows_forward.cu, rows_backward.cu: the output, and the input's gradient.
template <class Real>
void walk(const RowWave& wave, const RowForwardJob& job, const ParameterTable<Real>& table,
          const Pieces<Moments, Centring<Real>>& pieces, cudaStream_t stream);
template <class Real>
void walk(const RowWave& wave, const RowBackwardJob& job, const ParameterTable<Real>& table,
          const Pieces<AffineGradients, WhiteBackwardMap<Real>>& pieces, cudaStream_t stream);

// rows_parameters.cu: the parameters' gradients, for a wave of a tiling whose cells are the
// channels of all entries. `sums` is not needed if the tiling has only one for each cell.
template <class Real>
void reduce_parameter_gradients(const Wave& wave, const RowShape& shape, const RowBackwardJob& job,
                                ColumnSums<double>* sums, cudaStream_t stream);

}  // namespace complexnorm::cuda

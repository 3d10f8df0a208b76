// What both directions of layer norm start from: the cut into chunks, and the parameters' table.
#include "cuda/rows.cuh"

#include <stdexcept>

namespace complexnorm::cuda {
namespace {

constexpr int64_t kMostColumns = 1 << 29;  // so that a place in a row fits in an int

// With eight rows a warp takes 64 adjacent bytes of each, which is two whole sectors of memory.
// Short rows come more at a time, up to this many samples.
constexpr int kUsualChunkRows = 8, kChunkSamples = 4096;

// Long rows come fewer at a time, until there are enough blocks to fill a card.
constexpr int64_t kLeastChunks = 256;

}  // namespace

RowTiling::RowTiling(const Geometry& geometry)
    : rows(geometry.outer), columns(int(geometry.channels)), chunk_rows(kWarpSize) {
  if (geometry.channels > kMostColumns) {
    throw std::invalid_argument(
        "complexnorm: on CUDA, a layer norm's rows must not exceed 2^29 values");
  }
  while (chunk_rows > 1 && chunk_rows * geometry.channels > kChunkSamples &&
         (chunk_rows > kUsualChunkRows || rows < kLeastChunks * chunk_rows)) {
    chunk_rows /= 2;
  }
  chunks = ceil_div(rows, chunk_rows);
}

template <class Real>
__global__ void __launch_bounds__(kThreads, kResidentBlocks)
    parameter_table_kernel(const Parameters parameters, const ParameterTable<Real> table) {
  const OneChannel c{int64_t{blockIdx.x} * kThreads + threadIdx.x};
  if (c.first > table.last) return;
  if (table.weights) table.weights[c.first] = {cast<Real>(parameters.weight(c))};
  if (table.biases) table.biases[c.first] = {cast<Real>(parameters.bias(c))};
}

template <class Real>
ParameterTable<Real> ParameterTable<Real>::of(const Parameters& parameters, int columns,
                                              cudaStream_t stream, ScratchGuard& scratch) {
  const int64_t weights = parameters.weights ? columns : 0,
                biases = parameters.biases ? columns : 0;
  char* const memory = scratch.take<char>(weights * sizeof(Weight) + biases * sizeof(Bias));
  const ParameterTable table{
      weights ? reinterpret_cast<Weight*>(memory) : nullptr,
      biases ? reinterpret_cast<Bias*>(memory + weights * sizeof(Weight)) : nullptr, columns - 1};
  if (memory)
    launch(parameter_table_kernel<Real>, ceil_div(columns, kThreads), stream, parameters, table);
  return table;
}

template ParameterTable<float> ParameterTable<float>::of(const Parameters&, int, cudaStream_t,
                                                         ScratchGuard&);
template ParameterTable<double> ParameterTable<double>::of(const Parameters&, int, cudaStream_t,
                                                           ScratchGuard&);

}  // namespace complexnorm::cuda

// Checks the tensors that hold something per channel, and describes them to the kernels.
#pragma once

#include <cstdint>
#include <optional>

#include "binding/tensor.h"
#include "core/channel_array.h"
#include "core/jobs.h"

namespace complexnorm::binding {

// An absent tensor gives an absent array.
class PerChannel {
 public:
  PerChannel(int64_t channels, const Device& device) : channels_(channels), device_(device) {}

  // Shape (C,), or for reading a single value that all channels share.
  ChannelArray scalars(const char* name, const MaybeTensor& tensor, Access access) const;
  // Shape (C, 2).
  ChannelArray vectors(const char* name, const MaybeTensor& tensor, Access access) const;
  // Shape (C, 2, 2).
  ChannelArray matrices(const char* name, const MaybeTensor& tensor, Access access) const;
  // Shape (C, 2, 2), or (C, 2) for diagonals.
  ChannelArray weights(const char* name, const MaybeTensor& tensor, Access access) const;

  Parameters parameters(const MaybeTensor& weight, const MaybeTensor& bias,
                        const MaybeTensor& slope, std::optional<double> negative_slope) const;

  // A contiguous float64 tensor with a Record in each of its C rows, for each of `ranks`.
  template <class Record>
  Record* records(const char* name, const MaybeTensor& tensor, Access access,
                  int64_t ranks = 1) const {
    if (!tensor) return nullptr;
    const int64_t shape[] = {ranks * channels_, sizeof(Record) / sizeof(double)};
    return static_cast<Record*>(table(name, *tensor, Shape(shape, 2), access));
  }

 private:
  ChannelArray array(const char* name, const Tensor& tensor, Shape shape, Access access) const;
  void* table(const char* name, const Tensor& tensor, Shape shape, Access access) const;

  int64_t channels_;
  Device device_;
};

}  // namespace complexnorm::binding

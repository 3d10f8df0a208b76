// Checks the tensors that hold something per channel, and describes them to the kernels.
#pragma once

#include <cstdint>
#include <initializer_list>

#include "binding/tensor.h"
#include "core/channel_array.h"

namespace complexnorm::binding {

// How a vector or a matrix per channel is stored. All but the first are other libraries' ways.
// python/complexnorm/_core/packing.py has the same numbers.
enum class Packing {
  kNative,      // (C, 2) or (C, 2, 2)
  kTransposed,  // (2, C) or (2, 2, C)
  kSeparate,    // tensors of shape (C,): re and im, or the entries rr, ri and ii
  kColumns,     // (C, 3): the entries rr, ii and ri
  kHalves,      // (2C,): all re, then all im
  kComplex,     // complex (C,)
};

// An absent argument gives an absent array, or a null pointer.
class PerChannel {
 public:
  PerChannel(int64_t channels, const Device& device) : channels_(channels), device_(device) {}

  // Shape (C,), or for reading a single value that all channels share.
  ChannelArray scalars(const char* name, const Tensors& tensors, Access access) const;
  ChannelArray vectors(const char* name, const Tensors& tensors, Packing, Access access) const;
  // Two separate tensors are a diagonal.
  ChannelArray matrices(const char* name, const Tensors& tensors, Packing, Access access) const;
  // As `matrices`, and natively (C, 2) is a diagonal too, and (C,) a real gain.
  ChannelArray weights(const char* name, const Tensors& tensors, Packing, Access access) const;

  // A contiguous float64 tensor with a Record in each of its C rows, for each of `ranks`.
  template <class Record>
  Record* records(const char* name, const Tensors& tensors, Access access,
                  int64_t ranks = 1) const {
    if (tensors.empty()) return nullptr;
    constexpr int64_t kWidth = sizeof(Record) / sizeof(double);
    return static_cast<Record*>(table(name, tensors, {ranks * channels_, kWidth}, access));
  }

 private:
  using Sizes = std::initializer_list<int64_t>;

  char* checked_memory(const char* name, const Tensor& tensor, Sizes sizes, Access access,
                       ElementType::Kind kind = ElementType::kReal) const;
  ChannelArray separate(const char* name, const Tensors& tensors, Access access) const;
  void* table(const char* name, const Tensors& tensors, Sizes sizes, Access access) const;

  int64_t channels_;
  Device device_;
};

}  // namespace complexnorm::binding

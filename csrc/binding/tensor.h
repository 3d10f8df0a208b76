// A description of a tensor that someone else owns. Calls arrive through torch's dispatcher or
// from the fast path, and both are turned into these, so that every check is written once.
#pragma once

#include <algorithm>
#include <array>
#include <cstdint>
#include <optional>
#include <stdexcept>
#include <string>

#include "binding/short_list.h"
#include "core/dtype.h"

namespace complexnorm::binding {

// Throws std::invalid_argument.
[[noreturn]] inline void reject(const char* argument, const std::string& expected,
                                const std::string& found) {
  throw std::invalid_argument(std::string("complexnorm: expected ") + argument + " to " + expected +
                              ", but got " + found);
}

// Visible, so that the fast path can catch it.
struct [[gnu::visibility("default")]] OutOfMemory : std::runtime_error {
  using std::runtime_error::runtime_error;
};

// Sizes or strides, in memory that outlives this.
class Shape {
 public:
  Shape() = default;
  Shape(const int64_t* values, size_t size) : values_(values), size_(size) {}

  size_t size() const { return size_; }
  const int64_t* begin() const { return values_; }
  const int64_t* end() const { return values_ + size_; }
  int64_t operator[](size_t axis) const { return values_[axis]; }

  template <class Values>
  bool equals(const Values& other) const {
    return std::equal(begin(), end(), other.begin(), other.end());
  }

 private:
  const int64_t* values_;
  size_t size_;
};

struct Device {
  enum Type { kCpu, kCuda, kOther };

  Type type;
  int index;  // 0 on the CPU

  bool operator==(const Device& other) const { return type == other.type && index == other.index; }
};

struct ElementType {
  enum Kind { kReal, kComplex, kInt64, kBool, kOther };

  Kind kind;
  DType dtype;  // of a real number, or of each part of a complex one

  bool operator==(const ElementType& other) const {
    return kind == other.kind && dtype == other.dtype;
  }
};

enum class Access { kRead, kWrite };

struct Tensor {
  void* data;            // null if the storage does not hold the elements
  Shape sizes, strides;  // strides count elements
  ElementType type;
  Device device;

  int64_t numel() const;
  bool is_contiguous() const;

  // In elements, from the first to just past the last.
  int64_t extent() const {
    int64_t last = 0;
    for (size_t i = 0; i < sizes.size(); ++i) last += (sizes[i] - 1) * strides[i];
    return last + 1;
  }

  // Whether a storage holds all the elements. One that has been freed or shrunk may not.
  bool fits(int64_t offset, int64_t element_bytes, int64_t storage_bytes) const {
    return (offset + extent()) * element_bytes <= storage_bytes;
  }

  // `data`, having checked that it is on `expected` and, for writing, free of overlap. Null for an
  // empty tensor.
  void* memory(const char* name, const Device& expected, Access access) const;
};

// The tensors that together hold one argument: none if it is absent, and at most three.
using Tensors = ShortList<Tensor, 3>;

std::string describe(Shape shape);
std::string describe(ElementType type);

// An axis of a strided array.
struct Axis {
  int64_t size, stride;
};

// Axes of size 1 are left out, so that a tensor with any elements has fewer than this.
constexpr size_t kMostAxes = 68;
using Axes = ShortList<Axis, kMostAxes>;

// Whether two indices could name one element. Exotic interleavings count as overlapping.
bool may_overlap(Axes axes);

}  // namespace complexnorm::binding

// A description of a tensor that someone else owns. Calls arrive through torch's dispatcher or
// straight from Python, and both are turned into these, so that every check is written once.
#pragma once

#include <algorithm>
#include <array>
#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "core/dtype.h"

namespace complexnorm::binding {

[[noreturn]] void reject(const char* argument, const std::string& expected,
                         const std::string& found);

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
  const int64_t* values_ = nullptr;
  size_t size_ = 0;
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
  DType dtype = DType::kFloat32;  // of a real number, or of each part of a complex one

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
  int64_t extent() const;  // in elements, from the first to just past the last
  bool is_contiguous() const;

  // `data`, having checked that it is on `expected` and, for writing, free of overlap. Null for an
  // empty tensor.
  void* memory(const char* name, const Device& expected, Access access) const;
};

// The tensors that together hold one argument: none if it is absent, and at most three.
class Tensors {
 public:
  Tensors() = default;
  Tensors(const Tensor& only) { push_back("", only); }

  void push_back(const char* name, const Tensor& tensor) {
    if (size_ == tensors_.size()) reject(name, "hold at most three tensors", "more");
    tensors_[size_++] = tensor;
  }

  size_t size() const { return size_; }
  bool empty() const { return size_ == 0; }
  const Tensor* begin() const { return tensors_.data(); }
  const Tensor* end() const { return tensors_.data() + size_; }
  const Tensor& operator[](size_t index) const { return tensors_[index]; }

 private:
  std::array<Tensor, 3> tensors_;
  size_t size_ = 0;
};

std::string describe(Shape shape);
std::string describe(ElementType type);

// An axis of a strided array.
struct Axis {
  int64_t size, stride;
};

// Whether two indices could name one element. Exotic interleavings count as overlapping.
bool may_overlap(std::vector<Axis> axes);

}  // namespace complexnorm::binding

#pragma once

#include <array>
#include <cstddef>
#include <stdexcept>

namespace complexnorm::binding {

// A vector of limited length that never allocates. A small call would spend a tenth of its time on
// the heap otherwise.
template <class T, size_t kCapacity>
class ShortList {
 public:
  ShortList() {}  // it leaves the items uninitialised, even in `ShortList{}`
  ShortList(const T& only) { push_back(only); }

  void push_back(const T& item) {
    if (size_ == kCapacity) {
      throw std::invalid_argument("complexnorm: an argument has too many tensors or axes");
    }
    items_[size_++] = item;
  }
  void clear() { size_ = 0; }

  size_t size() const { return size_; }
  bool empty() const { return size_ == 0; }
  T* begin() { return items_.data(); }
  T* end() { return items_.data() + size_; }
  const T* begin() const { return items_.data(); }
  const T* end() const { return items_.data() + size_; }
  const T& operator[](size_t index) const { return items_[index]; }

 private:
  size_t size_ = 0;
  std::array<T, kCapacity> items_;
};

}  // namespace complexnorm::binding

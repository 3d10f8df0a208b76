// A block's window on one tensor: moves packs between memory and registers.
#pragma once

#include <cstdint>

#include "core/view.h"
#include "cuda/format.cuh"

namespace complexnorm::cuda {

// A set of a pack's samples, one bit each.
using Mask = unsigned;

// Samples [begin, end) of a pack of kCount. The bounds may lie outside it.
template <int kCount>
CN_DEVICE Mask mask_of(int begin, int end) {
  return ~0u << clamp(begin, 0, kCount) & ~(~0u << clamp(end, 0, kCount));
}

CN_DEVICE bool contains(Mask mask, int sample) { return mask >> sample & 1; }

// Where one of a thread's packs lies, in rows and samples from the corner of its block.
struct Place {
  unsigned row;
  int start;
  Mask stored;  // the samples there that belong to the launch
  Mask owned;   // of the samples that the thread then works on, those that count
  // Known to be aligned in every tensor, and whole unless `stored` is empty.
  bool is_whole = false;
};

template <int kPack>
CN_DEVICE Place whole_place(unsigned row, int start) {
  return {row, start, (1u << kPack) - 1, (1u << kPack) - 1, true};
}

template <class F>
class Operand {
 public:
  using Stored = typename F::Stored;

  // `corner` counts scalars.
  CN_DEVICE Operand(const View& view, int64_t corner) : view_(view), corner_(corner) {}

  // A load has two steps, which PackReader keeps apart. The first takes the vectors that are whole
  // and aligned, and leaves zeros for the rest, as it does for an absent tensor.
  CN_DEVICE typename F::Packed load_vectors(const Place& place) const {
    typename F::Packed packed{};
    CN_UNROLL
    for (int part = 0; part < F::kVectors; ++part) {
      const Stored* const first = address(part, place.row, place.start);
      if (place.is_whole ? readable(place) != 0 : is_whole_vector(first, readable(place)))
        packed[part] = *reinterpret_cast<const uint4*>(first);
    }
    return packed;
  }

  CN_DEVICE bool needs_scalars(const Place& place) const {
    Mask left = 0;
    CN_UNROLL
    for (int part = 0; part < F::kVectors; ++part) left |= left_for_scalars(part, place);
    return left != 0;
  }

  // The second step fills in the other vectors. Samples outside the mask are not touched.
  CN_DEVICE void load_scalars(const Place& place, typename F::Packed& packed) const {
    CN_UNROLL
    for (int part = 0; part < F::kVectors; ++part) {
      fill_in(packed[part], address(part, place.row, place.start), left_for_scalars(part, place));
    }
  }

  CN_DEVICE void store(const Place& place, const typename F::Packed& packed) const {
    CN_UNROLL
    for (int part = 0; part < F::kVectors; ++part) {
      store_vector(address(part, place.row, place.start), place, packed[part]);
    }
  }

  CN_DEVICE Vec2<typename F::Real> sample(unsigned row, int column) const {
    return {widen(*address(0, row, column)), widen(*address(1, row, column))};
  }

  // Whether every row starts on a vector boundary, or the tensor is absent.
  CN_DEVICE bool is_aligned() const {
    auto bits = uintptr_t(view_.outer_stride) * sizeof(Stored);
    CN_UNROLL
    for (int part = 0; part < F::kVectors; ++part) bits |= uintptr_t(address(part, 0, 0));
    return !view_ || bits % kVectorBytes == 0;
  }

  // How many samples lie between the start of the row and the vector boundary before it.
  CN_DEVICE int misalignment(unsigned row) const {
    return unsigned(reinterpret_cast<uintptr_t>(address(0, row, 0))) % kVectorBytes /
           (kVectorBytes / F::kPack);
  }

 private:
  using Scalars = Array<Stored, F::kScalars>;

  CN_DEVICE Stored* address(int part, unsigned row, int sample) const {
    Stored* const first = static_cast<Stored*>(part == 0 ? view_.re : view_.im);
    return first + (corner_ + row * view_.outer_stride + sample * F::kStep);
  }

  // Decided for each vector, so the ends of planes and views of any alignment need no other kernel.
  // It is one comparison because nvcc may make a branch of two, and wait for the load at its end.
  static CN_DEVICE bool is_whole_vector(const Stored* address, Mask mask) {
    const Mask missing = mask ^ ((1u << F::kPack) - 1);
    return (missing | unsigned(reinterpret_cast<uintptr_t>(address) % kVectorBytes)) == 0;
  }

  CN_DEVICE Mask readable(const Place& place) const { return view_ ? place.stored : 0; }

  CN_DEVICE Mask left_for_scalars(int part, const Place& place) const {
    const Mask mask = readable(place);
    return is_whole_vector(address(part, place.row, place.start), mask) ? 0 : mask;
  }

  // `vector` must be zero wherever `mask` is set.
  static CN_DEVICE void fill_in(uint4& vector, const Stored* address, Mask mask) {
    if constexpr (sizeof(Stored) == 2) {
      // Each number gets a register of its own. Two that shared one would wait for each other.
      Array<uint32_t, F::kScalars> bits{};
      CN_UNROLL
      for (int i = 0; i < F::kScalars; ++i) {
        if (contains(mask, i / F::kStep)) bits[i] = address[i].bits;
      }
      const auto word = [&](int i) { return bits[2 * i] | bits[2 * i + 1] << 16; };
      vector = {vector.x | word(0), vector.y | word(1), vector.z | word(2), vector.w | word(3)};
    } else {
      auto scalars = bit_cast<Scalars>(vector);
      CN_UNROLL
      for (int i = 0; i < F::kScalars; ++i) {
        if (contains(mask, i / F::kStep)) scalars[i] = address[i];
      }
      vector = bit_cast<uint4>(scalars);
    }
  }

  static CN_DEVICE void store_vector(Stored* address, const Place& place, const uint4& vector) {
    // An ordinary store. Written as an assignment, nvcc 13 splits it into four.
    if (place.is_whole || is_whole_vector(address, place.stored))
      return __stwb(reinterpret_cast<uint4*>(address), vector);
    const auto scalars = bit_cast<Scalars>(vector);
    CN_UNROLL
    for (int i = 0; i < F::kScalars; ++i) {
      if (contains(place.stored, i / F::kStep)) address[i] = scalars[i];
    }
  }

  const View& view_;
  const int64_t corner_;
};

}  // namespace complexnorm::cuda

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
};

template <class F>
class Operand {
 public:
  using Stored = typename F::Stored;

  // `corner` counts scalars.
  CN_DEVICE Operand(const View& view, int64_t corner) : view_(view), corner_(corner) {}

  // Samples outside the mask are not touched. They read as zeros, as does an absent tensor.
  CN_DEVICE typename F::Packed load(const Place& place) const {
    typename F::Packed packed;
    CN_UNROLL
    for (int part = 0; part < F::kVectors; ++part) {
      packed[part] = load_vector(address(part, place.row, place.start), view_ ? place.stored : 0);
    }
    return packed;
  }

  CN_DEVICE void store(const Place& place, const typename F::Packed& packed) const {
    CN_UNROLL
    for (int part = 0; part < F::kVectors; ++part) {
      store_vector(address(part, place.row, place.start), place.stored, packed[part]);
    }
  }

  CN_DEVICE Vec2<typename F::Real> sample_of_first_row(int sample) const {
    return {widen(*address(0, 0, sample)), widen(*address(1, 0, sample))};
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
  static CN_DEVICE bool is_whole_vector(const Stored* address, Mask mask) {
    return mask == (1u << F::kPack) - 1 && reinterpret_cast<uintptr_t>(address) % kVectorBytes == 0;
  }

  static CN_DEVICE uint4 load_vector(const Stored* address, Mask mask) {
    if (is_whole_vector(address, mask)) return *reinterpret_cast<const uint4*>(address);
    Scalars scalars{};
    CN_UNROLL
    for (int i = 0; i < F::kScalars; ++i) {
      if (contains(mask, i / F::kStep)) scalars[i] = address[i];
    }
    return bit_cast<uint4>(scalars);
  }

  static CN_DEVICE void store_vector(Stored* address, Mask mask, const uint4& vector) {
    // An ordinary store. Written as an assignment, nvcc 13 splits it into four.
    if (is_whole_vector(address, mask)) return __stwb(reinterpret_cast<uint4*>(address), vector);
    const auto scalars = bit_cast<Scalars>(vector);
    CN_UNROLL
    for (int i = 0; i < F::kScalars; ++i) {
      if (contains(mask, i / F::kStep)) address[i] = scalars[i];
    }
  }

  const View& view_;
  const int64_t corner_;
};

}  // namespace complexnorm::cuda

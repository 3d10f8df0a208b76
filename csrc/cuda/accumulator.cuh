// A thread's sums, in the precision of its samples' arithmetic.
#pragma once

#include <type_traits>

#include "core/jobs.h"
#include "core/moments.h"
#include "core/pointwise.h"
#include "cuda/operand.cuh"

namespace complexnorm::cuda {

template <class T>
CN_DEVICE OffsetSums<double> in_float64(const OffsetSums<T>& sums) {
  return {cast<double>(sums.first), {sums.second.xx, sums.second.xy, sums.second.yy}};
}

template <class T>
CN_DEVICE GradientSums<double> in_float64(const GradientSums<T>& sums) {
  return {cast<double>(sums.gradient), cast<double>(sums.product), sums.slope};
}

template <class T>
CN_DEVICE AffineGradients in_float64(const AffineGradientsOf<T>& sums) {
  return {cast<double>(sums.weight), cast<double>(sums.bias)};
}

// Calls add(sums, place, samples) on each pack of a reader, and adds the result to `total`. The
// sums are in T, and are flushed to float64 before rounding errors pile up. So float64, which most
// cards run at 1/64 of the speed, is needed only once in kTermsPerFlush samples.
//
// `total` is the thread's own cell of shared memory, which spares its registers.
template <class T, template <class> class Sums, class Reader, class Add>
CN_DEVICE void add_packs(Reader& reader, Sums<double>& total, Add add) {
  static_assert(kTermsPerFlush % Reader::kSamplesPerRound == 0);
  Sums<T> recent{};
  unsigned terms = 0;
  reader.for_each([&](const Place& place, const auto& samples) { add(recent, place, samples); },
                  [&] {
                    terms = (terms + Reader::kSamplesPerRound) % kTermsPerFlush;
                    if (std::is_same_v<T, double> || terms != 0) return;
                    total = merge(total, in_float64(recent));
                    recent = {};
                  });
  total = merge(total, in_float64(recent));
}

// The same from zero.
template <class T, template <class> class Sums, class Reader, class Add>
CN_DEVICE Sums<double> sum_packs(Reader& reader, Sums<double>& total, Add add) {
  total = {};
  add_packs<T>(reader, total, add);
  return total;
}

}  // namespace complexnorm::cuda

// A thread's sums, in the precision of its samples' arithmetic.
#pragma once

#include <type_traits>

#include "core/jobs.h"
#include "core/moments.h"
#include "core/pointwise.h"
#include "cuda/block.cuh"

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

// Sums in T, and flushes to float64 before rounding errors pile up. So float64, which most cards
// run at 1/64 of the speed, is needed only once in kTermsPerFlush samples.
template <template <class> class Sums, class T>
class Accumulator {
 public:
  // `flushed` is the thread's own cell of shared memory, which spares its registers.
  CN_DEVICE explicit Accumulator(Sums<double>& flushed) : flushed_(flushed) { flushed_ = {}; }

  // Calls add(sums), which may add up to kTerms terms to them.
  template <int kTerms, class Add>
  CN_DEVICE void add(Add add) {
    static_assert(kTermsPerFlush % kTerms == 0);
    add(recent_);
    if (std::is_same_v<T, float> && (terms_ += kTerms) == kTermsPerFlush) flush();
  }

  CN_DEVICE Sums<double> total() const { return merge(flushed_, in_float64(recent_)); }

 private:
  CN_DEVICE void flush() {
    flushed_ = total();
    recent_ = {};
    terms_ = 0;
  }

  Sums<double>& flushed_;
  Sums<T> recent_{};
  int terms_ = 0;
};

}  // namespace complexnorm::cuda

// Parameter gradients that are sums of separately computed terms: a group norm's over its batches,
// and on CUDA a layer norm's over its tiles of rows. The terms are added in order, so that neither
// threads nor waves affect the result.
#pragma once

#include <cstdint>

#include "core/jobs.h"
#include "core/waves.h"

namespace complexnorm {

struct GradientTerms {
  // A term's fields are the weight's four entries, the bias's two, and the slope.
  static constexpr int kBias = 4, kSlope = 6, kFields = 7;

  // Enough for each term, and for the sum that its channel carries.
  static constexpr int64_t kBytesPerTerm = 2 * kFields * sizeof(double);

  GradientTerms() = default;

  // Each of the wave's batches gives one term to each of its channels. `memory` is the same for all
  // waves, and has room for the terms and the sums of `largest`.
  GradientTerms(const ParameterGradients& results, const CellRange& wave, const CellRange& largest,
                int64_t all_batches, double* memory)
      : results(results),
        wave(wave),
        is_last(wave.first_batch + wave.batches == all_batches),
        carried(memory),
        terms(memory + kFields * largest.count) {}

  static int64_t doubles_for(const CellRange& largest) {
    return kFields * (largest.count + largest.cells());
  }

  // Lets the finish phase write terms as it would gradients, at each cell's place in the wave.
  CN_INLINE ParameterGradients as_gradients() const {
    const auto array = [&](const ChannelArray& result, const Mat2<void*>& entries) {
      return result ? ChannelArray{entries, 1, DType::kFloat64} : ChannelArray{};
    };
    return {array(results.weight, {field(0), field(1), field(2), field(3)}),
            array(results.bias, {field(kBias), nullptr, nullptr, field(kBias + 1)}),
            array(results.slope, {field(kSlope), nullptr, nullptr, nullptr})};
  }

  CN_INLINE double* field(int index) const { return terms + index * wave.cells(); }

  // One field's sum so far for the wave's channel c. Unless it is complete, it is also carried on.
  CN_INLINE double add_up(int index, int64_t c) const {
    if (!(index < kBias ? results.weight : index < kSlope ? results.bias : results.slope)) return 0;
    double& kept = carried[index * wave.count + c];
    double sum = wave.first_batch == 0 ? 0 : kept;
    const double* const first = field(index) + c;
    for (int64_t batch = 0; batch < wave.batches; ++batch) sum += first[batch * wave.count];
    if (!is_last) kept = sum;
    return sum;
  }

  // `sums` has the results of `add_up` for the wave's channel c.
  CN_INLINE void store(int64_t c, const double (&sums)[kFields]) const {
    if (!is_last) return;
    results.set(
        OneChannel{wave.first + c},
        AffineGradients{{sums[0], sums[1], sums[2], sums[3]}, {sums[kBias], sums[kBias + 1]}},
        sums[kSlope]);
  }

  ParameterGradients results;
  CellRange wave{};
  bool is_last = false;
  double* carried = nullptr;  // [field][channel]
  double* terms = nullptr;    // [field][batch][channel]
};

}  // namespace complexnorm

// A group norm's parameter gradients, as sums of a term from each batch. Each of a channel's
// `lanes` adds every lanes-th term in order, so that neither threads nor waves affect the result.
#pragma once

#include <cstdint>

#include "core/jobs.h"
#include "core/waves.h"

namespace complexnorm {

struct GradientTerms {
  // A term's fields are the weight's four entries, the bias's two, and the slope.
  static constexpr int kBias = 4, kSlope = 6, kFields = 7;

  struct Sum {
    double fields[kFields];
  };

  // Enough for each term, and for the sums that its channel carries from wave to wave.
  static int64_t bytes_per_term(int lanes = 1) { return (1 + lanes) * sizeof(Sum); }

  static int64_t doubles_for(const CellRange& largest, int lanes = 1) {
    return kFields * (lanes * largest.count + largest.cells());
  }

  GradientTerms() = default;

  // `memory` is the same for all waves, and has the doubles for `largest`.
  GradientTerms(const ParameterGradients& results, const CellRange& wave, const CellRange& largest,
                int64_t all_batches, double* memory, int lanes = 1)
      : results(results),
        wave(wave),
        lanes(lanes),
        is_last(wave.first_batch + wave.batches == all_batches),
        carried(reinterpret_cast<Sum*>(memory)),
        terms(memory + kFields * lanes * largest.count) {}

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

  // One lane's sum so far for the wave's channel c. Unless it is complete, it is also carried on.
  CN_INLINE Sum add_up(int64_t c, int lane = 0) const {
    Sum& kept = carried[lane * wave.count + c];
    Sum sum{};
    if (wave.first_batch > 0) sum = kept;
    for (int64_t batch = (lane - wave.first_batch) & (lanes - 1); batch < wave.batches;
         batch += lanes) {
      for (int i = 0; i < kFields; ++i) {
        if (i < kBias ? results.weight : i < kSlope ? results.bias : results.slope)
          sum.fields[i] += field(i)[batch * wave.count + c];
      }
    }
    if (!is_last) kept = sum;
    return sum;
  }

  // `total` is that of all lanes of the wave's channel c.
  CN_INLINE void store(int64_t c, const Sum& total) const {
    if (!is_last) return;
    const auto& f = total.fields;
    results.set(OneChannel{wave.first + c},
                AffineGradients{{f[0], f[1], f[2], f[3]}, {f[kBias], f[kBias + 1]}}, f[kSlope]);
  }

  ParameterGradients results;
  CellRange wave{};
  int lanes = 1;  // a power of two
  bool is_last = false;
  Sum* carried = nullptr;   // [lane][channel]
  double* terms = nullptr;  // [field][batch][channel]
};

CN_INLINE GradientTerms::Sum merge(GradientTerms::Sum a, const GradientTerms::Sum& b) {
  for (int i = 0; i < GradientTerms::kFields; ++i) a.fields[i] += b.fields[i];
  return a;
}

}  // namespace complexnorm

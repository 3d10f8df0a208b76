// Everything that a backend is told about a call. The binding has checked it all.
#pragma once

#include <cstdint>

#include "core/channel_array.h"
#include "core/moments.h"
#include "core/pointwise.h"
#include "core/running.h"
#include "core/statistics.h"
#include "core/view.h"

namespace complexnorm {

// y = activation(weight z + bias), for the whitened sample z.
struct Parameters {
  ChannelArray weights, biases;
  bool activated = false;
  ChannelArray slopes;  // if present, they replace `fixed_slope`
  double fixed_slope = 1;

  template <class Channels, class T = NumberOf<Channels>>
  CN_INLINE Mat2<T> weight(const Channels& c) const {
    return weights ? weights.matrix(c) : diagonal(T(1), T(1));
  }
  template <class Channels, class T = NumberOf<Channels>>
  CN_INLINE Vec2<T> bias(const Channels& c) const {
    return biases ? biases.vector(c) : Vec2<T>{};
  }
  template <class Channels, class T = NumberOf<Channels>>
  CN_INLINE T slope(const Channels& c) const {
    return slopes ? slopes.scalar(c) : T(fixed_slope);
  }
};

// Which statistics normalise. A backward must be given the same as its forward.
struct Mode {
  bool batch_statistics = true;
  Statistic statistic = Statistic::kWhiten;
  int correction = 0;  // 1 normalises by the unbiased covariance
};

// The first phase of a synchronised forward.
struct MomentsJob {
  Geometry geometry;
  View input;
  Moments* moments;  // out: one per channel
};

struct ForwardJob {
  Geometry geometry;
  View input, output;  // they may be the same
  Parameters parameters;
  Mode mode;
  double eps;
  RunningStatistics running;          // with batch statistics: updated if present; without: read
  UpdateRule update_rule;             // not a cumulative one, which needs an UpdateJob
  const Moments* gathered = nullptr;  // [rank][channel]; if present, it replaces the reduction
  int64_t ranks = 0;
  Statistics* statistics = nullptr;  // out, if present: one per set

  CN_INLINE bool reduces() const { return mode.batch_statistics && !gathered; }
};

template <class T>
struct AffineGradientsOf {
  Mat2<T> weight;
  Vec2<T> bias;
};

// Also one row of the (C, 6) tensor that synchronised layers add up.
using AffineGradients = AffineGradientsOf<double>;

template <class T>
CN_INLINE AffineGradientsOf<T> merge(const AffineGradientsOf<T>& a, const AffineGradientsOf<T>& b) {
  return {a.weight + b.weight, a.bias + b.bias};
}

// Each is optional.
struct ParameterGradients {
  ChannelArray weight, bias;
  ChannelArray slope;  // per channel, even where the channels share a slope

  CN_INLINE explicit operator bool() const { return weight || bias || slope; }

  template <class Channels, class T>
  CN_INLINE void set(const Channels& c, const AffineGradientsOf<T>& affine,
                     const T& of_slope) const {
    if (weight) weight.set_gradient(c, affine.weight);
    if (bias) bias.set(c, affine.bias);
    if (slope) slope.set(c, of_slope);
  }
};

// The gradient of a slope that all channels share. The finish phase leaves each channel's term, and
// the backend adds them up when all are there, so that neither threads nor waves affect the order.
struct SharedSlopeGradient {
  double* terms = nullptr;  // the memory of the job's gradients.slope
  ChannelArray total;       // out: one number

  CN_INLINE explicit operator bool() const { return bool(total); }
};

// Every output is optional, and the passes that run follow from those that are present.
struct BackwardJob {
  Geometry geometry;
  View grad_output;
  View saved;  // the forward's input or output; absent if neither pass reads it
  bool saved_is_output = false;
  const Statistics* statistics;
  Parameters parameters;
  Mode mode;
  const AffineGradients* all_sums = nullptr;  // over all ranks; if present, grad_input uses these

  View grad_input;
  ParameterGradients gradients;
  SharedSlopeGradient shared_slope;
  AffineGradients* own_sums = nullptr;

  CN_INLINE bool needs_products() const {
    return gradients.weight || own_sums || (grad_input && mode.batch_statistics && !all_sums);
  }
  CN_INLINE bool reduces() const { return needs_products() || gradients; }
  CN_INLINE bool sums_over_batches() const { return geometry.batches > 1 && gradients; }
  CN_INLINE Saved read_by_reduce() const { return reading(needs_products()); }
  CN_INLINE Saved read_by_apply() const { return reading(mode.batch_statistics); }

 private:
  CN_INLINE Saved reading(bool needs_sample) const {
    if (parameters.activated) return saved_is_output ? Saved::kOutput : Saved::kInput;
    return needs_sample ? Saved::kLinear : Saved::kNothing;
  }
};

// For a group norm that runs as rows. Its statistics have one format, whichever engine runs it, and
// replace the job's own.
template <class Record>
struct RowsOfGroups {
  Record* statistics = nullptr;
  int64_t count = 1;  // of groups in an entry
};

// Layer and RMS norm. The geometry's channels are the columns of a row, and are adjacent in memory.
struct RowForwardJob {
  Geometry geometry;
  View input, output;
  Parameters parameters;  // with an activation only in a group norm
  Statistic statistic;
  double eps;
  RowStatistics* statistics = nullptr;  // out, if present: one per row
  RowsOfGroups<Statistics> of_groups{};
};

struct RowBackwardJob {
  Geometry geometry;
  View grad_output, input;
  const RowStatistics* statistics;
  Parameters parameters;
  Statistic statistic;

  View grad_input;  // optional
  ParameterGradients gradients;
  RowsOfGroups<const Statistics> of_groups{};
};

// Moves the running statistics after a forward that left them alone.
struct UpdateJob {
  int64_t channels;
  const Statistics* statistics;
  RunningStatistics running;
  UpdateRule rule;
};

// Asks whether backward could work from an output of this dtype.
struct InvertibilityJob {
  int64_t channels;
  DType dtype;
  Parameters parameters;
  bool* all_invertible;  // out: one flag

  // The weight's gradient also needs whitened samples that are not too small. These tell their
  // size.
  const Moments* moments = nullptr;
  Mode mode{};
  double eps = 0;
  RunningStatistics running{};
};

}  // namespace complexnorm

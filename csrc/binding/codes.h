// The integers among a call's settings, as the private ops and the fast path pass them on.
#pragma once

#include <array>
#include <cstdint>
#include <optional>

#include "binding/calls.h"

namespace complexnorm::binding {

// `Codes` in python/complexnorm/_backends/ops.py lists them in this order.
struct Codes {
  int64_t layout, channel_dim, pooling, set_channels, statistic, correction, batch_statistics;
  std::array<int64_t, 4> packings;
  std::array<int64_t, 5>
      counts;  // of the tensors of weight, bias, slope, running mean and covariance
};

inline Settings settings_of(const Codes& codes, double eps, std::optional<double> negative_slope) {
  const auto [weight, bias, running_mean, running_cov] = codes.packings;
  return {{codes.layout, codes.channel_dim, Pooling(codes.pooling)},
          codes.set_channels,
          codes.batch_statistics != 0,
          Statistic(codes.statistic),
          codes.correction,
          eps,
          negative_slope,
          {Packing(weight), Packing(bias), Packing(running_mean), Packing(running_cov)}};
}

}  // namespace complexnorm::binding

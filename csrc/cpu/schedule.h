// Runs the three phases of a call over its channels and tiles.
#pragma once

#include <algorithm>
#include <cstdint>

#include "core/scratch.h"
#include "cpu/cpu.h"
#include "cpu/tiling.h"

namespace complexnorm::cpu {

// `Phases` describes one direction of the layer:
//   Sum, Map                         a channel's partial sum, and its coefficients
//   reduces(), applies()             whether each pass over memory is needed
//   prepare(channels, maps)          writes what reduce needs to know
//   reduce(block, maps, sums)
//   finish(channels, sums, maps)
//   apply(block, maps)
template <class Phases>
class Schedule {
 public:
  Schedule(const Phases& phases, const Tiling& tiling, const ThreadPool& pool)
      : phases_(phases), tiling_(tiling), pool_(pool) {}

  // Works in waves of as many channels as the scratch limit allows.
  void run(ScratchGuard& scratch) {
    const int64_t channels = tiling_.geometry().channels;
    const int64_t sums_per_channel = phases_.reduces() ? tiling_.tiles() : 0;
    const int64_t most =
        scratch.channels_that_fit(channels, sums_per_channel * sizeof(Sum) + sizeof(Map));
    sums_ = scratch.take<Sum>(most * sums_per_channel);
    maps_ = scratch.take<Map>(most);
    for (int64_t first = 0; first < channels; first += most) {
      wave_ = {first, std::min(most, channels - first)};
      run_wave();
    }
  }

 private:
  using Sum = typename Phases::Sum;
  using Map = typename Phases::Map;

  // Below this many samples, waking other threads costs more than it saves.
  static constexpr int64_t kLeastParallelSamples = 1 << 14;

  void run_wave() {
    const bool is_small =
        wave_.count * tiling_.geometry().samples_per_channel() < kLeastParallelSamples;
    const int64_t threads = is_small ? 1 : pool_.threads;
    range_size_ = tiling_.block_channels();
    int64_t ranges = ceil_div(wave_.count, range_size_);
    if (threads > 1 && tiling_.can_narrow()) {  // to a number of ranges that the threads divide
      const int64_t even_share = ceil_div(wave_.count, ceil_div(ranges, threads) * threads);
      const int64_t granule = tiling_.order() == Order::kColumns ? kWidestVector : 1;
      range_size_ = std::min(range_size_, ceil_div(even_share, granule) * granule);
      ranges = ceil_div(wave_.count, range_size_);
    }
    const int64_t longest_share = ceil_div(ranges, threads) * range_size_;
    const bool is_balanced = 7 * longest_share * threads <= 8 * wave_.count;
    if (threads == 1) {
      for (int64_t i = 0; i < ranges; ++i) run_range(range(i));
    } else if (is_balanced || tiling_.tiles() == 1) {
      parallel_for(ranges, [&](int64_t i) { run_range(range(i)); });
    } else {
      run_spread(ranges);
    }
  }

  // One thread runs the phases back to back. It applies in reverse, starting with the blocks that
  // are most likely to be still in its cache.
  void run_range(ChannelRange channels) const {
    prepare(channels);
    for (int64_t tile = 0; tile < tiling_.tiles(); ++tile) reduce(channels, tile);
    finish(channels);
    for (int64_t i = 0; i < tiling_.tiles(); ++i) {
      apply(channels, phases_.reduces() ? tiling_.tiles() - 1 - i : i);
    }
  }

  // Channels are too few to go round, so threads share their tiles.
  void run_spread(int64_t ranges) const {
    const int64_t tasks = ranges * tiling_.tiles();
    prepare(wave_);
    if (phases_.reduces()) {
      parallel_for(tasks, [&](int64_t i) { reduce(range(i % ranges), i / ranges); });
    }
    finish(wave_);
    if (phases_.applies()) {
      parallel_for(
          tasks, [&](int64_t i) { apply(range(i % ranges), i / ranges); }, apply_direction());
    }
  }

  void prepare(ChannelRange channels) const {
    if (phases_.reduces()) phases_.prepare(channels, maps(channels.first));
  }

  void reduce(ChannelRange channels, int64_t tile) const {
    if (!phases_.reduces()) return;
    Sum* partial = sums(channels.first, tile);
    std::fill_n(partial, channels.count, Sum{});
    tiling_.for_each_block(channels, tile, Direction::kAscending, [&](const Block& block) {
      phases_.reduce(block, maps(channels.first), partial);
    });
  }

  void finish(ChannelRange channels) const {
    const int64_t tiles = phases_.reduces() ? tiling_.tiles() : 0;
    const Sum* first = tiles ? sums(channels.first, 0) : nullptr;
    phases_.finish(channels, {first, tiles, wave_.count}, maps(channels.first));
  }

  void apply(ChannelRange channels, int64_t tile) const {
    if (!phases_.applies()) return;
    tiling_.for_each_block(channels, tile, apply_direction(),
                           [&](const Block& block) { phases_.apply(block, maps(channels.first)); });
  }

  Direction apply_direction() const {
    return phases_.reduces() ? Direction::kDescending : Direction::kAscending;
  }

  ChannelRange range(int64_t index) const {
    const int64_t skipped = index * range_size_;
    return {wave_.first + skipped, std::min(range_size_, wave_.count - skipped)};
  }

  Sum* sums(int64_t c, int64_t tile) const { return sums_ + tile * wave_.count + c - wave_.first; }
  Map* maps(int64_t c) const { return maps_ + (c - wave_.first); }

  // `direction` is the one in which each thread goes through its own share.
  template <class Body>
  void parallel_for(int64_t count, Body body, Direction direction = Direction::kAscending) const {
    auto run_share = [&](int64_t begin, int64_t end) {
      for (int64_t i = begin; i < end; ++i) {
        body(direction == Direction::kAscending ? i : begin + end - 1 - i);
      }
    };
    const ThreadPool::Task task = [](int64_t begin, int64_t end, void* context) {
      (*static_cast<decltype(run_share)*>(context))(begin, end);
    };
    pool_.parallel_for(count, task, &run_share);
  }

  const Phases& phases_;
  const Tiling& tiling_;
  const ThreadPool& pool_;
  ChannelRange wave_{};
  int64_t range_size_ = 1;  // the channels that one task takes
  Sum* sums_ = nullptr;     // [tile][channel of the wave]
  Map* maps_ = nullptr;
};

}  // namespace complexnorm::cpu

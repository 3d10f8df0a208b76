// Runs the three phases of a call over its cells and tiles.
#pragma once

#include <algorithm>
#include <cstdint>

#include "core/scratch.h"
#include "core/waves.h"
#include "cpu/threads.h"
#include "cpu/tiling.h"

namespace complexnorm::cpu {

// `Phases` describes one direction of the layer:
//   Sum, Share, Map                  a cell's partial sum, its share of its set's sum, and its map
//   reduces(), applies()             whether each pass over memory is needed
//   prepare(cells, maps)             writes what reduce needs to know
//   reduce(block, maps, sums)
//   finish(cells, steps, sums, shares, maps)
//   apply(block, maps)
template <class Phases>
class Schedule {
  using Sum = typename Phases::Sum;
  using Share = typename Phases::Share;
  using Map = typename Phases::Map;

 public:
  // The caller may take `spare_bytes_per_cell` more scratch for the largest wave.
  Schedule(const Phases& phases, const Tiling& tiling, ScratchGuard& scratch,
           int64_t spare_bytes_per_cell = 0)
      : phases_(phases), tiling_(tiling), members_(tiling.geometry().set_channels) {
    const int64_t sums = phases.reduces() ? tiling.tiles() : 0, shares = members_ > 1;
    const int64_t bytes = sums * sizeof(Sum) + shares * sizeof(Share) + sizeof(Map);
    // The cells of a group norm grow in number with the batch, and may be smaller than their
    // scratch.
    const Geometry& geometry = tiling.geometry();
    const int64_t each = bytes + spare_bytes_per_cell;
    const int64_t most_bytes = std::clamp<int64_t>(geometry.bytes() / 2, 64 << 10, 512 << 10);
    const int64_t most = geometry.batches > 1 ? most_bytes / each : INT64_MAX;
    largest_ = largest_wave(geometry, each, most, scratch);
    sums_ = scratch.take<Sum>(largest_.cells() * sums);
    shares_ = scratch.take<Share>(largest_.cells() * shares);
    maps_ = scratch.take<Map>(largest_.cells());
  }

  const CellRange& largest() const { return largest_; }

  void run(const CellRange& wave, const ThreadPool& all_threads) {
    wave_ = wave;
    const ThreadPool pool =
        all_threads.for_samples(wave.cells() * tiling_.geometry().samples_per_cell());
    const int64_t block = block_size(pool.threads);
    const int64_t size = std::min(wave.count, std::max(members_, block / members_ * members_));
    const int64_t longest_load = ceil_div(runs(size), pool.threads) * size;
    const bool is_balanced = 7 * longest_load * pool.threads <= 8 * wave.cells();
    if (pool.threads == 1 || is_balanced || (tiling_.tiles() == 1 && size <= block)) {
      pool.for_each(runs(size), [&](int64_t i) { run_sets(run_of(size, i), block); });
    } else {
      run_spread(block, pool);
    }
  }

 private:
  // The channels that one block takes: if it costs nothing, a number that the threads divide.
  int64_t block_size(int64_t threads) const {
    const int64_t most = tiling_.block_channels();
    if (threads == 1 || wave_.batches > 1 || !tiling_.can_narrow()) return most;
    const int64_t even_share = ceil_div(wave_.count, ceil_div(runs(most), threads) * threads);
    const int64_t granule = tiling_.order() == Order::kColumns ? kWidestVector : 1;
    return std::min(most, ceil_div(even_share, granule) * granule);
  }

  // One thread runs the phases of some whole sets back to back. It applies in reverse, starting
  // with the blocks that are most likely to be still in its cache.
  void run_sets(CellRun cells, int64_t block) const {
    const int64_t tiles = tiling_.tiles(), slices = ceil_div(cells.count, block);
    prepare(cells);
    for (int64_t i = 0; i < slices; ++i) {
      for (int64_t tile = 0; tile < tiles; ++tile) reduce(slice_of(cells, block, i), tile);
    }
    finish(cells);
    for (int64_t i = slices; i-- > 0;) {
      for (int64_t tile = 0; tile < tiles; ++tile) {
        apply(slice_of(cells, block, i), phases_.reduces() ? tiles - 1 - tile : tile);
      }
    }
  }

  // Sets are too few to go round, so threads share their blocks and tiles.
  void run_spread(int64_t block, const ThreadPool& pool) const {
    const int64_t across = runs(block), tasks = across * tiling_.tiles();
    for (int64_t batch = 0; batch < wave_.batches; ++batch) prepare(run_of(wave_.count, batch));
    if (phases_.reduces()) {
      pool.for_each(tasks, [&](int64_t i) { reduce(run_of(block, i % across), i / across); });
    }
    for (int64_t batch = 0; batch < wave_.batches; ++batch) finish(run_of(wave_.count, batch));
    if (phases_.applies()) {
      pool.for_each(
          tasks, [&](int64_t i) { apply(run_of(block, i % across), i / across); },
          apply_direction());
    }
  }

  void prepare(CellRun cells) const {
    if (phases_.reduces()) phases_.prepare(cells, maps_ + cells.place);
  }

  void reduce(CellRun cells, int64_t tile) const {
    if (!phases_.reduces()) return;
    Sum* const partial = sums_ + tile * wave_.cells() + cells.place;
    std::fill_n(partial, cells.count, Sum{});
    tiling_.for_each_block(cells, tile, Direction::kAscending, [&](const Block& block) {
      phases_.reduce(block, maps_ + cells.place, partial);
    });
  }

  void finish(CellRun cells) const {
    const int64_t tiles = phases_.reduces() ? tiling_.tiles() : 0;
    const PartialSums<Sum> sums{tiles ? sums_ + cells.place : nullptr, tiles, wave_.cells()};
    Map* const maps = maps_ + cells.place;
    if (members_ == 1 || !tiles) return phases_.finish(cells, Steps::kBoth, sums, nullptr, maps);

    Share* const shares = shares_ + cells.place;
    phases_.finish(cells, Steps::kShare, sums, shares, maps);
    if (!phases_.applies()) return;
    for (Share* set = shares; set < shares + cells.count; set += members_) {
      Share total = set[0];
      for (int64_t i = 1; i < members_; ++i) total = merge(total, set[i]);
      std::fill_n(set, members_, total);
    }
    phases_.finish(cells, Steps::kMap, sums, shares, maps);
  }

  void apply(CellRun cells, int64_t tile) const {
    if (!phases_.applies()) return;
    tiling_.for_each_block(cells, tile, apply_direction(),
                           [&](const Block& block) { phases_.apply(block, maps_ + cells.place); });
  }

  Direction apply_direction() const {
    return phases_.reduces() ? Direction::kDescending : Direction::kAscending;
  }

  // Each batch of the wave is cut into runs of `size` cells, and a shorter last one.
  int64_t runs(int64_t size) const { return wave_.batches * ceil_div(wave_.count, size); }

  CellRun run_of(int64_t size, int64_t index) const {
    const int64_t per_batch = ceil_div(wave_.count, size), batch = index / per_batch;
    const CellRun whole{wave_.first_batch + batch, wave_.first, wave_.count, batch * wave_.count};
    return slice_of(whole, size, index % per_batch);
  }

  static CellRun slice_of(CellRun cells, int64_t size, int64_t index) {
    const int64_t skipped = index * size;
    return {cells.batch, cells.first + skipped, std::min(size, cells.count - skipped),
            cells.place + skipped};
  }

  const Phases& phases_;
  const Tiling& tiling_;
  const int64_t members_;  // of a set
  CellRange largest_{}, wave_{};
  Sum* sums_ = nullptr;  // [tile][place]
  Share* shares_ = nullptr;
  Map* maps_ = nullptr;
};

}  // namespace complexnorm::cpu

// The threads that a call may use, and what depends on their number.
#pragma once

#include <cstdint>

#include "core/view.h"

namespace complexnorm::cpu {

enum class Direction { kAscending, kDescending };

struct ThreadPool {
  using Task = void (*)(int64_t begin, int64_t end, void* context);

  int64_t threads;
  // Cuts [0, count) into ranges and returns when `task`, which does not throw, has run on each.
  void (*parallel_for)(int64_t count, Task task, void* context);

  // On few samples, waking other threads costs more than it saves.
  ThreadPool for_samples(int64_t samples) const {
    return {samples < (1 << 14) ? 1 : threads, parallel_for};
  }

  // Calls body(i) for i below `count`. Each thread goes through its own share in `direction`.
  template <class Body>
  void for_each(int64_t count, Body body, Direction direction = Direction::kAscending) const {
    auto run_share = [&](int64_t begin, int64_t end) {
      for (int64_t i = begin; i < end; ++i) {
        body(direction == Direction::kAscending ? i : begin + end - 1 - i);
      }
    };
    if (threads == 1 || count == 1) return run_share(0, count);
    const Task task = [](int64_t begin, int64_t end, void* context) {
      (*static_cast<decltype(run_share)*>(context))(begin, end);
    };
    parallel_for(count, task, &run_share);
  }
};

// An output that is too large to stay in cache is not worth reading in before it is overwritten.
// The sizes were measured with an elementwise layer before and after ours. A job that reduces reads
// its input twice, so it gains sooner from an output that does not evict it. 16-bit data does not,
// because its time goes to arithmetic.
inline bool is_worth_streaming(const Geometry& geometry, bool reduces, const ThreadPool& pool) {
  const int64_t least_mib_per_thread = reduces && size_of(geometry.dtype) > 2 ? 4 : 6;
  return geometry.bytes() >= (least_mib_per_thread << 20) * pool.threads;
}

// Whether runs of so many samples, laid end to end, share no cache line. A line that gets both
// streaming and ordinary stores takes several times as long.
inline bool fills_cache_lines(const Geometry& geometry, int64_t samples) {
  return samples * geometry.step() * size_of(geometry.dtype) % 64 == 0;
}

}  // namespace complexnorm::cpu

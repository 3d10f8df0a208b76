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
// With an elementwise layer before and after ours, two threads gained from 6 MiB on with
// Zen 4, and from 12 MiB on with other processors.
inline bool is_worth_streaming(const Geometry& geometry, const ThreadPool& pool) {
  constexpr int64_t kLeastBytesPerThread = 4 << 20;
  return geometry.bytes() >= kLeastBytesPerThread * pool.threads;
}

}  // namespace complexnorm::cpu

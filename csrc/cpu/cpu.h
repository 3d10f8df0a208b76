// The CPU backend. Results do not depend on the number of threads or on the scratch limit.
#pragma once

#include <cstdint>

#include "core/jobs.h"
#include "core/scratch.h"

namespace complexnorm::cpu {

struct ThreadPool {
  using Task = void (*)(int64_t begin, int64_t end, void* context);

  int64_t threads;
  // Cuts [0, count) into ranges and returns when `task`, which does not throw, has run on each.
  void (*parallel_for)(int64_t count, Task task, void* context);
};

void run(const MomentsJob& job, const ThreadPool& pool, ScratchGuard& scratch);
void run(const ForwardJob& job, const ThreadPool& pool, ScratchGuard& scratch);
void run(const BackwardJob& job, const ThreadPool& pool, ScratchGuard& scratch);
void run(const UpdateJob& job);
void run(const InvertibilityJob& job);

}  // namespace complexnorm::cpu

#include "block.h"

#include <algorithm>

#include "fiber.h"
#include "memory.h"

namespace emulator {
namespace {

// Where a thread has stopped.
struct Stop {
  enum Kind { kShuffle, kBarrier, kExit } kind;
  int line;

  bool operator!=(const Stop& other) const { return kind != other.kind || line != other.line; }
};

struct Thread {
  Stop stop;
  uint64_t offered, received;  // by the shuffle or barrier that it waits at
  unsigned source_lane;
};

Fiber fibers[kMaxThreads];
Thread threads[kMaxThreads];
const Kernel* running_kernel;
unsigned running_block, running_thread;
bool any_vote;  // at the barrier that the block passed last
std::string failure;

void stop_at(Stop stop) {
  threads[running_thread].stop = stop;
  fibers[running_thread].suspend();
}

void run_thread() {
  running_kernel->body(running_kernel->arguments);
  stop_at({Stop::kExit, 0});
}

bool stopped_together(unsigned first, unsigned end) {
  return std::none_of(threads + first, threads + end,
                      [&](const Thread& thread) { return thread.stop != threads[first].stop; });
}

// Runs one warp to its next barrier or its end, as far ahead of the others as it can get.
void run_warp(unsigned first, unsigned end) {
  for (;;) {
    bool shuffling = false;
    for (running_thread = first; running_thread < end; ++running_thread) {
      memory::enter_thread(running_thread, &fibers[running_thread], sizeof(Fiber));
      fibers[running_thread].resume();
      if (!failure.empty()) return;
      shuffling |= threads[running_thread].stop.kind == Stop::kShuffle;
    }
    if (!shuffling) return;
    if (end - first < kWarpSize || !stopped_together(first, end)) {
      failure = "divergent shuffle: it waits for a lane that never arrives";
      return;
    }
    for (unsigned t = first; t < end; ++t) {
      threads[t].received = threads[first + threads[t].source_lane].offered;
    }
  }
}

}  // namespace

std::string run_block(const Kernel& kernel, unsigned index, unsigned count) {
  running_kernel = &kernel;
  running_block = index;
  failure.clear();
  memory::begin_block();
  for (unsigned t = 0; t < count; ++t) fibers[t].restart(run_thread);
  for (;;) {
    for (unsigned first = 0; first < count; first += kWarpSize) {
      run_warp(first, std::min(first + kWarpSize, count));
      if (!failure.empty()) return failure;
    }
    if (!stopped_together(0, count)) return "divergent barrier: some threads never reach it";
    if (threads[0].stop.kind == Stop::kExit) break;
    any_vote = std::any_of(threads, threads + count, [](const Thread& t) { return t.offered; });
    memory::pass_barrier();
  }
  memory::end_block();
  return "";
}

uint3 thread_index() { return {running_thread, 0, 0}; }

uint3 block_index() { return {running_block, 0, 0}; }

bool barrier(int line, bool vote) {
  threads[running_thread].offered = vote;
  stop_at({Stop::kBarrier, line});
  return any_vote;
}

uint64_t shuffle_xor(unsigned mask, uint64_t value, int lanes, int line) {
  if (mask != 0xffffffff) fault("shuffle of part of a warp, which is not emulated");
  Thread& thread = threads[running_thread];
  thread.offered = value;
  thread.source_lane = (running_thread % kWarpSize) ^ lanes;
  if (thread.source_lane >= kWarpSize) fault("shuffle from a lane outside the warp");
  stop_at({Stop::kShuffle, line});
  return thread.received;
}

void fault(const char* what, const char* file, int line) {
  failure = what;
  if (file) failure += std::string(" at ") + file + ":" + std::to_string(line);
  failure += ", thread " + std::to_string(running_thread);
  for (;;) stop_at({Stop::kExit, 0});
}

}  // namespace emulator

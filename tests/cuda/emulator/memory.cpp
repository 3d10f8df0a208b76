#include "memory.h"

#include <link.h>

#include <algorithm>
#include <stdexcept>
#include <tuple>
#include <vector>

#include "block.h"
#include "shadow.h"

namespace emulator::memory {
namespace {

// Says who touched a cell and when. Each stretch of a block between two barriers takes the next
// kStretch stamps: one for each thread, and one that stands for several readers. Races are thus
// found whichever order the threads happened to run in.
using Stamp = uint32_t;
constexpr Stamp kSeveralThreads = kMaxThreads, kStretch = kMaxThreads + 1;
// In place of a writer's stamp:
constexpr Stamp kUndeclared = 0, kUnwritten = 1, kReadOnly = 2, kFromHost = 3;

struct Cell {
  Stamp writer, reader;  // `reader` is the one that a write would be most at odds with
  Stamp last_reader;
};

struct Range {
  uintptr_t begin, bytes;

  bool contains(const void* address) const {
    return reinterpret_cast<uintptr_t>(address) - begin < bytes;
  }
};

Range range(const void* address, size_t bytes) {
  return {reinterpret_cast<uintptr_t>(address), bytes};
}

Shadow<Cell> shadow;
Range stack, arguments, shared;
Stamp launch_start, block_start, stretch_start = kFromHost + 1, now;
Traffic moved;

// The running block's loads. A warp's threads issue their n-th vector load as one instruction.
struct ThreadLoads {
  unsigned vectors;
  uint64_t scalar_bytes;
};
std::vector<ThreadLoads> loads(kMaxThreads);
std::vector<std::tuple<unsigned, unsigned, uintptr_t>> sectors;  // warp, n, sector

void count_load(const void* address, size_t bytes) {
  const unsigned thread = now - stretch_start;
  if (bytes == 16) {
    sectors.emplace_back(thread / kWarpSize, loads[thread].vectors++,
                         reinterpret_cast<uintptr_t>(address) / 32);
  } else {
    loads[thread].scalar_bytes += bytes;
  }
}

// The calling thread's copy of this library's thread-local storage, which holds every `__shared__`.
Range find_shared_memory() {
  static thread_local Range storage;
  const auto visit = [](dl_phdr_info* library, size_t, void*) -> int {
    for (auto* part = library->dlpi_phdr; part < library->dlpi_phdr + library->dlpi_phnum; ++part) {
      const Range candidate = range(library->dlpi_tls_data, part->p_memsz);
      if (part->p_type == PT_TLS && candidate.contains(&storage)) storage = candidate;
    }
    return storage.bytes != 0;
  };
  if (storage.bytes == 0) dl_iterate_phdr(visit, nullptr);
  return storage;
}

Stamp next_stretch() {
  if (stretch_start > UINT32_MAX - 2 * kStretch) throw std::length_error("too much to emulate");
  return stretch_start += kStretch;
}

bool by_other_block(Stamp stamp) { return stamp >= launch_start && stamp < block_start; }

bool by_other_thread(Stamp stamp) { return stamp >= stretch_start && stamp != now; }

void note_reader(Cell& cell) {
  cell.reader = by_other_thread(cell.reader) ? stretch_start + kSeveralThreads : now;
}

void read_shared(Cell& cell) {
  if (cell.writer < block_start) fault("uninitialised read of shared memory");
  if (by_other_thread(cell.writer)) fault("race: read of what another thread wrote, no barrier");
  note_reader(cell);
}

void write_shared(Cell& cell) {
  if (by_other_thread(cell.writer)) fault("race: two threads write one place, no barrier");
  if (by_other_thread(cell.reader)) fault("race: write to what another thread read, no barrier");
  cell.writer = now;
}

void read_global(Cell& cell) {
  if (cell.writer == kReadOnly) return;
  if (cell.writer == kUndeclared) fault("out-of-bounds read");
  if (cell.writer == kUnwritten) fault("uninitialised read of global memory");
  if (by_other_block(cell.writer)) fault("race: read of what another block wrote");
  if (by_other_thread(cell.writer)) fault("race: read of what another thread wrote, no barrier");
  if (!by_other_block(cell.reader)) note_reader(cell);
}

void write_global(Cell& cell) {
  if (cell.writer == kUndeclared) fault("out-of-bounds write");
  if (cell.writer == kReadOnly) fault("write to an input");
  if (by_other_block(cell.writer)) fault("race: two blocks write one place");
  if (by_other_block(cell.reader)) fault("race: write to what another block read");
  write_shared(cell);
}

}  // namespace

void declare(const void* address, size_t bytes, Use use) {
  const Stamp state = use == Use::kInput ? kReadOnly : use == Use::kOutput ? kUnwritten : kFromHost;
  shadow.for_each(address, bytes, [state](Cell& cell) {
    cell.writer = cell.writer == kUndeclared || cell.writer == state ? state : kFromHost;
  });
}

void forget_all() {
  shadow.clear();
  stretch_start = kFromHost + 1;
}

bool is_written(const void* address, size_t bytes) {
  bool written = true;
  shadow.for_each(address, bytes, [&](Cell& cell) { written &= cell.writer > kFromHost; });
  return written;
}

const Traffic& traffic() { return moved; }

void begin_launch(const void* address, size_t bytes) {
  arguments = range(address, bytes);
  shared = find_shared_memory();
  moved = {};
  launch_start = next_stretch();
}

void begin_block() {
  block_start = next_stretch();
  loads.assign(kMaxThreads, {});
  sectors.clear();
}

void end_block() {
  std::sort(sectors.begin(), sectors.end());
  moved.sectors_read += std::unique(sectors.begin(), sectors.end()) - sectors.begin();
  for (const ThreadLoads& thread : loads) {
    moved.threads_reading += thread.vectors > 0;
    moved.most_scalar_read = std::max(moved.most_scalar_read, thread.scalar_bytes);
  }
}

void pass_barrier() { next_stretch(); }

void enter_thread(unsigned index, const void* address, size_t bytes) {
  stack = range(address, bytes);
  now = stretch_start + index;
}

bool in_kernel() { return stack.contains(__builtin_frame_address(0)); }

void check_read(const void* address, size_t bytes) {
  if (!in_kernel() || stack.contains(address) || arguments.contains(address)) return;
  if (shared.contains(address))
    return shadow.for_each(address, bytes, [](Cell& cell) { read_shared(cell); });
  bool is_shared_read = false;
  shadow.for_each(address, bytes, [&](Cell& cell) {
    read_global(cell);
    is_shared_read = cell.last_reader >= block_start && (now - cell.last_reader) % kStretch != 0;
    cell.last_reader = now;
  });
  count_load(address, bytes);
  if (!is_shared_read) (bytes == 16 ? moved.vector_read : moved.scalar_read) += bytes;
}

void check_write(const void* address, size_t bytes) {
  if (!in_kernel() || stack.contains(address)) return;
  if (shared.contains(address))
    return shadow.for_each(address, bytes, [](Cell& cell) { write_shared(cell); });
  (bytes == 16 ? moved.vector_written : moved.scalar_written) += bytes;
  shadow.for_each(address, bytes, [](Cell& cell) { write_global(cell); });
}

}  // namespace emulator::memory

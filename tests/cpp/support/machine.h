// What a job runs on: an instruction set, threads and scratch memory.
#pragma once

#include <cstdint>
#include <memory>
#include <vector>

#include "core/scratch.h"
#include "cpu/cpu.h"
#include "cpu/isa.h"

namespace complexnorm::cpu {

extern const InstructionSet kWide;

}  // namespace complexnorm::cpu

namespace complexnorm::test {

// Those that the processor supports, and kWide.
std::vector<const cpu::InstructionSet*> all_isas();

std::shared_ptr<void> allocate_from_heap(int64_t bytes);

// Its parallel_for starts that many threads, and counts its calls in parallel_regions().
cpu::ThreadPool thread_pool(int64_t threads);
int64_t parallel_regions();

struct Machine {
  const cpu::InstructionSet* isa = &cpu::kBaseline;
  int64_t threads = 1;
  ScratchGuard::Allocator allocator = allocate_from_heap;
  // Without the arena each block has its own allocation, whose bounds AddressSanitizer checks.
  ScratchGuard::Arena arena = ScratchGuard::Arena::kNone;

  template <class Job>
  void run(const Job& job) const {
    cpu::set_isa(*isa);
    ScratchGuard scratch(allocator, arena);
    cpu::run(job, thread_pool(threads), scratch);
  }
};

// Sets the scratch limit and resets the peak, and lifts the limit when it goes out of scope.
struct ScopedLimit {
  explicit ScopedLimit(int64_t bytes) {
    scratch_ledger().limit = bytes;
    scratch_ledger().peak = 0;
  }
  ~ScopedLimit() { scratch_ledger().limit = ScratchLedger::kNoLimit; }
};

}  // namespace complexnorm::test

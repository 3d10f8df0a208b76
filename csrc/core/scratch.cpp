#include "core/scratch.h"

#include <algorithm>
#include <stdexcept>
#include <string>
#include <utility>

namespace complexnorm {
namespace {

constexpr int64_t kAlignment = 16;
constexpr int64_t kArenaBytes = 64 << 10;

ScratchLedger own_ledger;
ScratchLedger* current_ledger = &own_ledger;

class ThreadArena {
 public:
  ThreadArena() { scratch_ledger().cached += kArenaBytes; }
  ~ThreadArena() { scratch_ledger().cached -= kArenaBytes; }
  std::byte* data() { return block_->bytes; }

 private:
  struct alignas(kAlignment) Block {
    std::byte bytes[kArenaBytes];
  };
  // On the heap, because thread-local storage would cost every thread of the process this much.
  const std::unique_ptr<Block> block_ = std::make_unique<Block>();
};

void record_use(int64_t bytes) {
  ScratchLedger& ledger = scratch_ledger();
  const int64_t in_use = ledger.in_use += bytes;
  int64_t peak = ledger.peak;
  while (peak < in_use && !ledger.peak.compare_exchange_weak(peak, in_use)) {
  }
}

}  // namespace

ScratchLedger& scratch_ledger() { return *current_ledger; }

void share_scratch_ledger(ScratchLedger& ledger) { current_ledger = &ledger; }

ScratchGuard::ScratchGuard(Allocator allocator, Arena arena)
    : allocator_(std::move(allocator)), limit_(scratch_ledger().limit) {
  if (arena == Arena::kThisThread) {
    thread_local ThreadArena thread_arena;
    arena_next_ = thread_arena.data();
    arena_left_ = kArenaBytes;
  }
}

ScratchGuard::~ScratchGuard() { scratch_ledger().in_use -= held_; }

int64_t ScratchGuard::how_many_fit(int64_t count, int64_t bytes_each) const {
  require_room(bytes_each);
  return bytes_each == 0 ? count : std::min(count, (limit_ - held_) / bytes_each);
}

void ScratchGuard::require_room(int64_t bytes) const {
  if (has_room(bytes)) return;
  throw std::runtime_error("complexnorm needs at least " + std::to_string(held_ + bytes) +
                           " bytes of scratch for this call, but the limit is " +
                           std::to_string(limit_) +
                           " bytes. Raise it with complexnorm.scratch.set_limit() or "
                           "COMPLEXNORM_SCRATCH_LIMIT.");
}

void* ScratchGuard::take_bytes(int64_t bytes) {
  if (bytes == 0) return nullptr;
  require_room(bytes);
  const int64_t padded = (bytes + kAlignment - 1) / kAlignment * kAlignment;
  void* memory;
  if (padded <= arena_left_) {
    memory = std::exchange(arena_next_, arena_next_ + padded);
    arena_left_ -= padded;
  } else {
    memory = allocations_.emplace_back(allocator_(bytes)).get();
  }
  held_ += bytes;
  record_use(bytes);
  return memory;
}

}  // namespace complexnorm

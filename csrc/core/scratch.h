// Temporary memory for one call, and the process-wide account of it.
#pragma once

#include <atomic>
#include <cstddef>
#include <cstdint>
#include <functional>
#include <limits>
#include <memory>
#include <vector>

namespace complexnorm {

struct ScratchLedger {
  static constexpr int64_t kNoLimit = std::numeric_limits<int64_t>::max();

  std::atomic<int64_t> in_use{0}, peak{0};
  std::atomic<int64_t> cached{0};        // kept in arenas between calls
  std::atomic<int64_t> limit{kNoLimit};  // for each call
};

ScratchLedger& scratch_ledger();

// Makes this binary keep its account in another's ledger. Call it before any kernel runs.
void share_scratch_ledger(ScratchLedger& ledger);

// Hands out uninitialised memory, and gives all of it back when it goes out of scope.
class ScratchGuard {
 public:
  // Returns memory that is aligned to 16 bytes and freed with its last owner.
  using Allocator = std::function<std::shared_ptr<void>(int64_t bytes)>;

  enum class Arena {
    kNone,
    kThisThread,  // try a small block of host memory first; one guard per thread may hold it
  };

  ScratchGuard(Allocator allocator, Arena arena);
  ScratchGuard(const ScratchGuard&) = delete;
  ScratchGuard& operator=(const ScratchGuard&) = delete;
  ~ScratchGuard();

  // Whether the limit leaves room for so many more bytes. The second throws if it does not.
  bool has_room(int64_t bytes) const { return bytes <= limit_ - held_; }
  void require_room(int64_t bytes) const;

  // How many of `count` units of work the limit leaves room for. Throws if that is none.
  int64_t how_many_fit(int64_t count, int64_t bytes_each) const;

  // Throws if this would exceed the limit.
  template <class T>
  T* take(int64_t count) {
    return static_cast<T*>(take_bytes(count * int64_t{sizeof(T)}));
  }

 private:
  void* take_bytes(int64_t bytes);

  Allocator allocator_;
  std::vector<std::shared_ptr<void>> allocations_;
  std::byte* arena_next_ = nullptr;
  int64_t arena_left_ = 0;
  int64_t held_ = 0;
  const int64_t limit_;
};

}  // namespace complexnorm

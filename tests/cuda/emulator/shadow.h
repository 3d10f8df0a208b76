// Bookkeeping for every two bytes of the address space, allocated a page at a time.
#pragma once

#include <algorithm>
#include <array>
#include <cstddef>
#include <cstdint>
#include <unordered_map>

namespace emulator {

template <class Cell>
class Shadow {
 public:
  // Calls `visit` on the cells that cover the bytes. A cell that nobody has set is Cell{}.
  template <class Visit>
  void for_each(const void* address, size_t bytes, Visit visit) {
    uintptr_t cell = reinterpret_cast<uintptr_t>(address) / kCellBytes;
    const uintptr_t end = (reinterpret_cast<uintptr_t>(address) + bytes + 1) / kCellBytes;
    while (cell < end) {
      const uintptr_t offset = cell % kPageCells;
      const uintptr_t count = std::min(end - cell, kPageCells - offset);
      std::for_each_n(page(cell / kPageCells).begin() + offset, count, visit);
      cell += count;
    }
  }

  void clear() {
    pages_.clear();
    recent_ = {};
  }

 private:
  static constexpr uintptr_t kCellBytes = 2, kPageCells = 512;
  using Page = std::array<Cell, kPageCells>;
  struct Recent {
    uintptr_t number;
    Page* page;
  };

  Page& page(uintptr_t number) {
    Recent& recent = recent_[number % recent_.size()];
    if (recent.number != number || !recent.page) recent = {number, &pages_[number]};
    return *recent.page;
  }

  std::unordered_map<uintptr_t, Page> pages_;
  std::array<Recent, 1024> recent_ = {};
};

}  // namespace emulator

#include "cpu/huge_pages.h"

#include <cstdint>
#include <cstdlib>
#include <cstring>

#ifdef __linux__
#include <sys/mman.h>
#endif

namespace complexnorm::cpu {
namespace {

constexpr uintptr_t kHugePage = 2 << 20;

bool huge_pages_allowed() {
  static const bool allowed = [] {
    const char* setting = std::getenv("COMPLEXNORM_HUGE_PAGES");
    return !setting || std::strcmp(setting, "0") != 0;
  }();
  return allowed;
}

// Covers only whole huge pages within the output. The advice stays with the addresses, so where the
// allocator keeps them, it also applies to whatever lies there next.
void advise([[maybe_unused]] void* data, [[maybe_unused]] uintptr_t bytes) {
#ifdef MADV_HUGEPAGE
  const uintptr_t address = reinterpret_cast<uintptr_t>(data);
  const uintptr_t begin = (address + kHugePage - 1) / kHugePage * kHugePage;
  const uintptr_t end = (address + bytes) / kHugePage * kHugePage;
  // Only a hint: where it fails, the pages stay small.
  madvise(reinterpret_cast<void*>(begin), end - begin, MADV_HUGEPAGE);
#endif
}

}  // namespace

void request_huge_pages(const Geometry& geometry, const View& output) {
  const int64_t scalars =
      (geometry.batches - 1) * output.batch_stride + (geometry.outer - 1) * output.outer_stride +
      (geometry.channels - 1) * output.channel_stride + geometry.inner * geometry.step();
  const int64_t bytes = scalars * size_of(geometry.dtype);
  if (bytes < int64_t{2 * kHugePage} || !huge_pages_allowed()) return;
  advise(output.re, bytes);
  if (!geometry.interleaved) advise(output.im, bytes);
}

}  // namespace complexnorm::cpu

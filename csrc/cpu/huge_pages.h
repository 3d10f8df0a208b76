#pragma once

#include "core/view.h"

namespace complexnorm::cpu {

// Asks Linux to back a large, fresh output with huge pages, unless COMPLEXNORM_HUGE_PAGES=0.
// Otherwise the first write to each 4 KiB page faults, which takes longer than the kernel does.
void request_huge_pages(const Geometry& geometry, const View& output);

}  // namespace complexnorm::cpu

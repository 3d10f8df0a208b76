// Cuts a call's cells into waves: as many at a time as the scratch limit allows.
#pragma once

#include <algorithm>
#include <cstdint>

#include "core/scratch.h"
#include "core/view.h"

namespace complexnorm {

// The channels [first, first + count) of some batches. They make up whole sets.
struct CellRange {
  int64_t first_batch, batches;
  int64_t first, count;

  CN_INLINE int64_t cells() const { return batches * count; }
  // A cell's index within the range.
  CN_INLINE int64_t place(int64_t batch, int64_t channel) const {
    return (batch - first_batch) * count + channel - first;
  }
};

// The first and largest wave. Throws if the limit has no room for one set.
inline CellRange largest_wave(const Geometry& geometry, int64_t bytes_per_cell, int64_t most_cells,
                              const ScratchGuard& scratch) {
  const int64_t members = geometry.set_channels;
  const int64_t sets = std::clamp<int64_t>(most_cells / members, 1, geometry.sets());
  const int64_t cells = members * scratch.how_many_fit(sets, members * bytes_per_cell);
  return {0, std::max<int64_t>(1, cells / geometry.channels), 0,
          std::min(cells, geometry.channels)};
}

// A channel's batches come in order and without a break, so that a sum over them can be carried
// from one wave to the next.
template <class Visit>
void for_each_wave(const Geometry& geometry, const CellRange& largest, Visit visit) {
  for (int64_t first = 0; first < geometry.channels; first += largest.count) {
    for (int64_t batch = 0; batch < geometry.batches; batch += largest.batches) {
      visit(CellRange{batch, std::min(largest.batches, geometry.batches - batch), first,
                      std::min(largest.count, geometry.channels - first)});
    }
  }
}

}  // namespace complexnorm

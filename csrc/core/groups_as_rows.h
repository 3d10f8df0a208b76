// A group norm as a job for the engine of rows. Each backend decides which shapes it runs that way,
// and maps the views, which are passed on unchanged.
#pragma once

#include <type_traits>

#include "core/jobs.h"

namespace complexnorm {

template <class Job>
bool may_run_as_rows(const Job& job) {
  if constexpr (std::is_same_v<Job, BackwardJob>) {
    if (!job.saved || job.saved_is_output) return false;
  }
  const bool is_group_norm = job.geometry.batches > 1 || job.geometry.set_channels > 1;
  return is_group_norm && !job.mode.correction;
}

inline int64_t groups_of(const Geometry& geometry) {
  return geometry.channels / geometry.set_channels;
}

// A row job counts rows and their samples.
inline Geometry as_rows(const Geometry& geometry) {
  const int64_t columns = geometry.set_channels * geometry.samples_per_cell();
  return {geometry.sets(), columns, 1, geometry.dtype, geometry.interleaved, false};
}

inline RowForwardJob as_rows(const ForwardJob& job) {
  return {as_rows(job.geometry), job.input, job.output, job.parameters,
          job.mode.statistic,    job.eps,   nullptr,    {job.statistics, groups_of(job.geometry)}};
}

inline RowBackwardJob as_rows(const BackwardJob& job) {
  return {as_rows(job.geometry),
          job.grad_output,
          job.saved,
          nullptr,
          job.parameters,
          job.mode.statistic,
          job.grad_input,
          job.gradients,
          {job.statistics, groups_of(job.geometry)}};
}

}  // namespace complexnorm

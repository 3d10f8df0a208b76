// The engine of rows, as it serves group norms whose cells are small.
#pragma once

#include "core/jobs.h"
#include "core/scratch.h"
#include "cpu/row_tiling.h"
#include "cpu/threads.h"

namespace complexnorm::cpu {

// Only for jobs that may_run_as_rows.
void run_as_rows(const ForwardJob&, const RowShape&, const ThreadPool&, ScratchGuard&);
void run_as_rows(const BackwardJob&, const RowShape&, const ThreadPool&, ScratchGuard&);

}  // namespace complexnorm::cpu

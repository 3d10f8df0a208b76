// The CPU backend. Results do not depend on the number of threads or on the scratch limit.
#pragma once

#include "core/jobs.h"
#include "core/mod_relu.h"
#include "core/scratch.h"
#include "cpu/threads.h"

namespace complexnorm::cpu {

void run(const MomentsJob& job, const ThreadPool& pool, ScratchGuard& scratch);
void run(const ForwardJob& job, const ThreadPool& pool, ScratchGuard& scratch);
void run(const BackwardJob& job, const ThreadPool& pool, ScratchGuard& scratch);
void run(const RowForwardJob& job, const ThreadPool& pool, ScratchGuard& scratch);
void run(const RowBackwardJob& job, const ThreadPool& pool, ScratchGuard& scratch);
void run(const ModReluForwardJob& job, const ThreadPool& pool, ScratchGuard& scratch);
void run(const ModReluBackwardJob& job, const ThreadPool& pool, ScratchGuard& scratch);
void run(const UpdateJob& job);
void run(const InvertibilityJob& job);

}  // namespace complexnorm::cpu

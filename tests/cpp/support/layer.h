// Turns a Problem into the jobs of cpu/cpu.h, as the binding does for tensors.
#pragma once

#include <vector>

#include "support/buffer.h"
#include "support/machine.h"
#include "support/problem.h"

namespace complexnorm::test {

// The memory of one step. It refers to the problem, which must outlive it.
class Layer {
 public:
  explicit Layer(const Problem& problem) : Layer(problem, 0, problem.shape.outer) {}
  // One rank's share of the batch.
  Layer(const Problem& problem, int64_t first_row, int64_t rows);

  MomentsJob moments_job(Moments* moments);
  ForwardJob forward_job();
  BackwardJob backward_job();

  // All that the jobs can write, under the names of Problem::truth. Throws if they wrote elsewhere.
  Results results();

 private:
  Parameters parameters() const;
  Buffer& output() { return problem_.settings.in_place ? input_ : output_; }

  const Problem& problem_;
  Buffer input_, output_, grad_output_, grad_input_;
  Results per_channel_;
};

// Forward and backward.
Results step(const Problem& problem, const Machine& machine);

// The same in the phases of a synchronised layer, with the batch cut into shares of `rows`.
Results synchronised_step(const Problem& problem, const Machine& machine,
                          const std::vector<int64_t>& rows);

}  // namespace complexnorm::test

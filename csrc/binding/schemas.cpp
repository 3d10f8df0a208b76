// Declares the public ops. Only the CPU binary may hold this: defining a namespace twice is fatal.
#include <torch/csrc/stable/library.h>

STABLE_TORCH_LIBRARY(complexnorm, m) {
  // Exported programs embed these two, so their schemas must not change.
  m.def(
      "batch_norm(Tensor[] input, Tensor? weight, Tensor? bias, Tensor? slope, "
      "float? negative_slope, Tensor? running_mean, Tensor? running_cov, float eps, bool whiten, "
      "int correction, int layout, int channel_dim) -> (Tensor[] output, Tensor statistics)");
  m.def(
      "batch_norm_backward(Tensor[] grad_output, Tensor[] input, Tensor statistics, "
      "Tensor? weight, Tensor? bias, Tensor? slope, float? negative_slope, bool[] output_mask, "
      "bool batch_statistics, bool whiten, int correction, int layout, int channel_dim) "
      "-> (Tensor[] grad_input, Tensor? grad_weight, Tensor? grad_bias, Tensor? grad_slope)");
}

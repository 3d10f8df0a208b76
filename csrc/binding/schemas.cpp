// Declares the ops. Only the CPU binary may hold this: defining a namespace twice is fatal.
#include <torch/csrc/stable/library.h>

STABLE_TORCH_LIBRARY(complexnorm, m) {
  // Public and functional. Exported programs embed these two, so their schemas must not change.
  m.def(
      "batch_norm(Tensor[] input, Tensor? weight, Tensor? bias, Tensor? slope, "
      "float? negative_slope, Tensor? running_mean, Tensor? running_cov, float eps, bool whiten, "
      "int correction, int layout, int channel_dim) -> (Tensor[] output, Tensor statistics)");
  m.def(
      "batch_norm_backward(Tensor[] grad_output, Tensor[] input, Tensor statistics, "
      "Tensor? weight, Tensor? bias, Tensor? slope, float? negative_slope, bool[] output_mask, "
      "bool batch_statistics, bool whiten, int correction, int layout, int channel_dim) "
      "-> (Tensor[] grad_input, Tensor? grad_weight, Tensor? grad_bias, Tensor? grad_slope)");

  // Private. They write into tensors that Python allocates, so that running out of memory raises
  // torch.OutOfMemoryError, whose type would not survive the stable ABI.
  m.def("_moments(Tensor[] input, Tensor(a!) moments, int layout, int channel_dim) -> ()");
  m.def(
      "_forward(Tensor[] input, Tensor(a!)[] output, Tensor(b!) statistics, Tensor? weight, "
      "Tensor? bias, Tensor? slope, float? negative_slope, Tensor(c!)? running_mean, "
      "Tensor(d!)? running_cov, Tensor(e!)? counter, Tensor? momentum_tensor, float momentum, "
      "int running_correction, float running_eps, Tensor? gathered, float eps, "
      "bool batch_statistics, bool whiten, int correction, int layout, int channel_dim) -> ()");
  m.def(
      "_backward(Tensor[] grad_output, Tensor[] saved, bool saved_is_output, Tensor statistics, "
      "Tensor? weight, Tensor? bias, Tensor? slope, float? negative_slope, Tensor? joined, "
      "Tensor(a!)[] grad_input, Tensor(b!)? grad_weight, Tensor(c!)? grad_bias, "
      "Tensor(d!)? grad_slope, Tensor(e!)? local, bool batch_statistics, bool whiten, "
      "int correction, int layout, int channel_dim) -> ()");
  m.def(
      "_invertible(Tensor[] input, Tensor(a!) flag, Tensor? weight, Tensor? bias, Tensor? slope, "
      "float? negative_slope, int layout, int channel_dim) -> ()");
}

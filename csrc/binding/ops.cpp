// The ops of schemas.cpp for any device: check the arguments, describe the job, launch it.
#include <cmath>
#include <memory>
#include <tuple>

#include "binding/activation.h"
#include "binding/device.h"
#include "binding/per_channel.h"
#include "binding/traversal.h"

namespace complexnorm::binding {
namespace {

constexpr Access kRead = Access::kRead, kWrite = Access::kWrite;

std::optional<Activation> maybe_activation(const char* name, const Parts& parts, Access access,
                                           const Activation& like) {
  if (parts.empty()) return std::nullopt;
  return Activation(name, parts, like.form, access, &like);
}

const Activation* address(const std::optional<Activation>& x) { return x ? &*x : nullptr; }

int checked_correction(const char* name, int64_t correction) {
  if (correction != 0 && correction != 1) reject(name, "be 0 or 1", std::to_string(correction));
  return int(correction);
}

// Some other libraries add no eps to running statistics that already contain it.
double checked_eps(double eps, bool batch_statistics) {
  if (!std::isfinite(eps) || eps < 0 || (eps == 0 && batch_statistics)) {
    reject("eps", "be positive", std::to_string(eps));
  }
  return eps;
}

// The writable element of a tensor that holds just one.
template <class T>
T* single(const char* name, const Tensor& tensor, ScalarType type, const Device& device) {
  if (tensor.scalar_type() != type || tensor.numel() != 1) {
    reject(name, "be one " + describe(type),
           describe(tensor.scalar_type()) + " " + describe(tensor.sizes()));
  }
  return static_cast<T*>(memory_of(name, tensor, device, kWrite));
}

void moments_into(const Parts& input, const Tensor& moments, int64_t layout, int64_t channel_dim) {
  const Activation x("input", input, {layout, channel_dim}, kRead);
  Moments* out = PerChannel(x.channels.size, x.device).records<Moments>("moments", moments, kWrite);
  const Traversal traversal({&x});
  launch(MomentsJob{traversal.geometry(), traversal.view(0), out}, x.device);
}

void forward_into(const Parts& input, const Parts& output, const Tensor& statistics,
                  const MaybeTensor& weight, const MaybeTensor& bias, const MaybeTensor& slope,
                  std::optional<double> negative_slope, const MaybeTensor& running_mean,
                  const MaybeTensor& running_cov, const MaybeTensor& counter,
                  const MaybeTensor& momentum_tensor, double momentum, int64_t running_correction,
                  double running_eps, const MaybeTensor& gathered, double eps,
                  bool batch_statistics, bool whiten, int64_t correction, int64_t layout,
                  int64_t channel_dim) {
  const Activation x("input", input, {layout, channel_dim}, kRead);
  const Activation y("output", output, x.form, kWrite, &x);
  const PerChannel state(x.channels.size, x.device);
  if (bool(running_mean) != bool(running_cov) || (!running_mean && !batch_statistics)) {
    reject("running_mean and running_cov", "both be given",
           running_mean ? "no running_cov" : "no running_mean");
  }
  const Access running_access = batch_statistics ? kWrite : kRead;

  ForwardJob job;
  job.parameters = state.parameters(weight, bias, slope, negative_slope);
  job.mode = {batch_statistics, whiten, checked_correction("correction", correction)};
  job.eps = checked_eps(eps, batch_statistics);
  job.running = {state.vectors("running_mean", running_mean, running_access),
                 state.matrices("running_cov", running_cov, running_access),
                 momentum,
                 PerChannel(1, x.device).scalars("momentum", momentum_tensor, kRead),
                 checked_correction("running_correction", running_correction),
                 running_eps,
                 counter
                     ? single<int64_t>("num_batches_tracked", *counter, ScalarType::Long, x.device)
                     : nullptr};
  job.ranks =
      gathered && gathered->dim() && x.channels.size ? gathered->size(0) / x.channels.size : 0;
  job.gathered = state.records<Moments>("gathered", gathered, kRead, job.ranks);
  job.statistics = state.records<Statistics>("statistics", statistics, kWrite);

  const Traversal traversal({&y, &x});
  job.geometry = traversal.geometry();
  job.output = traversal.view(0);
  job.input = traversal.view(1);
  launch(job, x.device);
  traversal.write_back();
}

void backward_into(const Parts& grad_output, const Parts& saved, bool saved_is_output,
                   const Tensor& statistics, const MaybeTensor& weight, const MaybeTensor& bias,
                   const MaybeTensor& slope, std::optional<double> negative_slope,
                   const MaybeTensor& joined, const Parts& grad_input,
                   const MaybeTensor& grad_weight, const MaybeTensor& grad_bias,
                   const MaybeTensor& grad_slope, const MaybeTensor& local, bool batch_statistics,
                   bool whiten, int64_t correction, int64_t layout, int64_t channel_dim) {
  const Activation g("grad_output", grad_output, {layout, channel_dim}, kRead);
  const auto x = maybe_activation("input", saved, kRead, g);
  const auto dx = maybe_activation("grad_input", grad_input, kWrite, g);
  const PerChannel state(g.channels.size, g.device);

  BackwardJob job;
  job.saved_is_output = saved_is_output;
  job.statistics = state.records<Statistics>("statistics", statistics, kRead);
  job.parameters = state.parameters(weight, bias, slope, negative_slope);
  job.mode = {batch_statistics, whiten, checked_correction("correction", correction)};
  job.joined = state.records<AffineGradients>("joined", joined, kRead);
  job.grad_weight = state.weights("grad_weight", grad_weight, kWrite);
  job.grad_bias = state.vectors("grad_bias", grad_bias, kWrite);
  job.grad_slope = state.scalars("grad_slope", grad_slope, kWrite);
  job.local = state.records<AffineGradients>("local", local, kWrite);

  const Traversal traversal({address(dx), address(x), &g});
  job.geometry = traversal.geometry();
  job.grad_input = traversal.view(0);
  job.saved = traversal.view(1);
  job.grad_output = traversal.view(2);
  if (!x && ((job.reduces() && job.read_by_reduce() != Saved::kNothing) ||
             (dx && job.read_by_apply() != Saved::kNothing))) {
    reject("input", "be given for these gradients", "an empty list");
  }
  launch(job, g.device);
  traversal.write_back();
}

void invertible_into(const Parts& input, const Tensor& flag, const MaybeTensor& weight,
                     const MaybeTensor& bias, const MaybeTensor& slope,
                     std::optional<double> negative_slope, int64_t layout, int64_t channel_dim) {
  const Activation x("input", input, {layout, channel_dim}, kRead);
  const PerChannel state(x.channels.size, x.device);
  launch(InvertibilityJob{x.channels.size, x.dtype,
                          state.parameters(weight, bias, slope, negative_slope),
                          single<bool>("flag", flag, ScalarType::Bool, x.device)},
         x.device);
}

Parts allocate_parts(const Parts& parts) {
  Parts fresh;
  for (const Tensor& part : parts) fresh.push_back(allocate_like(part));
  return fresh;
}

std::tuple<Parts, Tensor> batch_norm(const Parts& input, const MaybeTensor& weight,
                                     const MaybeTensor& bias, const MaybeTensor& slope,
                                     std::optional<double> negative_slope,
                                     const MaybeTensor& running_mean,
                                     const MaybeTensor& running_cov, double eps, bool whiten,
                                     int64_t correction, int64_t layout, int64_t channel_dim) {
  const int64_t channels = Activation("input", input, {layout, channel_dim}, kRead).channels.size;
  const Parts output = allocate_parts(input);
  const Tensor statistics = allocate({channels, sizeof(Statistics) / sizeof(double)},
                                     ScalarType::Double, input[0].device());
  const bool batch_statistics = !running_mean && !running_cov;
  forward_into(input, output, statistics, weight, bias, slope, negative_slope, running_mean,
               running_cov, /*counter=*/{}, /*momentum_tensor=*/{}, /*momentum=*/0,
               /*running_correction=*/0,
               /*running_eps=*/0, /*gathered=*/{}, eps, batch_statistics, whiten, correction,
               layout, channel_dim);
  return {output, statistics};
}

std::tuple<Parts, MaybeTensor, MaybeTensor, MaybeTensor> batch_norm_backward(
    const Parts& grad_output, const Parts& input, const Tensor& statistics,
    const MaybeTensor& weight, const MaybeTensor& bias, const MaybeTensor& slope,
    std::optional<double> negative_slope, const std::vector<bool>& output_mask,
    bool batch_statistics, bool whiten, int64_t correction, int64_t layout, int64_t channel_dim) {
  if (output_mask.size() != 4) {
    reject("output_mask", "have 4 entries", std::to_string(output_mask.size()));
  }
  const Activation g("grad_output", grad_output, {layout, channel_dim}, kRead);
  const auto wanted = [&](size_t index, const char* name, const MaybeTensor& parameter) {
    if (output_mask[index] && !parameter)
      reject(name, "be given, as its gradient is wanted", "None");
    return bool(output_mask[index]);
  };
  const Parts grad_input =
      output_mask[0] ? allocate_parts(input.empty() ? grad_output : input) : Parts{};
  MaybeTensor grad_weight, grad_bias, grad_slope;
  if (wanted(1, "weight", weight)) grad_weight = allocate_like(*weight);
  if (wanted(2, "bias", bias)) grad_bias = allocate_like(*bias);
  if (wanted(3, "slope", slope)) {
    grad_slope = allocate({g.channels.size}, ScalarType::Double, g.device);
  }
  backward_into(grad_output, input, /*saved_is_output=*/false, statistics, weight, bias, slope,
                negative_slope, /*joined=*/{}, grad_input, grad_weight, grad_bias, grad_slope,
                /*local=*/{}, batch_statistics, whiten, correction, layout, channel_dim);
  return {grad_input, grad_weight, grad_bias, grad_slope};
}

}  // namespace

void register_kernels(torch::stable::detail::StableLibrary& library) {
  library.impl("batch_norm", TORCH_BOX(&batch_norm));
  library.impl("batch_norm_backward", TORCH_BOX(&batch_norm_backward));
  library.impl("_moments", TORCH_BOX(&moments_into));
  library.impl("_forward", TORCH_BOX(&forward_into));
  library.impl("_backward", TORCH_BOX(&backward_into));
  library.impl("_invertible", TORCH_BOX(&invertible_into));
}

ScratchGuard::Allocator torch_allocator(const Device& device) {
  return [device](int64_t bytes) {
    const auto owner = std::make_shared<Tensor>(allocate({bytes}, ScalarType::Byte, device));
    return std::shared_ptr<void>(owner, owner->mutable_data_ptr());
  };
}

}  // namespace complexnorm::binding

// Whitens four samples whose parts correlate, and exits with 0 if the result is right.
#include <ATen/ATen.h>
#include <ATen/core/dispatch/Dispatcher.h>

#include <iostream>

int main() {
  using Maybe = const std::optional<at::Tensor>&;
  using BatchNorm = std::tuple<std::vector<at::Tensor>, at::Tensor>(
      at::TensorList input, Maybe weight, Maybe bias, Maybe slope,
      std::optional<double> negative_slope, Maybe running_mean, Maybe running_cov, double eps,
      bool whiten, int64_t correction, int64_t layout, int64_t channel_dim);
  const auto batch_norm = c10::Dispatcher::singleton()
                              .findSchemaOrThrow("complexnorm::batch_norm", "")
                              .typed<BatchNorm>();

  // The corners of a square are white already. x is a symmetric stretch of them, then a shift.
  const at::Tensor white = at::tensor({1.f, 1.f, 1.f, -1.f, -1.f, 1.f, -1.f, -1.f}).view({4, 1, 2});
  const at::Tensor stretch = at::tensor({3.f, 1.f, 1.f, 2.f}).view({2, 2});
  const at::Tensor x = at::view_as_complex(white.matmul(stretch) + 10);

  const auto [output, statistics] =
      batch_norm.call({x}, {}, {}, {}, {}, {}, {}, /*eps=*/1e-9, /*whiten=*/true, /*correction=*/0,
                      /*layout=*/0, /*channel_dim=*/1);
  std::cout << at::view_as_real(output[0]).squeeze() << '\n';
  return at::view_as_real(output[0]).allclose(white) ? 0 : 1;
}

// Reads torch's Python tensors through DLPack's exchange table, which costs no copy, no allocation
// and no unstable symbol of torch. The caller holds the GIL.
#pragma once

#include <Python.h>

#include <optional>

#include "binding/tensor.h"

namespace complexnorm::binding {

class DLPackReader {
 public:
  // `capsule` is torch.Tensor.__dlpack_c_exchange_api__. Throws if its version is not ours.
  explicit DLPackReader(PyObject* capsule);

  // Valid for as long as `tensor` is. If it has no dense memory, there is no result and a Python
  // error is set. Lazy conjugation and negation are not reported, so the caller must rule them out.
  std::optional<Tensor> read(PyObject* tensor) const;

 private:
  const void* table_;
};

}  // namespace complexnorm::binding

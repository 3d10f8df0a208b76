// complexnorm._cuda. Importing it registers the CUDA kernels, and needs neither card nor driver.
#include <pybind11/pybind11.h>

#include <string>

#include "binding/private_ops.h"
#include "core/scratch.h"
#include "cuda/cuda.h"

namespace py = pybind11;
using namespace complexnorm;

STABLE_TORCH_LIBRARY_IMPL(complexnorm, CUDA, m) { binding::implement_private_ops(m); }

PYBIND11_MODULE(_cuda, m, py::mod_gil_not_used()) {
  binding::define_shared_attributes(m);

  py::list architectures;
  for (const int number : cuda::architectures())
    architectures.append("sm_" + std::to_string(number));
  m.attr("architectures") = architectures;
  m.def("covers_current_device", cuda::covers_current_device);

  m.def("share_scratch_ledger", [](const py::capsule& ledger) {
    share_scratch_ledger(*ledger.get_pointer<ScratchLedger>());
  });
}

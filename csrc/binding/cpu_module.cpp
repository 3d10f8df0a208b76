// complexnorm._cpu. Importing it declares the public ops, and registers the CPU's kernels.
#include <pybind11/pybind11.h>

#include <string>

#include "binding/private_ops.h"
#include "core/scratch.h"
#include "cpu/isa.h"

namespace py = pybind11;
using namespace complexnorm;

STABLE_TORCH_LIBRARY_IMPL(complexnorm, CPU, m) { binding::implement_private_ops(m); }

PYBIND11_MODULE(_cpu, m, py::mod_gil_not_used()) {
  binding::define_shared_attributes(m);

  m.def("isa", [] { return cpu::current_isa().name; });
  m.def("limit_isa", [](const std::string& name) { cpu::set_isa(cpu::isa_at_most(name)); });
  m.attr("compiler") = __VERSION__;

  // A limit below zero means none.
  m.def("set_scratch_limit", [](int64_t bytes) {
    scratch_ledger().limit = bytes < 0 ? ScratchLedger::kNoLimit : bytes;
  });
  m.def("reset_scratch_peak", [] { scratch_ledger().peak = scratch_ledger().in_use.load(); });
  m.def("scratch_usage", [] {
    const ScratchLedger& ledger = scratch_ledger();
    return py::dict(py::arg("in_use") = ledger.in_use.load(), py::arg("peak") = ledger.peak.load(),
                    py::arg("cached") = ledger.cached.load());
  });
  // For the CUDA binary's share_scratch_ledger, so that the process has one account.
  m.attr("scratch_ledger") = py::capsule(&scratch_ledger());
}

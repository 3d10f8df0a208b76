#include "binding/dlpack.h"

#include <pybind11/pybind11.h>

// DLPack is a C interface with versions of its own, but torch keeps its copy of the header from
// code that targets the stable ABI. This file uses nothing else of torch.
#undef TORCH_TARGET_VERSION
#include <ATen/dlpack.h>

#include <stdexcept>

namespace complexnorm::binding {
namespace {

ElementType element_type(DLDataType type) {
  const auto of_bits = [](ElementType::Kind kind, int bits) -> ElementType {
    switch (bits) {
      case 16: return {kind, DType::kFloat16};
      case 32: return {kind, DType::kFloat32};
      case 64: return {kind, DType::kFloat64};
      default: return {ElementType::kOther};
    }
  };
  switch (type.code) {
    case kDLFloat: return of_bits(ElementType::kReal, type.bits);
    case kDLComplex: return of_bits(ElementType::kComplex, type.bits / 2);
    case kDLBfloat: return {ElementType::kReal, DType::kBFloat16};
    case kDLInt: return {type.bits == 64 ? ElementType::kInt64 : ElementType::kOther};
    case kDLBool: return {ElementType::kBool};
    default: return {ElementType::kOther};
  }
}

Device device_of(DLDevice device) {
  if (device.device_type == kDLCPU) return {Device::kCpu, 0};
  return {device.device_type == kDLCUDA ? Device::kCuda : Device::kOther, device.device_id};
}

// A tensor whose storage is freed, or that stands for zeros, has its offset for an address. Asking
// torch for the offset takes time, so that is done only where the address is low enough to be one.
bool lacks_storage(PyObject* tensor, uintptr_t address, int64_t element_bytes) {
  constexpr uintptr_t kLargestStorage = uintptr_t{1} << 40;
  if (address >= kLargestStorage) return false;
  const auto offset = pybind11::handle(tensor).attr("storage_offset")().cast<int64_t>();
  return address == uintptr_t(offset * element_bytes);
}

}  // namespace

DLPackReader::DLPackReader(PyObject* capsule) {
  // A torch with a later major version lists the earlier ones that it still offers.
  auto* header =
      static_cast<DLPackExchangeAPIHeader*>(PyCapsule_GetPointer(capsule, "dlpack_exchange_api"));
  while (header && header->version.major != DLPACK_MAJOR_VERSION) header = header->prev_api;
  if (!header)
    throw std::runtime_error("this torch lacks the DLPack version that it was built for");
  table_ = header;
}

std::optional<Tensor> DLPackReader::read(PyObject* tensor) const {
  DLTensor t;
  const auto& table = *static_cast<const DLPackExchangeAPI*>(table_);
  if (table.dltensor_from_py_object_no_sync(tensor, &t) != 0) return std::nullopt;
  const size_t ndim = t.ndim;
  const uintptr_t address = reinterpret_cast<uintptr_t>(t.data) + t.byte_offset;
  const bool has_data = t.data && !lacks_storage(tensor, address, t.dtype.bits / 8);
  return Tensor{has_data ? reinterpret_cast<void*>(address) : nullptr,
                {t.shape, ndim},
                {t.strides, ndim},
                element_type(t.dtype),
                device_of(t.device)};
}

}  // namespace complexnorm::binding

"""Finds the tensors in what modules take and return."""

from collections.abc import Mapping
from typing import Any

from torch import Tensor


def is_pair_object(value: Any) -> bool:
    """Whether it is like cplxmodule's Cplx, which is built from the tensors `real` and `imag`."""
    return not isinstance(value, (Tensor, Mapping)) and isinstance(
        getattr(value, "imag", None), Tensor
    )


def tensors_in(value: Any) -> list[Tensor]:
    if isinstance(value, Tensor):
        return [value]
    if is_pair_object(value):
        return [value.real, value.imag]
    if isinstance(value, Mapping):
        value = list(value.values())
    elif hasattr(type(value), "__dataclass_fields__"):
        value = [getattr(value, name) for name in value.__dataclass_fields__]
    if isinstance(value, (tuple, list)):
        return [tensor for item in value for tensor in tensors_in(item)]
    return []


def is_distributed(tensor: Tensor) -> bool:
    """Tell whether it is a DTensor, whose module takes too long to import for this question."""
    return type(tensor) is not Tensor and hasattr(type(tensor), "device_mesh")

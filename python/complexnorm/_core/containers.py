"""Finds the tensors in what modules take and return."""

from collections.abc import Callable
from typing import Any

from torch import Tensor


def is_pair_object(value: Any) -> bool:
    """Whether it is like cplxmodule's Cplx, which is built from the tensors `real` and `imag`."""
    return not isinstance(value, (Tensor, dict)) and isinstance(
        getattr(value, "imag", None), Tensor
    )


def tensors_in(value: Any) -> list[Tensor]:
    if isinstance(value, Tensor):
        return [value]
    if is_pair_object(value):
        return [value.real, value.imag]
    if isinstance(value, dict):
        value = list(value.values())
    elif hasattr(type(value), "__dataclass_fields__"):
        value = [getattr(value, name) for name in value.__dataclass_fields__]
    if isinstance(value, (tuple, list)):
        return [tensor for item in value for tensor in tensors_in(item)]
    return []


def map_tensors(value: Any, function: Callable[[Tensor], Any]) -> Any:
    """Visits them in the order of `tensors_in`. Containers of other types are left as they are."""
    if isinstance(value, Tensor):
        return function(value)
    if is_pair_object(value):
        return type(value)(function(value.real), function(value.imag))
    if type(value) is dict:
        return {key: map_tensors(item, function) for key, item in value.items()}
    if type(value) in (tuple, list):
        return type(value)(map_tensors(item, function) for item in value)
    return value

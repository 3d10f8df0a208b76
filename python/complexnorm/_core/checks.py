"""Checks single arguments, and words what is wrong with them."""

import math
import operator
from collections.abc import Iterable, Mapping, Sequence
from numbers import Real
from typing import Any

import torch
from torch import Tensor, nn

from .call import COMPLEX_OR_PAIR, HALVES, LAST
from .torch_private import is_traced, is_zero_tensor, under_mode

_LAYOUTS = {None: COMPLEX_OR_PAIR, "last": LAST, "halves": HALVES}
REAL_DTYPES = (torch.float32, torch.bfloat16, torch.float16, torch.float64)


def describe(value: object) -> str:
    if isinstance(value, Tensor):
        if value.is_nested or value.layout != torch.strided:
            return f"a {'nested' if value.is_nested else value.layout} tensor"
        return f"a {value.dtype} tensor of shape {tuple(value.shape)} on {value.device}"
    if isinstance(value, (tuple, list)):
        return f"({', '.join(describe(item) for item in value)})"
    return type(value).__name__


def check_layout(layout: str | None) -> int:
    if not (layout is None or isinstance(layout, str)) or layout not in _LAYOUTS:
        raise ValueError(f'layout must be None, "last" or "halves", got {layout!r}')
    return _LAYOUTS[layout]


def check_integer(name: str, value: int) -> int:
    if isinstance(value, bool) or not hasattr(value, "__index__"):
        raise TypeError(f"{name} must be an int, got {value!r}")
    return int(value)


def check_count(name: str, value: int) -> int:
    if check_integer(name, value) < 1:
        raise ValueError(f"{name} must be at least 1, got {value}")
    return int(value)


def check_groups(num_groups: int, channels: int) -> int:
    """Return the number of channels in a group."""
    if channels % check_count("num_groups", num_groups):
        raise ValueError(
            f"num_groups must divide the {channels} complex channels, got {num_groups}"
        )
    return channels // num_groups


def check_normalized_shape(shape: int | Sequence[int]) -> tuple[int, ...]:
    sizes = tuple(shape) if isinstance(shape, Iterable) else (shape,)
    if not sizes:
        raise ValueError(f"normalized_shape must have at least one axis, got {shape}")
    return tuple([check_count("normalized_shape", size) for size in sizes])


def check_eps(eps: float) -> float:
    if not isinstance(eps, (float, Real)):
        raise TypeError(f"eps must be a positive number, got {eps!r}")
    if not 0 < eps < math.inf:
        raise ValueError(f"eps must be positive and finite, got {eps}")
    return eps


def check_momentum(momentum: float | Tensor | None) -> None:
    if isinstance(momentum, (float, Real)):
        if not 0 <= momentum <= 1:
            raise ValueError(f"momentum must be between 0 and 1, got {momentum}")
    elif not isinstance(momentum, Tensor):
        raise TypeError(f"momentum must be a number or a 0-dim tensor, got {momentum!r}")
    elif momentum.ndim != 0 or not momentum.is_floating_point():
        raise ValueError(f"momentum must be a 0-dim floating tensor, got {describe(momentum)}")


def check_batch_axis(channel_dim: int) -> None:
    if channel_dim == 0:
        raise ValueError("channel_dim must not be the batch's axis, which is 0")


def check_can_freeze(has_statistics: bool) -> None:
    if not has_statistics:
        raise ValueError(
            "use_global_stats=True needs running statistics, got track_running_stats=False"
        )


def check_memory(name: str, tensors: Iterable[Tensor]) -> None:
    """Refuse freed storage, as the binding does. Some of torch's own ops crash on it."""
    if is_traced() or under_mode():
        return
    for t in tensors:
        if type(t) in (Tensor, nn.Parameter) and t.numel() and not is_zero_tensor(t):
            last = sum(map(operator.mul, t.shape, t.stride())) - sum(t.stride())
            if (t.storage_offset() + last) * t.element_size() >= t.untyped_storage().nbytes():
                raise ValueError(f"complexnorm: expected {name} to have memory, but it is gone")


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

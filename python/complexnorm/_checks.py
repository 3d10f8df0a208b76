"""Turns bad arguments into exceptions before anything changes."""

import math
from collections.abc import Sequence
from numbers import Real

import torch
from torch import Tensor

from ._call import COMPLEX_OR_PAIR, HALVES, LAST, Batch, Parameters, Parts

Input = Tensor | tuple[Tensor, Tensor]

_LAYOUTS = {None: COMPLEX_OR_PAIR, "last": LAST, "halves": HALVES}
_REAL_DTYPES = (torch.float32, torch.bfloat16, torch.float16, torch.float64)
_COMPLEX_DTYPES = (torch.complex64, torch.complex128, torch.complex32)
_FORMS = (
    'a complex tensor, a tuple (re, im), or a real tensor with layout="last" for (N, C, ..., 2) '
    'or layout="halves" for (N, 2C, ...)'
)


def check_layout(layout: str | None) -> int:
    if not (layout is None or isinstance(layout, str)) or layout not in _LAYOUTS:
        raise ValueError(f'layout must be None, "last" or "halves", got {layout!r}')
    return _LAYOUTS[layout]


def check_integer(name: str, value: object) -> None:
    if isinstance(value, bool) or not hasattr(value, "__index__"):
        raise TypeError(f"{name} must be an int, got {value!r}")


def check_eps(eps: float) -> None:
    if not isinstance(eps, (float, Real)):
        raise TypeError(f"eps must be a positive number, got {eps!r}")
    if not 0 < eps < math.inf:
        raise ValueError(f"eps must be positive and finite, got {eps}")


def check_momentum(momentum: float | Tensor | None) -> None:
    if isinstance(momentum, (float, Real)):
        if not 0 <= momentum <= 1:
            raise ValueError(f"momentum must be between 0 and 1, got {momentum}")
    elif not isinstance(momentum, Tensor):
        raise TypeError(f"momentum must be a number or a 0-dim tensor, got {momentum!r}")
    elif momentum.ndim != 0 or not momentum.is_floating_point():
        raise ValueError(f"momentum must be a 0-dim floating tensor, got {_describe(momentum)}")


def _describe(value: object) -> str:
    if isinstance(value, Tensor):
        return f"a {value.dtype} tensor of shape {tuple(value.shape)} on {value.device}"
    if isinstance(value, (tuple, list)):
        return f"({', '.join(_describe(item) for item in value)})"
    return type(value).__name__


def _check_pair(pair: Sequence[Tensor]) -> Parts:
    if len(pair) != 2 or not (isinstance(pair[0], Tensor) and isinstance(pair[1], Tensor)):
        raise TypeError(f"input must be {_FORMS}, got {_describe(pair)}")
    re, im = pair
    if re.dtype not in _REAL_DTYPES:
        raise TypeError(f"input's parts must be real floating tensors, got {_describe(pair)}")
    if re.shape != im.shape or re.dtype != im.dtype or re.device != im.device:
        raise ValueError(f"input's parts must share shape, dtype and device, got {_describe(pair)}")
    return re, im


def check_input(input: Input, layout: str | None, channel_dim: int) -> Batch:
    """Identify the input's form. `layout` concerns single real tensors only."""
    code = check_layout(layout)
    parts: Parts
    if isinstance(input, Tensor) and input.dtype in _COMPLEX_DTYPES:
        parts, code = (input,), COMPLEX_OR_PAIR
    elif isinstance(input, (tuple, list)):
        parts, code = _check_pair(input), COMPLEX_OR_PAIR
    elif not isinstance(input, Tensor) or input.dtype not in _REAL_DTYPES:
        raise TypeError(f"input must be {_FORMS}, got {_describe(input)}")
    elif code == COMPLEX_OR_PAIR:
        raise ValueError(f"input must be {_FORMS}, got {_describe(input)} and no layout")
    else:
        parts = (input,)

    shape = list(parts[0].shape)
    if code == LAST and (not shape or shape.pop() != 2):
        raise ValueError(
            f'input must end in an axis of 2 for layout="last", got {_describe(input)}'
        )
    rank = len(shape)
    if rank < 2:
        raise ValueError(f"input must have a batch and a channel axis, got {_describe(input)}")
    if not -rank <= channel_dim < rank:
        raise ValueError(f"channel_dim must be one of the input's {rank} axes, got {channel_dim}")
    channels = shape.pop(channel_dim)
    if code == HALVES:
        if channels % 2:
            raise ValueError(f'input must have 2C channels for layout="halves", got {channels}')
        channels //= 2
    return Batch(parts, code, channel_dim % rank, rank, channels, math.prod(shape))


def check_state(
    batch: Batch, parameters: Parameters, running_mean: Tensor | None, running_cov: Tensor | None
) -> None:
    """Check the tensors that go with a batch, where each is present."""
    c, device = batch.channels, batch.parts[0].device
    expectations: list[tuple[str, Tensor | None, list[tuple[int, ...]]]] = [
        ("running_mean", running_mean, [(c, 2)]),
        ("running_cov", running_cov, [(c, 2, 2)]),
        ("weight", parameters.weight, [(c, 2, 2), (c, 2)]),
        ("bias", parameters.bias, [(c, 2)]),
        ("negative_slope", parameters.slope, [(c,), (1,), ()]),
    ]
    for name, tensor, shapes in expectations:
        if tensor is None:
            continue
        if not isinstance(tensor, Tensor) or tensor.dtype not in _REAL_DTYPES:
            raise TypeError(f"{name} must be a real floating tensor, got {_describe(tensor)}")
        if tuple(tensor.shape) not in shapes or tensor.device != device:
            raise ValueError(
                f"{name} must have shape {' or '.join(map(str, shapes))} and be on {device} to "
                f"match the input's {c} channels, got {_describe(tensor)}"
            )

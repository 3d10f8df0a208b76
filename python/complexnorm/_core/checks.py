"""Turns bad arguments into exceptions before anything changes."""

import math
from collections.abc import Iterable, Sequence
from numbers import Real

import torch
from torch import Tensor

from .call import COMPLEX_OR_PAIR, HALVES, LAST, Call, channels_of
from .packing import NATIVE, Packings, Tensors

Input = Tensor | tuple[Tensor, Tensor]

_LAYOUTS = {None: COMPLEX_OR_PAIR, "last": LAST, "halves": HALVES}
_REAL_DTYPES = (torch.float32, torch.bfloat16, torch.float16, torch.float64)
_COMPLEX_DTYPES = (torch.complex64, torch.complex128, torch.complex32)
_FORMS = (
    'a complex tensor, a tuple (re, im), or a real tensor with layout="last" for (..., 2) or '
    'layout="halves" for twice the channels'
)


def as_input(tensors: Tensors) -> Input:
    """The way back from `check_form`."""
    return tensors[0] if len(tensors) == 1 else (tensors[0], tensors[1])


def is_distributed(tensor: Tensor) -> bool:
    """Whether it is a DTensor, whose module takes too long to import just for this question."""
    return hasattr(type(tensor), "device_mesh")


def check_layout(layout: str | None) -> int:
    if not (layout is None or isinstance(layout, str)) or layout not in _LAYOUTS:
        raise ValueError(f'layout must be None, "last" or "halves", got {layout!r}')
    return _LAYOUTS[layout]


def check_integer(name: str, value: object) -> None:
    if isinstance(value, bool) or not hasattr(value, "__index__"):
        raise TypeError(f"{name} must be an int, got {value!r}")


def check_count(name: str, value: int) -> int:
    check_integer(name, value)
    if value < 1:
        raise ValueError(f"{name} must be at least 1, got {value}")
    return int(value)


def check_groups(num_groups: int, channels: int) -> int:
    """Returns the number of channels in a group."""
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
        raise ValueError(f"momentum must be a 0-dim floating tensor, got {_describe(momentum)}")


def _describe(value: object) -> str:
    if isinstance(value, Tensor):
        if value.is_nested or value.layout != torch.strided:
            return f"a {'nested' if value.is_nested else value.layout} tensor"
        return f"a {value.dtype} tensor of shape {tuple(value.shape)} on {value.device}"
    if isinstance(value, (tuple, list)):
        return f"({', '.join(_describe(item) for item in value)})"
    return type(value).__name__


def _check_pair(pair: Sequence[Tensor]) -> Tensors:
    if len(pair) != 2 or not (isinstance(pair[0], Tensor) and isinstance(pair[1], Tensor)):
        raise TypeError(f"input must be {_FORMS}, got {_describe(pair)}")
    re, im = pair
    if re.is_nested or im.is_nested:
        raise TypeError(f"input must be dense, got {_describe(pair)}")
    if re.dtype not in _REAL_DTYPES:
        raise TypeError(f"input's parts must be real floating tensors, got {_describe(pair)}")
    if re.shape != im.shape or re.dtype != im.dtype or re.device != im.device:
        raise ValueError(f"input's parts must share shape, dtype and device, got {_describe(pair)}")
    return re, im


def check_form(input: Input, layout: str | None) -> tuple[Tensors, int, int]:
    """Returns the input's tensors, its layout's number and its number of complex axes.

    `layout` concerns single real tensors only.
    """
    code = COMPLEX_OR_PAIR if layout is None else check_layout(layout)
    tensors: Tensors
    if not isinstance(input, Tensor):
        if not isinstance(input, (tuple, list)):
            raise TypeError(f"input must be {_FORMS}, got {_describe(input)}")
        tensors, code = _check_pair(input), COMPLEX_OR_PAIR
    elif input.is_nested:
        raise TypeError(f"input must be dense, got {_describe(input)}")
    elif input.dtype in _COMPLEX_DTYPES:
        tensors, code = (input,), COMPLEX_OR_PAIR
    elif input.dtype not in _REAL_DTYPES:
        raise TypeError(f"input must be {_FORMS}, got {_describe(input)}")
    elif code == COMPLEX_OR_PAIR:
        raise ValueError(f"input must be {_FORMS}, got {_describe(input)} and no layout")
    else:
        tensors = (input,)

    x = tensors[0]
    if code != LAST:
        return tensors, code, x.ndim
    if x.ndim == 0 or x.shape[-1] != 2:
        raise ValueError(f'input must end in an axis of 2 for layout="last", got {_describe(x)}')
    return tensors, code, x.ndim - 1


def check_channels(
    input: Tensors,
    layout: int,
    ndim: int,
    channel_dim: int,
    expected: int | None = None,
    name: str = "",
) -> int:
    """Takes what `check_form` returns, and returns the number of complex channels.

    `name` is that of the argument which gave the `expected` number.
    """
    x = input[0]
    if ndim < 2:
        raise ValueError(f"input must have a batch and a channel axis, got {_describe(x)}")
    if not -ndim <= channel_dim < ndim:
        raise ValueError(f"channel_dim must be one of the input's {ndim} axes, got {channel_dim}")
    channels = x.shape[channel_dim % ndim]
    if layout == HALVES:
        if channels % 2:
            raise ValueError(f'input must have 2C channels for layout="halves", got {channels}')
        channels //= 2
    if expected is not None and channels != expected:
        raise ValueError(
            f"input must have {name and name + '='}{expected} complex channels on axis "
            f"{channel_dim}, got {channels} in shape {tuple(x.shape)}"
        )
    return channels


def check_ndim(ndim: int, allowed: Sequence[int]) -> None:
    if ndim not in allowed:
        expected = " or ".join(f"{each}D" for each in allowed)
        raise ValueError(f"expected {expected} complex input (got {ndim}D input)")


def check_dense(input: Tensors) -> None:
    for tensor in input:
        if tensor.layout != torch.strided:
            raise TypeError(f"input must be dense, got {_describe(tensor)}")


def check_tensors(call: Call) -> None:
    """Check what the functions above do not. The kernels' binding makes the same checks, faster."""
    check_dense(call.input)
    if any(map(is_distributed, call.input)):
        raise TypeError(
            "input must be an ordinary tensor, got a DTensor. Call the layer on input.to_local(), "
            "and if that is a share of the batch, use complexnorm.convert_sync_batchnorm(model)."
        )
    c, device = channels_of(call.input, call.settings), call.input[0].device
    packings = call.packings or Packings()
    expectations: list[tuple[str, Tensors, int, list[tuple[int, ...]]]] = [
        ("running_mean", call.running_mean, packings.running_mean, [(c, 2)]),
        ("running_cov", call.running_cov, packings.running_cov, [(c, 2, 2)]),
        ("weight", call.weight, packings.weight, [(c, 2, 2), (c, 2), (c,)]),
        ("bias", call.bias, packings.bias, [(c, 2)]),
        ("negative_slope", call.slope, NATIVE, [(c,), (1,), ()]),
    ]
    for name, tensors, packing, shapes in expectations:
        for tensor in tensors:
            if not isinstance(tensor, Tensor) or tensor.is_nested or tensor.layout != torch.strided:
                raise TypeError(f"{name} must be a dense tensor, got {_describe(tensor)}")
            if is_distributed(tensor):
                raise TypeError(
                    f"{name} must be an ordinary tensor, got a DTensor. Leave the layer out of "
                    "tensor parallelism, and under FSDP call it within the sharded model's forward."
                )
            if tensor.device != device:
                raise ValueError(
                    f"{name} must be on {device} like the input, got {_describe(tensor)}"
                )
            if packing != NATIVE:  # a drop-in's state, whose shapes it has set itself
                continue
            if tensor.dtype not in _REAL_DTYPES:
                raise TypeError(f"{name} must be a real floating tensor, got {_describe(tensor)}")
            if not any(tensor.shape == shape for shape in shapes):
                raise ValueError(
                    f"{name} must have shape {' or '.join(map(str, shapes))} to match the input's "
                    f"{c} channels, got {_describe(tensor)}"
                )
    for counter in call.update.counters if call.update else ():
        if counter.device != device:
            raise ValueError(
                f"num_batches_tracked must be on {device} like the input, got {_describe(counter)}"
            )

"""Takes the arguments of each call style to an input form of ours, and the result back."""

from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor

from .._core.containers import is_pair_object

Normalize = Callable[[Any, str | None], Any]  # given the input and its layout

STACKED_ALONG = {"axis 0": 0, "axis 1": 1, "axis 2": 2}
HALVES_ALONG = {"batch halves": 0, "channel halves": 1}


def bind(layer: Any, args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> tuple[Any, ...]:
    names = layer._arguments
    rest = names[len(args) :]
    if len(args) > len(names) or set(kwargs) != set(rest):
        raise TypeError(
            f"this {layer._library} drop-in is called as layer({', '.join(names)}), "
            f"got {len(args)} positional arguments and the keywords {list(kwargs)}"
        )
    return (*args, *[kwargs[name] for name in rest])


def call_in_style(layer: Any, args: tuple[Any, ...], normalize: Normalize) -> Any:
    """The arguments may be proxies of torch.fx, which are neither tensors nor tuples."""
    style = layer._form
    if style == "pair":
        return normalize(args, None)
    (input,) = args
    if style == "object" and is_pair_object(input):
        return type(input)(*normalize((input.real, input.imag), None))
    if style in ("complex", "object"):
        if isinstance(input, Tensor) and not input.is_complex():
            raise TypeError(f"{layer._arguments[0]} must be complex, got a {input.dtype} tensor")
        return normalize(input, None)
    if style in ("list", "tuple"):
        re, im = input
        output = normalize((re, im), None)
        return list(output) if style == "list" else output
    if style in STACKED_ALONG:
        return _stacked(input, STACKED_ALONG[style], normalize)
    if style in HALVES_ALONG:
        axis = HALVES_ALONG[style]
        # With an expanded input, joining the output's halves might take a copy.
        if isinstance(input, Tensor) and 0 in input.stride():
            input = input.contiguous()
        return _stacked(input.unflatten(axis, (2, -1)), axis, normalize).flatten(axis, axis + 1)
    if _has_halves_elsewhere(input, layer.complex_axis):
        halves = input.tensor_split(2, layer.complex_axis)
        pair = tuple(halves[k].clone() if layer.inplace else halves[k] for k in range(2))
        output = torch.cat(normalize(pair, None), layer.complex_axis)
        return input.copy_(output) if layer.inplace else output
    return normalize(input, style)  # "last" and "halves" are layouts too


def _stacked(input: Tensor, axis: int, normalize: Normalize) -> Any:
    """The kernels take any strides and keep them, so neither move copies."""
    return normalize(input.movedim(axis, -1), "last").movedim(-1, axis)


def _has_halves_elsewhere(input: Any, axis: int | None) -> bool:
    """Whether they lie on another axis than the channels'."""
    if axis is None or axis == 1 or isinstance(input, (tuple, list)):
        return False
    return not isinstance(input, Tensor) or not (input.is_complex() or axis == 1 - input.ndim)

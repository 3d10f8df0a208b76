"""Takes the four input forms apart, checks them, and puts results together in the same form."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.jit import is_scripting  # type: ignore[attr-defined]

from .call import COMPLEX_OR_PAIR, HALVES, LAST, Form, channels_of, count_samples
from .checks import REAL_DTYPES, check_memory, describe
from .packing import Tensors
from .torch_private import is_traced, under_onnx_export

Input = Tensor | tuple[Tensor, Tensor]

_COMPLEX_DTYPES = (torch.complex64, torch.complex128, torch.complex32)
_FORMS = (
    'a complex tensor, a tuple (re, im), or a real tensor with layout="last" for (..., 2) or '
    'layout="halves" for twice the channels'
)


def as_input(tensors: Tensors) -> Input:
    return tensors[0] if len(tensors) == 1 else (tensors[0], tensors[1])


def shaped_like(output: Tensors, input: Input, form: Form) -> Input:
    """Give a result the form and the shape of the input, whose rows `check_input` may flatten."""
    x = input if isinstance(input, Tensor) else input[0]
    is_flattened = form.row is not None and (len(form.row) > 1 or output[0].ndim != x.ndim)
    return as_input(tuple([y.reshape_as(x) for y in output]) if is_flattened else output)


def check_parts(input: Input, layout: int) -> tuple[Tensors, int, int]:
    """Return the input's tensors, their layout and their number of complex axes.

    The given `layout` concerns single real tensors only.
    """
    is_pair = isinstance(input, (tuple, list)) and len(input) == 2
    parts: tuple[Any, ...] = tuple(input) if is_pair else (input,)
    for part in parts:
        if not isinstance(part, Tensor):
            raise TypeError(f"input must be {_FORMS}, got {describe(input)}")
        if part.is_nested or part.layout != torch.strided:
            raise TypeError(f"input must be dense, got {describe(input)}")
    x, other = parts[0], parts[-1]
    if is_pair and x.dtype not in REAL_DTYPES:
        raise TypeError(f"input's parts must be real floating tensors, got {describe(input)}")
    if is_pair and (x.shape != other.shape or x.dtype != other.dtype or x.device != other.device):
        raise ValueError(f"input's parts must share shape, dtype and device, got {describe(input)}")
    if is_pair or x.dtype in _COMPLEX_DTYPES:
        return parts, COMPLEX_OR_PAIR, x.ndim
    if x.is_complex():
        raise TypeError(
            f"input has no kernels in {x.dtype}. Pass its parts, as a tuple or with a layout."
        )
    if x.dtype not in REAL_DTYPES:
        raise TypeError(f"input must be {_FORMS}, got {describe(x)}")
    if layout == COMPLEX_OR_PAIR:
        raise ValueError(f"input must be {_FORMS}, got {describe(x)} and no layout")
    if layout == LAST and (x.ndim == 0 or x.shape[-1] != 2):
        raise ValueError(f'input must end in an axis of 2 for layout="last", got {describe(x)}')
    return parts, layout, x.ndim - (layout == LAST)


def check_input(input: Input, form: Form, name: str = "") -> tuple[Tensors, Form]:
    """Hold the input to `form`. Return its tensors, with one axis of channels, and their form.

    `name` is that of the argument which gave the number of channels.
    """
    parts, layout, ndim = check_parts(input, form.layout)
    check_memory("input", parts)
    if form.row is not None:
        return _as_rows(parts, layout, ndim, form.row, form.keeps_strides)
    check_ndim(ndim, form.ndims)
    if ndim < 2:
        raise ValueError(f"input must have a batch and a channel axis, got {describe(parts[0])}")
    if not -ndim <= form.channel_dim < ndim:
        raise ValueError(
            f"channel_dim must be one of the input's {ndim} axes, got {form.channel_dim}"
        )
    found = Form(layout, form.channel_dim % ndim)
    check_channels(parts, found, form.channels, name)
    return parts, found


def check_ndim(ndim: int, allowed: Sequence[int] | None) -> None:
    if allowed is not None and ndim not in allowed:
        expected = " or ".join(f"{each}D" for each in allowed)
        raise ValueError(f"expected {expected} complex input (got {ndim}D input)")


def check_channels(parts: Tensors, form: Form, expected: int | None, name: str = "") -> None:
    shape, axis = parts[0].shape, form.channel_dim
    if form.layout == HALVES and shape[axis] % 2:
        raise ValueError(f'input must have 2C channels for layout="halves", got {shape[axis]}')
    if expected is not None and channels_of(parts, form) != expected:
        hint = (
            f". As halves, {expected} take a size of {2 * expected}"
            if form.layout == HALVES
            else ""
        )
        raise ValueError(
            f"input must have {name and name + '='}{expected} complex channels on axis "
            f"{axis}, got {channels_of(parts, form)} in shape {tuple(shape)}{hint}"
        )


def check_group_sizes(parts: Tensors, layout: int, num_groups: int) -> None:
    """Refuse one value in each group if the batch has one entry, as torch does."""
    if count_samples(parts, layout) == num_groups:
        raise ValueError(
            f"Expected more than 1 value per group, got input of shape {tuple(parts[0].shape)}"
        )


def check_row(x: Tensor, layout: int, row: tuple[int, ...]) -> None:
    expected = (*row, 2) if layout == LAST else row
    if layout == HALVES:
        expected = (2 * row[0], *row[1:])
    if x.shape[-len(expected) :] != expected:
        raise ValueError(
            f"input must end in the axes {expected} for normalized_shape={row}, got shape "
            f"{tuple(x.shape)}"
        )


def _as_rows(
    parts: Tensors, layout: int, ndim: int, row: tuple[int, ...], keeps_strides: bool
) -> tuple[Tensors, Form]:
    check_row(parts[0], layout, row)
    # The result takes the input's strides, and should be contiguous as torch's is.
    if not (keeps_strides and layout == LAST and parts[0].stride(-2) == 1):
        parts = tuple([part.contiguous() for part in parts])
    first = ndim - len(row)
    if first > 0 and len(row) == 1:
        return parts, Form(layout, first)
    rows = tuple([part.flatten(first, ndim - 1).unsqueeze(0) for part in parts])
    return rows, Form(layout, first + 1)


def split_parts(parts: Tensors, form: Form) -> tuple[Tensor, Tensor]:
    x = parts[0]
    if len(parts) == 2:
        return x, parts[1]
    if form.layout == HALVES:
        half = x.shape[form.channel_dim] // 2
        return x.narrow(form.channel_dim, 0, half), x.narrow(form.channel_dim, half, half)
    if form.layout != LAST:
        x = torch.view_as_real(x.resolve_conj())
    return x[..., 0], x[..., 1]


def split_axis(x: Tensor, axis: int, sizes: list[int]) -> Tensor:
    """As `unflatten`, after which the TorchScript exporter to ONNX takes every size for fixed."""
    # TorchScript skips what follows only if this test stands alone.
    if not is_scripting():  # noqa: SIM102
        if under_onnx_export():
            return x.view(x.shape[:axis] + tuple(sizes) + x.shape[axis:][1:])
    return torch.unflatten(x, axis, sizes)


def parts_first(parts: Tensors, form: Form) -> Tensor:
    """The real (2, ...) of the complex shape: a view, unless it comes from a pair."""
    x = parts[0]
    if len(parts) == 2:
        return torch.stack(parts)
    # The backward of the views below fails on the strides of an empty gradient.
    if x.is_complex() and not is_traced() and x.numel() == 0:
        return torch.stack(split_parts(parts, form))
    if form.layout == HALVES:
        axis = form.channel_dim
        return split_axis(x, axis, [2, x.shape[axis] // 2]).movedim(axis, 0)
    x = x if form.layout == LAST else torch.view_as_real(x.resolve_conj())
    return x.movedim(x.ndim - 1, 0)


def join_parts(pair: tuple[Tensor, Tensor], like: Tensors, form: Form) -> Tensors:
    if len(like) == 2:
        return pair
    if form.layout == HALVES:
        return (in_memory_format(torch.cat(pair, form.channel_dim), like[0]),)
    if form.layout == LAST:
        return (in_memory_format(torch.stack(pair, -1), like[0]),)
    return (torch.complex(*pair),)


def in_memory_format(x: Tensor, like: Tensor) -> Tensor:
    """Undo the reordering of cat and stack. Tracers and transforms choose their own strides."""
    return x if is_traced() or x.stride() == like.stride() else torch.empty_like(like).copy_(x)

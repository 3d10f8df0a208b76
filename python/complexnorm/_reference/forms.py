"""Converts between the four input forms and (re, im)."""

import torch
from torch import Tensor

from .._core.call import HALVES, LAST, Form
from .._core.packing import Tensors
from .._core.torch_private import is_traced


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
    shape = list(x.shape)
    return x.view(shape[:axis] + sizes + shape[axis + 1 :])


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

"""Converts between the four input forms and (re, im)."""

import torch
from torch import Tensor

from .._core.call import HALVES, LAST, Settings
from .._core.packing import Tensors
from .._core.torch_private import is_jit_tracing, under_func_transform


def split_parts(parts: Tensors, settings: Settings) -> tuple[Tensor, Tensor]:
    x = parts[0]
    if len(parts) == 2:
        return x, parts[1]
    if settings.layout == HALVES:
        half = x.shape[settings.channel_dim] // 2
        return x.narrow(settings.channel_dim, 0, half), x.narrow(settings.channel_dim, half, half)
    if settings.layout != LAST:
        x = torch.view_as_real(x.resolve_conj())
    return x[..., 0], x[..., 1]


def join_parts(pair: tuple[Tensor, Tensor], like: Tensors, settings: Settings) -> Tensors:
    if len(like) == 2:
        return pair
    if settings.layout == HALVES:
        return (_in_memory_format(torch.cat(pair, settings.channel_dim), like[0]),)
    if settings.layout == LAST:
        return (_in_memory_format(torch.stack(pair, -1), like[0]),)
    return (torch.complex(*pair),)


def along_channels(values: Tensor, part: Tensor, settings: Settings) -> Tensor:
    """One value for each channel, or one for all, in the shape that broadcasts over `part`."""
    return values.reshape([-1 if axis == settings.channel_dim else 1 for axis in range(part.ndim)])


def _in_memory_format(x: Tensor, like: Tensor) -> Tensor:
    """Undo the reordering of cat and stack. Tracers and transforms choose their own strides."""
    if torch.compiler.is_compiling() or is_jit_tracing() or under_func_transform():
        return x
    return x if x.stride() == like.stride() else torch.empty_like(like).copy_(x)

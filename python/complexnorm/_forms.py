"""Converts between the four input forms and (re, im), for the reference."""

import torch
from torch import Tensor

from ._call import HALVES, LAST, Mode, Parts
from ._torch_private import is_jit_tracing, under_func_transform


def split_parts(parts: Parts, mode: Mode) -> tuple[Tensor, Tensor]:
    x = parts[0]
    if len(parts) == 2:
        return x, parts[1]
    if mode.layout == HALVES:
        half = x.shape[mode.channel_dim] // 2
        return x.narrow(mode.channel_dim, 0, half), x.narrow(mode.channel_dim, half, half)
    if mode.layout != LAST:
        x = torch.view_as_real(x.resolve_conj())
    return x[..., 0], x[..., 1]


def join_parts(pair: tuple[Tensor, Tensor], like: Parts, mode: Mode) -> Parts:
    if len(like) == 2:
        return pair
    if mode.layout == HALVES:
        return (_in_memory_format(torch.cat(pair, mode.channel_dim), like[0]),)
    if mode.layout == LAST:
        return (_in_memory_format(torch.stack(pair, -1), like[0]),)
    return (torch.complex(*pair),)


def _in_memory_format(x: Tensor, like: Tensor) -> Tensor:
    """Undo the reordering of cat and stack. Tracers and transforms choose their own strides."""
    if torch.compiler.is_compiling() or is_jit_tracing() or under_func_transform():
        return x
    return x if x.stride() == like.stride() else torch.empty_like(like).copy_(x)

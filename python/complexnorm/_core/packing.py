"""The ways in which layers store a vector or a matrix for each channel.

The kernels read all of them where they lie. The functions here serve the reference.
"""

from enum import IntEnum
from typing import NamedTuple

import torch
from torch import Tensor

Tensors = tuple[Tensor, ...]  # that together hold one argument; none if it is absent


class Packing(IntEnum):
    """csrc/binding/per_channel.h has the same numbers."""

    NATIVE = 0  # (C, 2) or (C, 2, 2)
    TRANSPOSED = 1  # (2, C) or (2, 2, C)
    SEPARATE = 2  # tensors of shape (C,): re and im, or the entries rr, ri and ii
    COLUMNS = 3  # (C, 3): the entries rr, ii and ri
    HALVES = 4  # (2C,): all re, then all im
    COMPLEX = 5  # complex (C,)


class Packings(NamedTuple):
    weight: int = Packing.NATIVE
    bias: int = Packing.NATIVE
    running_mean: int = Packing.NATIVE
    running_cov: int = Packing.NATIVE


NATIVE = Packings()


def unpack(stored: Tensors, packing: int) -> Tensor:
    """Return (C, 2, 2) for a matrix, and (C, 2) for a vector or a diagonal."""
    first = stored[0]
    if packing == Packing.NATIVE:
        return first
    if packing == Packing.TRANSPOSED:
        return first.movedim(-1, 0)
    if packing == Packing.HALVES:
        return first.view(2, -1).t()
    if packing == Packing.COMPLEX:
        return torch.view_as_real(first.resolve_conj())
    if packing == Packing.COLUMNS:
        rr, ii, ri = first.unbind(1)
    elif len(stored) == 3:
        rr, ri, ii = stored
    else:
        return torch.stack(stored, 1)
    return torch.stack((rr, ri, ri, ii), 1).view(-1, 2, 2)


def unpack_matrix(stored: Tensors, packing: int) -> Tensor:
    """Return (C, 2, 2), even if only the diagonal is stored."""
    value = unpack(stored, packing)
    if len(stored) != 2:
        return value
    zeros = torch.zeros_like(stored[0])
    return torch.stack((value[:, 0], zeros, zeros, value[:, 1]), 1).view(-1, 2, 2)


def pack(value: Tensor, packing: int, like: Tensors) -> Tensors:
    """Invert `unpack` or `unpack_matrix`, for the stored tensors `like`."""
    if packing == Packing.NATIVE:
        return (value,)
    if packing == Packing.TRANSPOSED:
        return (value.movedim(0, -1),)
    if packing == Packing.HALVES:
        return (value.t().flatten(),)
    if packing == Packing.COMPLEX:
        return (torch.view_as_complex(value.contiguous()),)
    entries = value.flatten(1).unbind(1)
    if packing == Packing.COLUMNS:
        return (torch.stack((entries[0], entries[3], entries[1]), 1),)
    return (entries[0], entries[1], entries[3]) if len(like) == 3 else (entries[0], entries[-1])

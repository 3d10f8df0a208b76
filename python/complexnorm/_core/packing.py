"""The ways in which layers store a vector or a matrix for each channel.

The kernels read all of them where they lie. The functions here serve the other routes.
"""

from typing import NamedTuple

import torch
from torch import Tensor

Tensors = tuple[Tensor, ...]  # that together hold one argument; none if it is absent

# csrc/binding/per_channel.h has the same numbers.
NATIVE = 0  # (C, 2) or (C, 2, 2)
TRANSPOSED = 1  # (2, C) or (2, 2, C)
SEPARATE = 2  # tensors of shape (C,): re and im, or the entries rr, ri and ii
COLUMNS = 3  # (C, 3): the entries rr, ii and ri
HALVES = 4  # (2C,): all re, then all im
COMPLEX = 5  # complex (C,)


class Packings(NamedTuple):
    weight: int = NATIVE
    bias: int = NATIVE
    running_mean: int = NATIVE
    running_cov: int = NATIVE


def unpack(stored: Tensors, packing: int) -> Tensor:
    """(C, 2, 2) for a matrix, and (C, 2) for a vector or a diagonal."""
    first = stored[0]
    if packing == NATIVE:
        return first
    if packing == TRANSPOSED:
        return first.movedim(-1, 0)
    if packing == HALVES:
        return first.view(2, -1).t()
    if packing == COMPLEX:
        return torch.view_as_real(first.resolve_conj())
    if packing == COLUMNS:
        rr, ii, ri = first.unbind(1)
    elif len(stored) == 3:
        rr, ri, ii = stored
    else:
        return torch.stack(stored, 1)
    return torch.stack((rr, ri, ri, ii), 1).view(-1, 2, 2)


def unpack_matrix(stored: Tensors, packing: int) -> Tensor:
    """(C, 2, 2), even if only the diagonal is stored."""
    value = unpack(stored, packing)
    if len(stored) != 2:
        return value
    zeros = torch.zeros_like(stored[0])
    return torch.stack((value[:, 0], zeros, zeros, value[:, 1]), 1).view(-1, 2, 2)


def pack(value: Tensor, packing: int, like: Tensors) -> Tensors:
    """The inverse of `unpack` and of `unpack_matrix`, for the stored tensors `like`."""
    if packing == NATIVE:
        return (value,)
    if packing == TRANSPOSED:
        return (value.movedim(0, -1),)
    if packing == HALVES:
        return (value.t().flatten(),)
    if packing == COMPLEX:
        return (torch.view_as_complex(value.contiguous()),)
    entries = value.flatten(1).unbind(1)
    if packing == COLUMNS:
        return (torch.stack((entries[0], entries[3], entries[1]), 1),)
    return (entries[0], entries[1], entries[3]) if len(like) == 3 else (entries[0], entries[-1])


def pack_gradient(gradient: Tensor, packing: int, like: Tensors) -> Tensors:
    """As `pack`, but a number that serves as two entries gets the sum of their gradients."""
    if packing == COLUMNS or len(like) == 3:
        gradient = gradient + gradient.tril(-1).mT
    return pack(gradient, packing, like)

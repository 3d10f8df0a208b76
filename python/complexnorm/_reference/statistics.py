"""From samples or running statistics to each channel's mean and whitening matrix, in float64."""

from typing import NamedTuple

import torch
from torch import Tensor

from .._core.call import Settings

# The least determinant, relative to the product of the variances, that rounding can resolve.
FLOAT64_FLOOR = 2.0**-48
_FLOAT32_FLOOR = 2.0**-22


class Statistics(NamedTuple):
    samples: Tensor  # (C, 1, 1); 0 with running statistics
    mean: Tensor  # (C, 2)
    covariance: Tensor  # (C, 2, 2), biased and without eps
    whitening: Tensor  # (C, 2, 2)

    @classmethod
    def from_table(cls, table: Tensor) -> "Statistics":
        """Name the columns of the kernels' `statistics` tensor."""
        count, mean, covariance, whitening = table.split([1, 2, 4, 4], dim=1)
        square = (-1, 2, 2)
        return cls(count[:, None], mean, covariance.reshape(square), whitening.reshape(square))

    def to_table(self) -> Tensor:
        return torch.cat([field.detach().flatten(1) for field in self], dim=1)


def float64(tensor: Tensor) -> Tensor:
    return (tensor.cpu() if tensor.device.type == "mps" else tensor).double()


def identity(like: Tensor) -> Tensor:
    return torch.eye(2, dtype=like.dtype, device=like.device)


def moments_of(re: Tensor, im: Tensor, channel_dim: int) -> Tensor:
    """Count, mean and M2, as the 1 + 2 + 4 columns of one tensor."""
    x = torch.stack([float64(part).movedim(channel_dim, 0).flatten(1) for part in (re, im)], dim=1)
    count = torch.ones_like(x[:, 0]).sum(1, keepdim=True)
    pivot = x[:, :, :1].detach().sum(2)  # the first sample, or zero if there is none
    offsets = x - pivot[:, :, None]
    shift = offsets.sum(2) / count.clamp_min(1)
    centred = offsets - shift[:, :, None]
    return torch.cat([count, pivot + shift, (centred @ centred.transpose(1, 2)).flatten(1)], dim=1)


def merge(gathered: Tensor) -> Tensor:
    """Pool the moments of all ranks, around the mean of the fullest."""
    counts, means, m2s = gathered.split([1, 2, 4], dim=2)
    count = counts.sum(0)
    pivot = means.detach().take_along_dim(counts.argmax(0, keepdim=True), dim=0)[0]
    shift = (counts * (means - pivot)).sum(0) / count.clamp_min(1)
    gaps = means - pivot - shift
    between = (counts * gaps)[..., :, None] * gaps[..., None, :]
    return torch.cat([count, pivot + shift, (m2s + between.flatten(2)).sum(0)], dim=1)


def batch_statistics(moments: Tensor, settings: Settings) -> Statistics:
    count, m2 = moments[:, :1, None].detach(), moments[:, 3:].reshape(-1, 2, 2)
    if not settings.whiten:
        m2 = m2 * identity(m2)
    used = m2 / (count - settings.correction).clamp_min(1)
    whitening = inverse_root(used, settings.eps, FLOAT64_FLOOR)
    return Statistics(count, moments[:, 1:3], m2 / count.clamp_min(1), whitening)


def running_statistics(mean: Tensor, cov: Tensor, settings: Settings) -> Statistics:
    stored = float64(cov)
    covariance = (
        (stored + stored.transpose(1, 2)) / 2 if settings.whiten else stored * identity(stored)
    )
    floor = FLOAT64_FLOOR if cov.dtype == torch.float64 else _FLOAT32_FLOOR
    whitening = inverse_root(covariance, settings.eps, floor)
    count = torch.zeros_like(covariance[:, :1, :1])
    return Statistics(count, float64(mean).clone(), covariance, whitening)


def _repaired(value: Tensor, clamped: Tensor) -> Tensor:
    """`clamped`, with the derivatives of `value`: the clamps here only undo rounding."""
    return clamped.detach() + (value - value.detach())


def inverse_root(covariance: Tensor, eps: float, floor: float) -> Tensor:
    """(V + eps I)^(-1/2) = adj(M + s I) / (s t), where s^2 = det M and t^2 = tr M + 2 s."""
    a, b, d = covariance[:, 0, 0], covariance[:, 0, 1], covariance[:, 1, 1]
    a, d = _repaired(a, a.clamp_min(0)), _repaired(d, d.clamp_min(0))
    largest = (a * d).sqrt()
    b = _repaired(b, torch.minimum(torch.maximum(b, -largest), largest))
    bare = a * d - b * b
    det = _repaired(bare, bare.clamp_min(0)) + eps * (a + d + eps)
    s = torch.maximum(det, floor * a * d).sqrt()
    t = (a + d + 2 * eps + 2 * s).sqrt()
    root = torch.stack([d + eps + s, -b, -b, a + eps + s], dim=1) / s[:, None] / t[:, None]
    return root.reshape(-1, 2, 2)

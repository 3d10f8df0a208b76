"""From samples or running statistics to each set's mean and whitening matrix, in float64."""

import math
from typing import NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from ..._core import collectives
from ..._core.call import SPLIT, STATISTICS_WIDTH, WHITEN, Spec, moments_are_about_zero
from .algebra import beside_float64, evaluate, matrix_of, may_overwrite
from .arrangement import Arrangement

# The least determinant, relative to the product of the variances, that rounding can resolve.
FLOAT64_FLOOR = 2.0**-48
_FLOAT32_FLOOR = 2.0**-22

Count = int | Tensor  # a tensor if it comes from other ranks
Symmetric = tuple[Tensor, Tensor, Tensor]  # the entries xx, xy and yy


class Moments(NamedTuple):
    samples: Count  # in each set
    mean: Tensor
    covariance: Symmetric  # biased, and without eps

    def to_table(self) -> Tensor:
        """The kernels' `statistics` tensor, as far as the update of running statistics reads it."""
        xx, xy, yy = self.covariance
        zero = torch.zeros_like(xx)
        columns = [zero + self.samples, *self.mean.unbind(), xx, xy, xy, yy, *[zero] * 4]
        return torch.stack(columns, -1).detach().view(-1, STATISTICS_WIDTH)


def at_least_one(count: Count) -> Count:
    if isinstance(count, Tensor):
        return count.clamp_min(1)
    # The compiler of torch 2.11 refuses sym_max of plain integers.
    return max(count, 1) if isinstance(count, int) else torch.sym_max(count, 1)


def count_along(samples: Tensor, axes: list[int]) -> int:
    return math.prod([samples.shape[axis] for axis in axes])


def moments_of(samples: Tensor, arrangement: Arrangement, spec: Spec) -> Moments:
    """The error bounds need these in float64: float32 would lose the minor axis of thin data."""
    axes = arrangement.pooled_axes
    count = count_along(samples, axes)
    divisor = at_least_one(count)
    x = arrangement.planar(beside_float64(samples), torch.float64)
    mean, out = x.sum(axes, keepdim=True) / divisor, x if may_overwrite(x) else None
    if moments_are_about_zero(spec):
        mean = torch.zeros_like(mean)
    else:
        x = torch.sub(x, mean, out=out)
    if spec.statistic == SPLIT:  # whose running covariance stays diagonal
        xy = torch.zeros_like(mean[0])
    else:
        xy = torch.mul(*x.unbind()).sum(axes, keepdim=True) / divisor
    xx, yy = (arrangement.sum_of_squares(x) / divisor).unbind()
    moments = Moments(count, mean, (xx, xy, yy))
    if spec.process_group is None:
        return moments
    total, mean, (xx, pooled_xy, yy) = _over_all_ranks(moments, spec.process_group)
    return Moments(total, mean, (xx, xy if spec.statistic == SPLIT else pooled_xy, yy))


def _over_all_ranks(own: Moments, group: dist.ProcessGroup) -> Moments:
    """Ranks send what the kernels send: for each channel the count, the mean and M2's entries."""
    m2 = [entry * own.samples for entry in own.covariance]
    message = torch.stack([torch.zeros_like(m2[0]) + own.samples, *own.mean.unbind(), *m2], -1)
    counts, means, m2s = collectives.gather(message, group).movedim(-1, 0).split([1, 2, 3])
    count = counts.sum(1)[0]
    # Around the mean of the fullest rank, so that a constant channel stays exactly constant.
    pivot = means.detach().take_along_dim(counts.argmax(1, keepdim=True), dim=1)
    shift = (counts * (means - pivot)).sum(1, keepdim=True) / at_least_one(count)
    re, im = (means - pivot - shift).unbind()
    between = counts * torch.stack([re * re, re * im, im * im])
    xx, xy, yy = ((m2s + between).sum(1) / at_least_one(count)).unbind()
    return Moments(count, (pivot + shift)[:, 0], (xx, xy, yy))


def as_used(xx: Tensor, xy: Tensor, yy: Tensor, statistic: int) -> Symmetric:
    """What `statistic` sees of a covariance."""
    if statistic == WHITEN:
        return xx, xy, yy
    if statistic != SPLIT:
        xx = yy = xx + yy
    return xx, torch.zeros_like(xy), yy


def batch_whitening(moments: Moments, spec: Spec) -> Tensor:
    used = as_used(*moments.covariance, spec.statistic)
    if spec.correction:
        count, freedom = moments.samples, at_least_one(moments.samples - spec.correction)
        used = used[0] * count / freedom, used[1] * count / freedom, used[2] * count / freedom
    return inverse_root(*used, spec.eps, FLOAT64_FLOOR)


def running_whitening(cov: Tensor, spec: Spec) -> Tensor:
    """Rounding, or a checkpoint from elsewhere, may have left a matrix that is no covariance."""
    xx, xy, yx, yy = beside_float64(cov).double().flatten(0, 1).unbind()
    xx, xy, yy = as_used(xx.clamp_min(0), (xy + yx) / 2, yy.clamp_min(0), spec.statistic)
    largest = (xx * yy).sqrt()
    floor = FLOAT64_FLOOR if cov.dtype == torch.float64 else _FLOAT32_FLOOR
    return inverse_root(xx, xy.clamp(-largest, largest), yy, spec.eps, floor)


def inverse_root(xx: Tensor, xy: Tensor, yy: Tensor, eps: float, floor: float) -> Tensor:
    """M^(-1/2) = adj(M + s I) / (s t), where M = V + eps I, s^2 = det M and t^2 = tr M + 2 s."""
    a, d = xx + eps, yy + eps
    product = a * d
    s = torch.maximum(torch.addcmul(product, xy, xy, value=-1), floor * product).sqrt()
    a, b, d = a + s, -xy, d + s
    return matrix_of(d, b, b, a) / (s * (a + d).sqrt())


class Centring(NamedTuple):
    """z = to_white(scale x + shift). This is all that backward keeps of the statistics.

    The scales are powers of two, which add no rounding and keep x - mean from overflowing. What
    float32 cannot hold of the mean is in the offset of to_white.
    """

    table: Tensor  # the vectors scale and shift, and the three columns of to_white

    @classmethod
    def of(
        cls, mean: Tensor, whitening: Tensor, dtype: torch.dtype, device: torch.device
    ) -> "Centring":
        """From float64 statistics, for arithmetic in `dtype` on `device`."""
        diagonal = whitening.detach().flatten(0, 1)[::3]
        scale = torch.pow(2.0, diagonal.clamp(2.0**-126, 1).log2().floor())
        held = mean.detach().to(dtype).double()
        offset = (whitening * (held - mean)).sum(1)  # the matrix is symmetric
        columns = (whitening / scale.unsqueeze(1)).unbind()
        return cls(torch.stack([scale, -held * scale, *columns, offset]).to(device, dtype))

    @classmethod
    def of_kernels(cls, statistics: Tensor, dtype: torch.dtype, device: torch.device) -> "Centring":
        """From the kernels' `statistics` tensor, with its columns on the first axis."""
        table = beside_float64(statistics)
        return cls.of(table[1:3], table[7:].unflatten(0, (2, 2)), dtype, device)

    def centre(self, x: Tensor, arrangement: Arrangement) -> Tensor:
        scale, shift, *_ = self.table.unbind()
        if not may_overwrite(x):
            return torch.addcmul(shift, arrangement.planar(x, scale.dtype), scale)
        out = arrangement.planar(x, scale.dtype, uninitialised=True)
        return torch.addcmul(shift, x, scale, out=out)

    def to_white(self, keeps_mean: bool = False) -> Tensor:
        if not keeps_mean:
            return self.table[2:5]
        _, shift, of_re, of_im, *_ = self.table.unbind()
        return torch.stack([of_re, of_im, -evaluate((of_re, of_im), shift)])

    def whitening(self) -> Tensor:
        return self.table[2:4] * self.table[0].unsqueeze(1)

"""Whitening in two steps that float32 can take: a frame, and then an affine map."""

from typing import NamedTuple

import torch
from torch import Tensor

from .algebra import evaluate, may_overwrite
from .arrangement import Arrangement
from .precision import beside_float64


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

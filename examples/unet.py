"""A small complex U-Net that denoises a waveform by masking its STFT.

Feature maps are real tensors in the "halves" layout, (N, 2C, frequency, time) with the real parts
first, which suits mixed precision and export.
"""

from collections.abc import Callable, Sequence
from itertools import pairwise

import torch
from torch import Tensor, nn
from torch.nn import functional as F

import complexnorm as cn

FFT_SIZE = 512
HOP = 256
GROUPS = 4

# Each level takes 2n + 1 frequency bins to n + 1 and back, and keeps every frame.
KERNEL = (5, 3)
STRIDE = (2, 1)
PADDING = (2, 1)


def fused_norm(channels: int) -> nn.Module:
    """Batch norm and LeakyReLU as one layer, which overwrites the convolution's output."""
    return cn.ComplexBatchNorm2d(channels, layout="halves", activation=nn.LeakyReLU(), inplace=True)


def group_norm(channels: int) -> nn.Module:
    """It needs no running statistics, and works as well with a batch of one."""
    return cn.ComplexGroupNorm(GROUPS, channels, layout="halves", activation=nn.LeakyReLU())


def instance_norm(channels: int) -> nn.Module:
    return cn.ComplexInstanceNorm2d(
        channels, affine=True, layout="halves", activation=nn.LeakyReLU()
    )


NORMS = {"batch": fused_norm, "group": group_norm, "instance": instance_norm}


def stft(waves: Tensor) -> Tensor:
    # Whole hops only: inverting a partial one divides by the window's tail, and ends in a click.
    waves = F.pad(waves, (0, -waves.shape[-1] % HOP))
    window = torch.hann_window(FFT_SIZE, device=waves.device)
    return torch.stft(waves, FFT_SIZE, HOP, window=window, normalized=True, return_complex=True)


def istft(spectra: Tensor, length: int) -> Tensor:
    window = torch.hann_window(FFT_SIZE, device=spectra.device)
    return torch.istft(spectra, FFT_SIZE, HOP, window=window, normalized=True, length=length)


def down(inputs: int, outputs: int) -> nn.Module:
    return cn.ComplexConv2d(inputs, outputs, KERNEL, STRIDE, PADDING, bias=False, layout="halves")


def up(inputs: int, outputs: int) -> nn.Module:
    return cn.ComplexConvTranspose2d(
        inputs, outputs, KERNEL, STRIDE, PADDING, bias=False, layout="halves"
    )


class ComplexUNet(nn.Module):
    """Maps noisy waveforms, (N, samples), to denoised ones.

    `norm(C)` builds the normalisation and activation for C complex channels. It gets a
    channels-last tensor in the halves layout that nothing else needs, so it may work in place.
    """

    def __init__(
        self,
        norm: Callable[[int], nn.Module] = fused_norm,
        widths: Sequence[int] = (16, 16, 32, 32),
    ) -> None:
        super().__init__()
        self.down = nn.ModuleList(down(i, o) for i, o in pairwise([1, *widths]))
        self.down_norms = nn.ModuleList(norm(width) for width in widths)
        rising = widths[::-1]
        self.up = nn.ModuleList(up(i, o) for i, o in pairwise(rising))
        self.up_norms = nn.ModuleList(norm(width) for width in rising[1:])
        self.head = up(widths[0], 1)

    def forward(self, noisy: Tensor) -> Tensor:
        spectra = stft(noisy)
        return istft(self.mask(spectra) * spectra, noisy.shape[-1])

    def mask(self, spectra: Tensor) -> Tensor:
        """A complex gain inside the unit circle for each bin of (N, frequency, time) spectra."""
        x = torch.view_as_real(spectra).permute(0, 3, 1, 2)
        x = x.contiguous(memory_format=torch.channels_last)

        skips = []
        for conv, norm in zip(self.down, self.down_norms, strict=True):
            skips.append(x)
            x = norm(conv(x))
        for conv, norm in zip(self.up, self.up_norms, strict=True):
            # A sum ahead of the norm saves nothing for backward; a concatenation would save a copy.
            x = norm(conv(x).add_(skips.pop()))

        re, im = self.head(x).unbind(dim=1)
        return torch.complex(re, im) * torch.rsqrt(1 + re.square() + im.square())

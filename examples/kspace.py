"""One slice of an MRI scan as k-space, (coils, rows, columns): read from a file, or simulated."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from scan_files import DataError, read_slice

CENTRE = 16  # the side of the square around the peak, from which the coils' sensitivities come
LEAST_CENTRE = 4  # a narrower centre gives no sensitivities
SAMPLED = 0.15  # of a fully sampled scan
HELD_OUT = 0.1  # of the samples of a scan that is undersampled already

# Each ellipse's intensity, half axes, centre and angle.
ELLIPSES = [
    (1.0, 0.90, 0.72, 0.0, 0.0, 0.0),
    (-0.6, 0.83, 0.66, 0.02, 0.0, 0.0),
    (-0.3, 0.33, 0.10, -0.05, 0.2, 0.3),
    (-0.3, 0.38, 0.13, -0.05, -0.2, -0.3),
    (0.3, 0.17, 0.22, -0.5, 0.0, 0.0),
    (0.4, 0.05, 0.05, 0.15, 0.0, 0.0),
    (0.4, 0.04, 0.10, 0.58, -0.15, 0.4),
    (0.25, 0.09, 0.05, 0.55, 0.17, 0.0),
]


@dataclass
class Scan:
    kspace: Tensor  # scaled so that the image peaks at about 1
    seen: Tensor  # the samples that training and reconstruction may use
    held_out: Tensor  # those that only the score uses
    centre: Tensor  # the seen ones around the peak
    is_full: bool


def to_kspace(images: Tensor) -> Tensor:
    """Orthonormal, and with the origin in the middle of both."""
    spectra: Tensor = torch.fft.fft2(torch.fft.ifftshift(images, (-2, -1)), norm="ortho")
    return torch.fft.fftshift(spectra, (-2, -1))  # type: ignore[no-any-return]


def to_images(kspace: Tensor) -> Tensor:
    return to_kspace(kspace.conj()).conj().resolve_conj()


def combined(kspace: Tensor) -> Tensor:
    """The root of the sum of squares over the coils."""
    return to_images(kspace).abs().square().sum(0).sqrt()


def _peak_of(kspace: Tensor) -> tuple[int, int]:
    """The brightest sample of the brightest region, which a spike of interference is not."""
    size = kspace.abs().sum(0)
    clipped = size.clamp(max=size.flatten().topk(2 * CENTRE).values[-1])
    regions = F.avg_pool2d(clipped[None], 7, stride=1, padding=3)
    is_near = F.max_pool2d((regions == regions.max()).float(), 7, stride=1, padding=3)
    return divmod(int((size * is_near).argmax()), size.shape[-1])


def centre_of(kspace: Tensor) -> Tensor:
    """The samples around the peak, as far as they are measured without a gap."""

    def around(peak: int, measured: Tensor) -> Tensor:
        gaps = (~measured).cumsum(0)
        is_near = (torch.arange(len(measured)) - peak + 0.5).abs() < CENTRE / 2
        return is_near & measured & (gaps == gaps[peak])

    (row, column), measured = _peak_of(kspace), kspace.ne(0).any(0)
    return measured & around(row, measured[:, column])[:, None] & around(column, measured[row])


def _coordinates(rows: int, columns: int) -> tuple[Tensor, Tensor]:
    return torch.linspace(-1, 1, rows)[:, None], torch.linspace(-1, 1, columns)


def phantom(size: int = 128, coils: int = 4) -> Tensor:
    """Ellipses with a smooth phase, seen by a ring of coils, with a little noise."""
    y, x = _coordinates(size, size)
    place, image = x + 1j * y, torch.zeros(size, size)
    for intensity, height, width, row, column, angle in ELLIPSES:
        local = (place - complex(column, row)) * np.exp(1j * angle)
        image += intensity * ((local.real / width) ** 2 + (local.imag / height) ** 2 < 1)
    ring = 1.5 * torch.exp(2j * torch.pi * torch.arange(coils) / coils)[:, None, None]
    kspace = to_kspace(image * torch.exp(1j * (x + 2 * y * y)) / (place - ring))
    return kspace + 0.003 * torch.randn_like(kspace)


def read(path: Path, index: int | None = None) -> Tensor:
    """Read the array "kspace", or the only one. Of a volume, take that slice or the middle one."""
    array, found = read_slice(path, index)
    kspace = torch.from_numpy(array)
    if fault := _fault_of(kspace):
        raise DataError(f"{found}, but {fault}")
    return kspace


def _fault_of(kspace: Tensor) -> str | None:
    if not kspace.isfinite().all():
        return "some of them are not finite"
    if kspace.abs().max() < to_images(kspace).abs().max():
        return "they lack the sharp peak of k-space. Is it an image?"
    centre, peak = centre_of(kspace), _peak_of(kspace)
    if kspace.ne(0).any(0)[~centre].sum() < CENTRE**2:
        return "too few of them outside the middle are measured"
    margins = [(min(at, n - 1 - at), n) for at, n in zip(peak, kspace.shape[1:], strict=True)]
    if any(margin <= 1 for margin, _ in margins):
        return f"their peak is on the edge, at {peak}. Do they need an fftshift?"
    if any(margin < 0.15 * n for margin, n in margins):
        return f"their peak is near the edge, at {peak}. Pad a partial Fourier scan with zeros."
    if min(centre.any(0).sum(), centre.any(1).sum()) < LEAST_CENTRE:
        return f"the coils' sensitivities need {LEAST_CENTRE} adjacent lines through the centre"
    return None


def split(kspace: Tensor) -> Scan:
    """Undersample a full scan. Of one with zeros for the samples that it lacks, set some aside."""
    measured, centre = kspace.ne(0).any(0), centre_of(kspace)
    # A full scan may be padded with zeros, and may lack the corners outside an ellipse.
    extent = (measured.nonzero().amax(0) - measured.nonzero().amin(0) + 1).prod()
    is_full = bool(measured.sum() > 0.75 * extent)
    if is_full:
        y, x = _coordinates(*measured.shape)
        density = 1 / (0.15 + x * x + y * y)
        share: Tensor | float = SAMPLED * density / density.mean()
    else:
        share = 1 - HELD_OUT
    seen = measured & (centre | (torch.rand(measured.shape) < share))
    scaled = kspace / combined(kspace * seen).max()  # the norm's eps is absolute
    return Scan(scaled.to(torch.complex64), seen, measured & ~seen, centre, is_full)

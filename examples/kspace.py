"""One slice of an MRI scan as k-space, (coils, rows, columns): read from a file, or simulated."""

from dataclasses import dataclass
from pathlib import Path
from zipfile import BadZipFile

import numpy as np
import torch
from torch import Tensor

CENTRE = 16  # the side of the fully sampled square, from which the coils' sensitivities come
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


class DataError(Exception):
    """What is wrong with the user's file."""


@dataclass
class Scan:
    kspace: Tensor  # scaled so that the image peaks at about 1
    seen: Tensor  # the samples that training and reconstruction may use
    held_out: Tensor  # those that only the score uses


def to_kspace(images: Tensor) -> Tensor:
    """Orthonormal, and with the origin in the middle of both."""
    spectra: Tensor = torch.fft.fft2(torch.fft.ifftshift(images, (-2, -1)), norm="ortho")
    return torch.fft.fftshift(spectra, (-2, -1))  # type: ignore[no-any-return]


def to_images(kspace: Tensor) -> Tensor:
    return to_kspace(kspace.conj()).conj().resolve_conj()


def combined(kspace: Tensor) -> Tensor:
    """The root of the sum of squares over the coils."""
    return to_images(kspace).abs().square().sum(0).sqrt()


def centre_of(shape: torch.Size) -> Tensor:
    rows, columns = ((torch.arange(n) - n // 2 + 0.5).abs() < CENTRE / 2 for n in shape[-2:])
    return rows[:, None] & columns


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


def read(path: Path) -> Tensor:
    """From a .npy file, or from an .npz file's array "kspace" or its only one."""
    try:
        array = np.load(path)
        if isinstance(array, np.lib.npyio.NpzFile):
            with array as file:
                if "kspace" not in file and len(file) != 1:
                    raise DataError(f'{path} has no array "kspace", only {list(file)}')
                array = np.asarray(file["kspace" if "kspace" in file else file.files[0]])
    except (OSError, ValueError, EOFError, BadZipFile) as error:
        raise DataError(f"cannot read {path} as a .npy or .npz file: {error}") from None
    found = f"{path} holds {array.dtype} values of shape {array.shape}"
    array = array.squeeze()
    if array.dtype.kind != "c" or array.ndim not in (2, 3) or min(array.shape[-2:]) < 3 * CENTRE:
        raise DataError(
            f"{found}, but must hold one complex slice (coils, rows, columns), with at least "
            f"{3 * CENTRE} rows and columns"
        )
    kspace = torch.from_numpy(array.astype(np.complex128)).reshape(-1, *array.shape[-2:])
    if not kspace.isfinite().all():
        raise DataError(f"{found}, some of which are not finite")
    centre, strength = centre_of(kspace.shape), kspace.abs().sum(0)
    if not strength[centre].all() or strength[centre].max() < strength.max():
        raise DataError(
            f"{found}, but the middle {CENTRE} x {CENTRE} samples must all be measured, and "
            "include the peak of k-space. Is it an image, or does it need an fftshift?"
        )
    if strength[~centre].count_nonzero() < CENTRE**2:
        raise DataError(f"{found}, but too few of them outside the middle are measured")
    return kspace


def split(kspace: Tensor) -> Scan:
    """Undersample a full scan. Of one with zeros for the samples that it lacks, set some aside."""
    measured, centre = kspace.ne(0).any(0), centre_of(kspace.shape)
    if measured.float().mean() > 0.9:
        y, x = _coordinates(*measured.shape)
        density = 1 / (0.15 + x * x + y * y)
        share: Tensor | float = SAMPLED * density / density.mean()
    else:
        share = 1 - HELD_OUT
    seen = measured & (centre | (torch.rand(measured.shape) < share))
    scaled = kspace / combined(kspace * seen).max()  # the norm's eps is absolute
    return Scan(scaled.to(torch.complex64), seen, measured & ~seen)

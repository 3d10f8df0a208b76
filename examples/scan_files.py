"""Finds one slice of complex k-space, (coils, rows, columns), in a user's file."""

from pathlib import Path
from typing import Any
from zipfile import BadZipFile

import h5py
import numpy as np
import scipy.io
from numpy.typing import NDArray

LEAST_SIDE = 48


class DataError(Exception):
    """What is wrong with the user's file."""


def _choose(path: Path, arrays: Any) -> NDArray[Any]:
    names = [name for name in arrays if not name.startswith(("__", "#"))]  # those are MATLAB's own
    if "kspace" not in names and len(names) != 1:
        raise DataError(f'{path} has no array "kspace", only {names}')
    chosen = arrays[name := "kspace" if "kspace" in names else names[0]]
    if isinstance(chosen, h5py.Group):
        raise DataError(
            f'"{name}" in {path} is no array, but a group of {list(chosen)}. If it is ISMRMRD, '
            "sort its acquisitions into an array first."
        )
    return np.asarray(chosen)


def _load(path: Path) -> tuple[NDArray[Any], bool]:
    """Return the array, and whether the file says that its first axis counts slices."""
    try:
        with path.open("rb") as stream:
            is_matlabs = stream.read(6) == b"MATLAB"
        if h5py.is_hdf5(path):
            with h5py.File(path) as file:
                return _choose(path, file), "ismrmrd_header" in file  # as in fastMRI
        if is_matlabs:
            return _choose(path, scipy.io.loadmat(path, appendmat=False)), False
        loaded = np.load(path)
        if isinstance(loaded, np.ndarray):
            return loaded, False
        with loaded:
            return _choose(path, loaded), False
    except (OSError, ValueError, EOFError, BadZipFile) as error:
        cause = getattr(error, "strerror", None) or "it is damaged, or of another format"
        raise DataError(f"cannot read {path} as a .npy, .npz, .h5 or .mat file: {cause}") from None


def _starts_with_rows(array: NDArray[Any]) -> bool:
    """As MATLAB and BART store it. If sizes cannot tell, rows have a peak and coils have none."""
    if array.ndim < 3 or min(array.shape[:2]) < LEAST_SIDE:
        return False
    if min(array.shape[-2:]) < LEAST_SIDE:
        return True
    power = np.abs(array).reshape(len(array), -1, array.shape[-1]).astype(float) ** 2
    return bool(power.mean((1, 2)).max() > power.mean((0, 1)).max())


def read_slice(path: Path, index: int | None) -> tuple[NDArray[np.complex128], str]:
    """Return the slice, and a description of what the file holds."""
    array, is_volume = _load(path)
    found = f"{path} holds {array.dtype} values of shape {array.shape}"
    needs = (
        f"{found}, but must hold one complex slice (coils, rows, columns), or (slices, ...) or "
        f"(frames, slices, ...) of them, with at least {LEAST_SIDE} rows and columns"
    )
    if array.dtype.names == ("real", "imag"):  # MATLAB's records
        array = array["real"] + 1j * array["imag"]
    elif array.dtype.kind in "fi" and array.shape[-1:] == (2,):
        array = array[..., 0] + 1j * array[..., 1]
    if array.dtype.kind != "c":
        raise DataError(needs)
    if not is_volume and _starts_with_rows(array.squeeze()):
        if array.squeeze().ndim > 3:  # then coils and slices come in either order
            raise DataError(f"{needs}. Its rows and columns seem to come first.")
        array = array.squeeze().transpose(2, 0, 1)
    if array.ndim == 5:
        array = array[len(array) // 2]
    if array.ndim > 2 and (is_volume or index is not None or array.squeeze().ndim == 4):
        index = len(array) // 2 if index is None else index
        if not 0 <= index < len(array):
            raise DataError(f"{found}, so it has no slice {index}")
        array = array[index]
    elif index:
        raise DataError(f"{found}, so it has no slice {index}")
    array = array.squeeze()
    if array.ndim not in (2, 3) or min(array.shape[-2:]) < LEAST_SIDE:
        raise DataError(needs)
    return array.astype(np.complex128, "C").reshape(-1, *array.shape[-2:]), found

"""The MRI example, run as a user runs it."""

import re

import h5py
import numpy as np
import pytest
import scipy.io
import torch
from matplotlib.image import imread

import kspace
import mri


def small_scan(coils=3):
    return kspace.phantom(48, coils).numpy()


@pytest.mark.integration
def test_a_short_run_improves_on_held_out_samples_and_draws_them(run_example, tmp_path):
    status, output = run_example(mri, "--steps", 15)
    assert status == 0
    assert "15/15" in output.err
    zero_filled, before, after = map(float, re.findall(r"(\S+) dB", output.out))
    assert zero_filled + 1 < before < after - 1
    assert imread(tmp_path / "mri.png").std() > 0.1


@pytest.mark.parametrize("share", [1, 0.3])
def test_held_out_samples_reach_neither_training_nor_reconstruction(share):
    full = torch.from_numpy(small_scan())
    scan = kspace.split(full * (kspace.centre_of(full) | (torch.rand(48, 48) < share)))
    assert scan.held_out.any()
    assert scan.kspace[:, scan.held_out].ne(0).all()

    def reconstruction():
        torch.manual_seed(0)
        mri.train(model := mri.Reconstruction(scan), scan, 2)
        return model(scan.kspace, scan.seen)

    expected = reconstruction()
    scan.kspace[:, scan.held_out] = 1
    assert torch.equal(reconstruction(), expected)


def save_h5(file, **arrays):
    with h5py.File(file, "w") as h5:
        h5.update(arrays)


def as_records(k):
    return k.view([("real", "<f4"), ("imag", "<f4")])


@pytest.mark.parametrize(
    "save",
    [
        lambda file, k: np.save(file, k),
        lambda file, k: np.save(file, np.asfortranarray(k[None]).astype(">c16") * 1e-30),
        lambda file, k: np.savez(file, k),
        lambda file, k: np.savez_compressed(file, mask=k != 0, kspace=k),
        lambda file, k: np.save(file, k.transpose(1, 2, 0)[:, :, None]),
        lambda file, k: np.save(file, np.stack([k.real, k.imag], -1)),
        lambda file, k: np.save(file, np.stack([0 * k, k, 0 * k])),
        lambda file, k: save_h5(file, kspace=np.stack([0 * k, k]), ismrmrd_header="<xml/>"),
        lambda file, k: save_h5(file, raw=as_records(k)),
        lambda file, k: scipy.io.savemat(file, {"k": k.transpose(1, 2, 0)}),
        lambda file, k: scipy.io.savemat(file, {"kspace": k, "mask": k != 0}, do_compression=True),
        lambda file, k: save_h5(file, cine=np.stack([[0 * k] * 3, [0 * k, k, 0 * k], [0 * k] * 3])),
    ],
)
def test_any_way_of_saving_gives_the_same_scan(save, tmp_path):
    array = small_scan()
    with (tmp_path / "scan").open("w+b") as file:
        save(file, array)
    scans = []
    for source in (kspace.read(tmp_path / "scan"), torch.from_numpy(array)):
        torch.manual_seed(0)
        scans.append(vars(kspace.split(source)))
    torch.testing.assert_close(*scans)


def test_volume_of_one_coil_is_not_taken_for_coils(tmp_path):
    volume = small_scan()
    save_h5(path := tmp_path / "scan.h5", kspace=volume, ismrmrd_header="<xml/>")
    for index, expected in ((None, 1), (0, 0), (2, 2)):
        np.testing.assert_array_equal(kspace.read(path, index), volume[expected, None])
    with pytest.raises(kspace.DataError, match="no slice 3"):
        kspace.read(path, 3)


@pytest.mark.parametrize("axes", [(0, 1, 2), (1, 2, 0)])
def test_many_coils_are_found_on_either_end(axes, tmp_path):
    np.save(tmp_path / "scan.npy", (scan := small_scan(64)).transpose(axes))
    np.testing.assert_array_equal(kspace.read(tmp_path / "scan.npy"), scan)


@pytest.mark.parametrize("size", [1.2, 100])
def test_a_spike_does_not_move_the_centre(size):
    scan = kspace.phantom(96)
    expected = kspace.centre_of(scan)
    scan[:, 20, 70] = size * scan.abs().max()
    assert torch.equal(kspace.centre_of(scan), expected)


LINES = torch.arange(96) - 48


@pytest.mark.parametrize(
    ("change", "is_full", "centre"),
    [
        (lambda k: k.roll(8, 1), True, 16 * 16),
        (lambda k: k * (LINES.abs() < 36), True, 16 * 16),
        (lambda k: k * (LINES > -24), True, 16 * 16),
        (lambda k: k * (LINES**2 + LINES[:, None] ** 2 <= 47**2), True, 16 * 16),
        (lambda k: k * ((LINES.abs() < 3) | (LINES % 4 == 0)), False, 16 * 5),
    ],
    ids=["off centre", "padded", "partial Fourier", "elliptical", "few central lines"],
)
def test_scans_as_scanners_give_them(change, is_full, centre, tmp_path):
    np.save(tmp_path / "scan.npy", change(kspace.phantom(96)).numpy())
    scan = kspace.split(kspace.read(tmp_path / "scan.npy"))
    assert (scan.is_full, scan.centre.sum()) == (is_full, centre)
    assert scan.seen.float().mean() < 0.3
    power = scan.kspace.abs().square()
    assert power[:, scan.centre].sum() > 0.5 * power.sum()


def test_one_coil_needs_no_axis(run_example, tmp_path):
    np.save(tmp_path / "scan.npy", small_scan(1)[0])
    assert run_example(mri, "--data", tmp_path / "scan.npy", "--steps", 1)[0] == 0


@pytest.mark.parametrize(
    ("write", "cause"),
    [
        (lambda file, k: None, "cannot read"),
        (lambda file, k: file.write(b"PK\x03\x04 cut off"), "cannot read"),
        (lambda file, k: file.write(b"some text"), "as a .npy, .npz, .h5 or .mat file"),
        (lambda file, k: save_h5(file, a=k, b=k), 'no array "kspace"'),
        (lambda file, k: save_h5(file, **{"dataset/data": k}), "ISMRMRD"),
        (lambda file, k: np.savez(file, a=k, b=k), 'no array "kspace"'),
        (lambda file, k: np.save(file, k.real), "float32 values"),
        (lambda file, k: np.save(file, np.stack([[[k, k]] * 2] * 2)), "one complex slice"),
        (
            lambda file, k: np.save(file, np.stack([k.T, k.T], -1)),
            "rows and columns seem to come first",
        ),
        (lambda file, k: np.save(file, k * (np.arange(48) % 2 == 0)), "adjacent lines"),
        (lambda file, k: np.save(file, kspace.phantom(96)[:, 42:]), "with zeros"),
        (lambda file, k: np.save(file, k.transpose(1, 0, 2)), "(coils, rows, columns)"),
        (lambda file, k: np.save(file, kspace.to_images(torch.from_numpy(k))), "an image"),
        (lambda file, k: np.save(file, 0 * k), "too few"),
        (lambda file, k: np.save(file, k * np.nan), "not finite"),
        (lambda file, k: np.save(file, np.fft.ifftshift(k, (1, 2))), "fftshift"),
        (
            lambda file, k: np.save(file, k * kspace.centre_of(torch.from_numpy(k)).numpy()),
            "too few",
        ),
    ],
)
def test_bad_file_is_explained(write, cause, run_example, tmp_path):
    with (tmp_path / "scan").open("w+b") as file:
        write(file, small_scan())
    status, output = run_example(mri, "--data", tmp_path / "scan")
    assert status == 1
    assert cause in output.err

"""The blocks, bytes and launches of group, layer and RMS norm. Only for the emulator."""

import functools
import re

import pytest
import torch

from tests.support.per_sample import Norm

from .emulation import launches_of
from .test_traffic import MULTIPROCESSORS, tensor_sizes

ROWS = [(8, 65536), (64, 65536), (48, 8192), (1024, 1536), (4096, 512), (64842, 32)]
LONGEST_HELD_ROW = 4096
SECTOR_BYTES, STATISTICS_BYTES, SUM_BYTES, THREADS = 32, 40, 56, 256

every_width = pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)


@functools.cache
def launches_in_a_step(norm, dtype=torch.float32):
    x = norm.sample("cpu", "last", dtype)
    return launches_of(lambda: norm.step(x, x, "last", norm.parameters("cpu")))[1]


def name_of(launch):
    return re.search(r"(\w+)_kernel", launch.kernel)[1]


def named(name, launches):
    return [launch for launch in launches if name_of(launch) == name]


def passes_of(launches):
    return [launch for launch in launches if "Format<" in launch.kernel]


@every_width
@pytest.mark.parametrize("shape", ROWS, ids=str)
def test_rows_fill_a_large_card_with_few_passes(shape, dtype):
    launches = launches_in_a_step(Norm(shape), dtype)
    rows, length = shape
    size = rows * length * 2 * dtype.itemsize
    forward, backward = named("rows_forward", launches), named("rows_backward", launches)
    (parameters,) = named("rows_parameters", launches)

    assert all(launch.blocks >= MULTIPROCESSORS for launch in passes_of(launches))
    assert all(launch.blocks >= min(rows, 256) for launch in backward)

    assert len(forward) == len(backward) == (1 if length <= LONGEST_HELD_ROW else 2)

    # The gradients themselves are as large as three rows of float32.
    results = 24 * length / size
    assert tensor_sizes([parameters], shape, dtype) <= 2.4 + results
    for launch in named("finish_parameters", launches):
        assert launch.most_scalar_read <= 64 * SUM_BYTES


@every_width
@pytest.mark.parametrize("length", [32, 512, 1536, LONGEST_HELD_ROW])
def test_the_output_and_the_inputs_gradient_read_a_row_once_in_whole_sectors(length, dtype):
    norm = Norm((70, length))
    x = norm.sample("cpu", "last", dtype)
    _, (forward, backward) = launches_of(lambda: norm.step(x, x, "last", parameters=()))
    assert (forward.vector_read, backward.vector_read) == (x.nbytes, 2 * x.nbytes)
    for launch in forward, backward:
        assert launch.sectors_read * SECTOR_BYTES == launch.vector_read
        assert launch.scalar_read <= 70 * 2 * STATISTICS_BYTES


@every_width
def test_a_few_long_rows_are_shared_among_many_blocks(dtype):
    launches = launches_in_a_step(Norm((8, 65536)), dtype)
    assert all(launch.blocks >= 256 for launch in passes_of(launches))


@pytest.mark.parametrize(("length", "kind"), [(512, 1), (1536, 2), (8192, 2), (511, 0)])
def test_whole_rows_get_the_shorter_kernels(length, kind):
    launches = launches_in_a_step(Norm((8, length)))
    for launch in named("rows_forward", launches) + named("rows_backward", launches):
        assert f"RowKind){kind}" in launch.kernel


def test_a_layer_norm_of_usual_width_takes_four_launches():
    assert list(map(name_of, launches_in_a_step(Norm((4096, 512))))) == [
        *("rows_forward", "rows_backward", "rows_parameters", "finish_parameters")
    ]


@pytest.mark.parametrize(
    "norm",
    [Norm((2, 8, 8192), 8), Norm((2, 8, 4096), 2), Norm((8, 32, 1024), 4, slope=0.25)],
    ids=str,
)
def test_large_groups_make_the_passes_of_batch_norm_in_seven_launches(norm):
    launches = launches_in_a_step(norm)
    assert len(launches) <= 7
    assert tensor_sizes(launches, norm.shape, torch.float32) <= 1.05 * 8


@every_width
@pytest.mark.parametrize(
    "norm",
    [
        Norm((32, 128, 4, 4), 8),
        Norm((64, 32, 4, 4), 32),
        Norm((2048, 512), 8),
        Norm((4096, 8), 1),
        Norm((1024, 256), 32, slope=0.0),
        Norm((64, 256, 2, 2), 32, slope=0.25),
    ],
    ids=str,
)
def test_small_groups_take_four_launches_in_which_most_threads_load(norm, dtype):
    launches = launches_in_a_step(norm, dtype)
    assert len(launches) <= 4
    assert len(passes_of(launches)) == 3
    for launch in passes_of(launches):
        assert launch.threads_reading >= launch.blocks * THREADS / 2, launch.kernel

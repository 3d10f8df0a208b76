"""What the kernels move and launch, as counted by the emulator. Only for the emulator."""

import collections
import itertools
import math
import subprocess

import pytest
import torch

import complexnorm as cn
from complexnorm._kernels import loader

from . import test_paths
from .emulation import launches_of
from .formats import FORMATS, every_format, prepare_step

SHAPES = {"planes": (4, 3, 257, 65), "narrow planes": (64, 8, 3, 12), "columns": (2048, 64)}


def launches_each_way(*arguments, **options):
    forward, backward = prepare_step(*arguments, **options)
    y, first = launches_of(forward)
    return first, launches_of(lambda: backward(y))[1]


def tensor_sizes(launches, shape, dtype):
    return sum(launch.bytes for launch in launches) / (math.prod(shape) * 2 * dtype.itemsize)


@every_format
@pytest.mark.parametrize("name", SHAPES)
@pytest.mark.parametrize(
    ("options", "passes", "most_launches"),
    [
        ({"training": True}, (3, 5), 3),
        ({"training": True, "negative_slope": 0.25}, (3, 5), 3),
        ({"training": False, "learns": False}, (2, 2), 2),
    ],
    ids=["training", "activated", "frozen"],
)
def test_each_direction_makes_the_fewest_passes(options, passes, most_launches, name, form, dtype):
    both = launches_each_way(SHAPES[name], "cpu", form, dtype, **options)
    for launches, expected in zip(both, passes, strict=True):
        assert expected <= tensor_sizes(launches, SHAPES[name], dtype) <= 1.05 * expected
        assert len(launches) <= most_launches
        assert all(launch.on_given_stream for launch in launches)


def test_input_gradient_with_global_statistics_does_not_read_the_input_again():
    _, launches = launches_each_way(SHAPES["planes"], "cpu", training=False)
    assert 4 <= tensor_sizes(launches, SHAPES["planes"], torch.float32) <= 1.05 * 4


@every_format
@pytest.mark.parametrize("name", ["planes", "columns"])
def test_samples_move_in_whole_vectors_even_in_odd_planes(name, form, dtype):
    size = math.prod(SHAPES[name]) * 2 * dtype.itemsize
    forward, backward = launches_each_way(SHAPES[name], "cpu", form, dtype, training=True)
    passes = [launch for launch in forward + backward if "Format<" in launch.kernel]
    for launch, (reads, writes) in zip(passes, [(1, 0), (1, 1), (2, 0), (2, 1)], strict=True):
        assert launch.vector_read >= 0.999 * reads * size
        assert launch.vector_written >= 0.999 * writes * size


@pytest.mark.parametrize(
    "shape", [(4, 1, 640, 368), (4, 32, 257, 65), (4096, 512), (2, 600, 64)], ids=str
)
def test_few_channels_and_many_both_fill_a_large_card(shape):
    norm = cn.ComplexBatchNorm(shape[1]).eval()
    _, launches = launches_of(lambda: norm(torch.zeros(shape, dtype=torch.complex64)))
    assert launches[-1].blocks >= 132  # the multiprocessors of an H100


def compiled_kernels():
    command = ["nm", "--dynamic", "--demangle", "--defined-only", loader.binary("cpu").__file__]
    symbols = (
        line.split(" ", 2) for line in subprocess.check_output(command, text=True).splitlines()
    )
    return {
        name
        for _, kind, name in symbols
        if kind in "TW" and "_kernel" in name and name.endswith(")") and "lambda" not in name
    }


def test_every_kernel_is_reached_and_each_pass_both_by_vectors_and_by_scalars():
    def run_tests():
        for (form, dtype), shape in itertools.product(FORMATS, [(3, 2, 64), (20, 16)]):
            for scalars in (0, 1):
                test_paths.check_shifted(shape, form, dtype, "cpu", scalars)
        test_paths.test_one_singular_weight_among_many_is_found(None, "cpu")
        test_paths.test_phases_of_a_synchronised_layer_add_up_to_the_joined_batch(
            (9, 3, 67), 2, None, "cpu"
        )

    by_kernel = collections.defaultdict(list)
    for launch in launches_of(run_tests)[1]:
        by_kernel[launch.kernel].append(launch)
    assert set(by_kernel) == compiled_kernels()
    for kernel, launches in by_kernel.items():
        if "Format<" not in kernel:
            continue
        aligned, misaligned = launches[:2]
        assert aligned.vector_read > misaligned.vector_read, kernel
        assert aligned.scalar_read < misaligned.scalar_read, kernel
        if "forward_kernel" in kernel or "backward_kernel" in kernel:
            assert aligned.scalar_written == misaligned.vector_written == 0, kernel
            assert aligned.vector_written == misaligned.scalar_written > 0, kernel

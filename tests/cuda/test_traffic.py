"""What the kernels move and launch, as counted by the emulator. Only for the emulator."""

import math
import re
import subprocess
from functools import partial

import pytest
import torch

import complexnorm as cn
from complexnorm._backends import loader
from tests.support import binding, mod_relu, oracle
from tests.support.forms import as_leaf, channels_last, map_parts, parts_of, to_form
from tests.support.per_sample import Norm

from . import test_paths
from .emulation import launches_of
from .formats import FORMATS, every_format, prepare_step, sample

SHAPES = {"planes": (4, 3, 257, 65), "narrow planes": (64, 8, 3, 12), "columns": (2048, 64)}
# Channels that several blocks share, and channels that fit in one.
SPLIT, WHOLE = (2, 3, 128, 65), (2, 3, 8, 8)
MULTIPROCESSORS = 132  # of an H100
WITHOUT_LAUNCH = r"aten::(empty|new_empty|detach|view|as_strided)"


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


@pytest.mark.parametrize("name", SHAPES)
@pytest.mark.parametrize("is_shared", [False, True])
def test_mod_relu_makes_one_pass_each_way(name, is_shared):
    z = as_leaf(oracle.sample(shape := SHAPES[name]))
    y, forward = launches_of(lambda: cn.ModReLU(1 if is_shared else shape[1])(z))
    _, backward = launches_of(lambda: y.backward(z.detach()))
    for launches, (count, passes) in ((forward, (1, 2)), (backward, (2, 3))):
        assert len(launches) == count
        assert passes <= tensor_sizes(launches, shape, torch.float32) <= 1.05 * passes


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
        # What the moments have read for their pivots counts as scalars.
        assert launch.vector_read >= (0.94 if "moments" in launch.kernel else 0.999) * reads * size
        assert launch.vector_written >= 0.999 * writes * size


@pytest.mark.parametrize(
    "shape", [(4, 1, 640, 368), (4, 32, 257, 65), (4096, 512), (2, 600, 64)], ids=str
)
def test_few_channels_and_many_both_fill_a_large_card(shape):
    norm = cn.ComplexBatchNorm(shape[1]).eval()
    _, launches = launches_of(lambda: norm(torch.zeros(shape, dtype=torch.complex64)))
    assert launches[-1].blocks >= 3 * MULTIPROCESSORS


@pytest.mark.parametrize(
    ("shape", "form", "dtype", "per_multiprocessor"),
    [
        ((4, 32, 257, 65), "pair", torch.bfloat16, 3),
        ((4, 8, 257, 65), "last", torch.float32, 3),
        ((8192, 64), "last", torch.float32, 1.9),
    ],
    ids=str,
)
def test_layers_of_middle_size_get_smaller_blocks(shape, form, dtype, per_multiprocessor):
    x = to_form(torch.zeros(shape, dtype=torch.complex64), form, dtype)
    _, launches = launches_of(lambda: binding.moments(x, form))
    assert launches[0].blocks >= per_multiprocessor * MULTIPROCESSORS


@pytest.mark.parametrize("form", ["last", "pair"])
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32], ids=str)
def test_only_blocks_that_float32_cannot_serve_are_read_again(form, dtype):
    shape = (2, 4, 2048)
    z = oracle.sample(shape)
    for hard_channels in range(3):
        z[:, :hard_channels] = z[:, :hard_channels].real * (1 + 1j)
        _, launches = launches_of(partial(binding.moments, to_form(z, form, dtype), form))
        assert tensor_sizes(launches, shape, dtype) == pytest.approx(1 + hard_channels / 4, 0.02)


@pytest.mark.parametrize("order", [torch.clone, channels_last])
def test_ordinary_float32_data_is_read_once_by_the_moments(order):
    """Images with a mean, a bright first row, unequal parts and correlations of up to 0.5."""
    re, noise = torch.randn(2, *(shape := (4, 32, 64, 64)))
    re[:, :, 0] += 10
    correlation = torch.linspace(-0.4, 0.4, 32)[:, None, None]
    z = order(torch.complex(re + 100, 5 * (correlation * re + noise)))
    _, (moments, _) = launches_of(lambda: binding.moments(z))
    assert moments.vector_read / (8 * math.prod(shape)) == pytest.approx(1, abs=0.05)


@every_format
@pytest.mark.parametrize("training", [True, False])
@pytest.mark.parametrize("shape", [(2, 16, 8, 8), (2, 3, 65, 17), (64, 45)], ids=str)
def test_blocks_that_hold_whole_channels_need_one_launch_and_no_scratch(
    shape, training, form, dtype
):
    cn.scratch.reset_peak()
    both = launches_each_way(shape, "cpu", form, dtype, training=training, negative_slope=0.25)
    assert [len(launches) for launches in both] == [1, 1]
    assert cn.scratch.stats()["peak"] == 0


def launches_in_a_step(layer, form, shape):
    """Ours, and the ops of torch's that would be launches too on a GPU."""
    x, g = (sample(shape, "cpu", form, torch.float32, seed) for seed in (0, 1))
    inputs = parts_of(as_leaf(x))

    def step():
        torch.autograd.grad(layer(*inputs), (*inputs, *layer.parameters()), parts_of(g))

    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        _, ours = launches_of(step)
    names = (event.name for event in profile.events() if event.name.startswith("aten::"))
    return len(ours), [name for name in names if not re.match(WITHOUT_LAUNCH, name)]


@pytest.mark.parametrize(
    ("shape", "slopes", "expected"),
    [(SPLIT, 3, 6), (SPLIT, 1, 6), (WHOLE, 3, 2), (WHOLE, 1, 3)],
    ids=str,
)
def test_prelu_adds_a_launch_only_to_sum_a_shared_slope_after_a_fused_kernel(
    shape, slopes, expected
):
    norm = cn.ComplexBatchNorm(3, activation=torch.nn.PReLU(slopes))
    norm.load_state_dict(norm.state_dict())  # or the first call would check the new weight
    assert launches_in_a_step(norm, "complex", shape) == (expected, [])


@pytest.mark.parametrize(
    ("name", "form", "features"),
    [
        ("se_dcunet", "pair", 3),
        ("complexpytorch", "complex", 3),
        ("torchcvnn", "complex", 3),
        ("frcrn", "last", 3),
        ("dccrn", "halves", 6),
    ],
)
@pytest.mark.parametrize(("shape", "expected"), [(SPLIT, 6), (WHOLE, 2)], ids=str)
def test_drop_ins_add_no_launch(shape, expected, name, form, features):
    layer = cn.compat.drop_in(name, num_features=features)
    assert launches_in_a_step(layer, form, shape) == (expected, [])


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


def last_launch_of_each_kernel(scalars):
    """Run every kernel, on inputs that start so many scalars past a vector boundary."""

    def run():
        norm = cn.ComplexBatchNorm(3, momentum=None, activation=torch.nn.PReLU())
        norm(oracle.sample(WHOLE)).abs().sum().backward()
        test_paths.test_one_singular_weight_among_many_is_found(None, "cpu")
        test_paths.test_phases_of_a_synchronised_layer_add_up_to_the_joined_batch(
            (9, 3, 67), 2, None, "cpu"
        )
        Norm((2101, 32)).check_sample("cpu")
        for form, dtype in FORMATS:
            Norm((2, 4, 20), 2, slope=0.25).check_sample("cpu", form, dtype, channels_last)
            Norm((300, 31)).check_sample("cpu", form, dtype)
            for norm in Norm((300, 32)), Norm((2, 8192)), Norm((2, 4, 32), 2), Norm((2, 16), 2):
                x = norm.sample("cpu", form, dtype)
                x = map_parts(partial(test_paths.shifted, scalars=scalars), x)
                norm.check(x, x, form, dtype)
            for shape in [(3, 2, 64), (20, 16), (2, 1, 16384), (20, 8, 2)]:
                test_paths.check_shifted(shape, form, dtype, "cpu", scalars)
            for shape in [(3, 2, 64), (20, 16), (20, 8, 2)]:
                x = map_parts(
                    partial(test_paths.shifted, scalars=scalars), sample(shape, "cpu", form, dtype)
                )
                mod_relu.check(
                    x,
                    x,
                    mod_relu.biases(shape[1], dtype=torch.promote_types(dtype, torch.float32)),
                    form,
                    dtype,
                )

    return {launch.kernel: launch for launch in launches_of(run)[1]}


def test_every_kernel_is_reached_and_each_pass_both_by_vectors_and_by_scalars():
    all_aligned, all_misaligned = map(last_launch_of_each_kernel, (0, 1))
    assert set(all_aligned) == compiled_kernels()
    only_aligned = {name for name in all_aligned if re.search(r"RowKind\)[12]", name)}
    for kernel in (name for name in set(all_aligned) - only_aligned if "Format<" in name):
        aligned, misaligned = all_aligned[kernel], all_misaligned[kernel]
        assert aligned.vector_read > misaligned.vector_read, kernel
        assert aligned.scalar_read < misaligned.scalar_read, kernel
        if re.search(
            "backward_kernel|rows_forward|mod_relu", kernel
        ):  # which store to a new tensor
            assert aligned.vector_written == misaligned.vector_written > 0, kernel
        elif "forward_kernel" in kernel:  # whose last launch works in place
            statistics = aligned.scalar_written if "fused_forward" in kernel else 0
            assert aligned.scalar_written - statistics == misaligned.vector_written == 0, kernel
            assert aligned.vector_written == misaligned.scalar_written - statistics > 0, kernel

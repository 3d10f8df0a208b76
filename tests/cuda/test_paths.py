"""Shapes and addresses at the edges of the CUDA kernels' tiling. For the emulator and for a GPU."""

import itertools
import mmap

import pytest
import torch

import complexnorm as cn
from complexnorm import ops
from complexnorm._backends import ops as kernels
from tests.kernels.test_layouts import check_against_oracle
from tests.support import binding, oracle
from tests.support.forms import channels_last, map_parts, parts_of, to_complex, to_form
from tests.support.per_sample import Norm

from .formats import every_format, prepare_step, sample

# A pack has 1 to 8 samples, and a block has 256 threads. Planes start at 16 samples. A channel is
# split among blocks from 4096 packs of planes or 4 KiB of a column on; below that, and if its
# planes are not tiny, one launch runs all phases.
SHAPES = {
    "aligned planes": (3, 2, 64),
    "odd planes": (9, 3, 257),
    "shortest planes": (70, 2, 17),
    "pieces of a plane": (2, 2, 32771),
    "groups of planes": (67, 1, 515),
    "aligned columns": (70, 40),
    "odd columns": (37, 35),
    "two columns": (300, 2),
    "groups of rows": (2051, 33),
    "tiny planes": (2051, 3, 15),
    "whole rounds of planes and a rest": (3, 2, 16400),
    "whole rounds of columns and a rest": (2100, 40),
}


@every_format
@pytest.mark.parametrize(
    "name",
    [pytest.param(name, marks=[pytest.mark.sanitized] if "odd" in name else []) for name in SHAPES],
)
def test_every_format_in_every_tiling(name, form, dtype, device):
    x, g = (sample(SHAPES[name], device, form, dtype, seed) for seed in (0, 1))
    check_against_oracle(x, g, form, dtype, training=True, slope=0.25)
    check_against_oracle(x, g, form, dtype, training=False, slope=0.25, inplace=True)


# A block holds 1 to 128 rows, or a piece of one, of up to 4096 samples (1536 in float64). It keeps
# the parameters of up to 1024 channels (256) in shared memory. Groups that it can hold run as rows.
PER_SAMPLE = {
    "odd instances in one launch": Norm((3, 2, 4099), 2, slope=0.25),
    "odd groups": Norm((3, 6, 1371), 2, slope=0.25),
    "odd groups, channels last": Norm((3, 35, 3), 5, slope=0.25),
    "many entries, channels last": Norm((131, 6, 4), 2, slope=0.25),
    "odd groups as rows, with an activation": Norm((3, 6, 37), 2, slope=0.25),
    "many entries of activated rows": Norm((600, 6, 4), 2, slope=0.25),
    "slices of planes": Norm((600, 2, 16), 1, slope=0.25),
    "more groups than a slice has room for": Norm((70, 111), 37, statistic="circular", slope=0.25),
    "one wide group": Norm((2, 600, 17), 1),
    "split groups": Norm((2, 2, 33001), 1),
    "odd groups as rows": Norm((5, 6, 37), 3),
    "groups of tokens": Norm((301, 24), 3),
    "blocks that start at any group": Norm((111, 56, 2), 7),
    "groups whose parameters fill shared memory": Norm((2, 2048), 2, slope=0.25),
    "groups whose parameters fill it in float64": Norm((2, 512), 2, slope=0.25),
    "groups with their parameters in scratch": Norm((2, 2060), 2, slope=0.25),
    "odd short rows": Norm((67, 13)),
    "several rows for each warp": Norm((2101, 32)),
    "odd rows": Norm((11, 301)),
    "the longest row of a block": Norm((3, 4096)),
    "odd rows in pieces": Norm((3, 4099), statistic="rms"),
    "aligned rows in pieces": Norm((2, 8200)),
}


@every_format
@pytest.mark.parametrize(
    "name",
    [pytest.param(n, marks=[pytest.mark.sanitized] if "odd" in n else []) for n in PER_SAMPLE],
)
def test_per_sample_norms_in_every_format_and_tiling(name, form, dtype, device):
    arrange = channels_last if "channels last" in name else None
    PER_SAMPLE[name].check_sample(device, form, dtype, arrange)


@pytest.mark.parametrize("dtype", [torch.float16, torch.float32], ids=str)
@pytest.mark.parametrize("length", [32, 4104])
def test_a_row_that_needs_float64_gets_it_and_does_not_change_its_neighbours(length, dtype, device):
    norm = Norm((8, length))
    z = oracle.sample(norm.shape, device)
    plain = norm.ours(to_form(z, "last", dtype), "last")
    z[4] = z[4].real * (100 + 70j) + 0.1 * z[5]
    x = to_form(z, "last", dtype)
    y, expected = norm.ours(x, "last"), norm.exact(to_complex(x, "last"))
    # Whitening magnifies the rounding of float32 products by the ratio of the row's two spreads.
    oracle.assert_close(to_complex(y, "last"), expected, dtype, 1 if dtype.itemsize == 2 else 100)
    assert torch.equal(y[:4], plain[:4])


@pytest.mark.parametrize(
    ("norm", "arrange"),
    [
        (Norm((5, 8200)), torch.clone),
        (Norm((2101, 70)), torch.clone),
        (Norm((2101, 24), 3), torch.clone),
        (Norm((2101, 6, 4), 2, slope=0.25), torch.clone),
        (Norm((131, 6, 4), 2, slope=0.25), channels_last),
    ],
    ids=lambda value: getattr(value, "__name__", str(value)),
)
def test_waves_of_rows_or_entries_give_the_same_bits(norm, arrange, device, on_cuda_kernels):
    x, g = (arrange(norm.sample(device, seed=seed)) for seed in (0, 1))
    parameters = norm.parameters(device)
    cn.scratch.reset_peak()
    expected = norm.step(x, g, "complex", parameters)
    unlimited = cn.scratch.stats()["peak"]
    # A table of parameters in scratch is not cut into waves.
    table = 24 * norm.shape[1] if norm.shape[1] > 1024 else 0
    cn.scratch.set_limit(table + (unlimited - table) // 2)
    cn.scratch.reset_peak()
    torch.testing.assert_close(norm.step(x, g, "complex", parameters), expected, rtol=0, atol=0)
    if on_cuda_kernels or norm.shape[0] > 5:  # to the CPU kernels, five rows are always one wave
        assert cn.scratch.stats()["peak"] < unlimited


def shifted(tensor, scalars):
    memory = tensor.new_empty(tensor.numel() + scalars)
    return memory[scalars:].view(tensor.shape).copy_(tensor)


@every_format
@pytest.mark.parametrize("shape", [(70, 32), (9, 1536), (2, 8200)], ids=str)
def test_whole_rows_give_the_bits_of_misaligned_ones(shape, form, dtype, device):
    norm = Norm(shape)
    x, parameters = norm.sample(device, form, dtype), norm.parameters(device)
    moved = map_parts(lambda part: shifted(part, 2 if form == "last" else 1), x)
    found = norm.ours(moved, form, *parameters), norm.step(x, moved, form, parameters)
    expected = norm.ours(x, form, *parameters), norm.step(x, x, form, parameters)
    torch.testing.assert_close(found, expected, rtol=0, atol=0)


def check_raw_step(x, g, form, dtype):
    """Ends with a forward in place, which is the one way for an output to lie anywhere."""
    z = to_complex(x, form).clone().requires_grad_()
    expected = oracle.batch_norm(z)
    y, statistics = binding.forward(call := binding.call(x, form))
    dx = binding.backward(call, statistics, g, "input")
    kernels.forward(binding.call(x, form, inplace=True))
    (expected_dx,) = torch.autograd.grad(expected, z, to_complex(g, form))
    for found, truth in ((y, expected), (parts_of(x), expected), (dx, expected_dx)):
        oracle.assert_close(to_complex(found if form == "pair" else found[0], form), truth, dtype)


def check_shifted(shape, form, dtype, device, scalars):
    tensors = (sample(shape, device, form, dtype, seed) for seed in range(2))
    check_raw_step(
        *(map_parts(lambda part: shifted(part, scalars), t) for t in tensors), form, dtype
    )


@pytest.mark.sanitized
@every_format
@pytest.mark.parametrize("shape", [(3, 2, 64), (3, 2, 67), (20, 16), (20, 8, 2)], ids=str)
def test_tensors_may_start_at_any_distance_from_a_vector_boundary(shape, form, dtype, device):
    for scalars in range(16 // dtype.itemsize):
        check_shifted(shape, form, dtype, device, scalars)
    distances = itertools.count()  # and each part of each tensor at another
    tensors = (sample(shape, device, form, dtype, seed) for seed in range(2))
    check_raw_step(
        *(map_parts(lambda part: shifted(part, next(distances)), t) for t in tensors), form, dtype
    )


def test_a_block_may_hold_nothing_but_a_spare_pack(device):
    # 17 pieces of 544 packs of 8 samples hold this plane, and the 18th is for a shifted one.
    shape = (1, 1, 17 * 544 * 8 - 1)
    x, g = (sample(shape, device, "pair", torch.bfloat16, seed) for seed in (0, 1))
    check_against_oracle(x, g, "pair", torch.bfloat16, training=True)


@pytest.mark.parametrize(
    "shape",
    [
        (12, 66_000),  # with fewer rows, some channel is too ill-conditioned for the tolerance
        (66_000, 3),
        (66_000, 2, 17),
        pytest.param((2, 66_000, 16), marks=pytest.mark.slow),
    ],
    ids=str,
)
def test_more_channels_or_rows_than_a_grids_second_axis_can_count(shape, device):
    x, g = (oracle.sample(shape, device, torch.complex128, seed) for seed in (0, 1))
    check_against_oracle(x, g, "complex", torch.float64, training=True)


KERNEL_CALLS = ("complexnorm::forward", "complexnorm::backward")


def far_apart(like, axis, count):
    """`count` tensors like `like`, in which the ends of `axis` are over 2^32 scalars apart."""
    strides = list(like.movedim(axis, 0).contiguous().movedim(0, axis).stride())
    gap = 8 * (strides[axis] // 8 + 1)
    strides[axis] = 2**32 // (like.shape[axis] * 2 // 3) + 9
    scalars = strides[axis] * (like.shape[axis] - 1) + count * gap
    if like.is_cuda:
        memory = like.new_empty(scalars)
    else:  # address space alone: only the pages that are touched take memory
        flags = mmap.MAP_PRIVATE | getattr(mmap, "MAP_NORESERVE", 0x4000)
        pages = mmap.mmap(-1, scalars * like.itemsize, flags)
        pages.madvise(mmap.MADV_NOHUGEPAGE)
        memory = torch.frombuffer(pages, dtype=like.dtype)
    return [memory.as_strided(like.shape, strides, i * gap) for i in range(count)]


@pytest.mark.parametrize(
    ("shape", "axis"),
    [((3, 2, 67), 0), ((3, 2, 9001), 0), ((2, 3, 67), 1), ((9, 5), 0), ((2100, 32), 0)],
    ids=["rows of a block", "blocks of planes", "channels", "rows of columns", "blocks of columns"],
)
def test_offsets_past_32_bits(shape, axis, device):
    x, g = (sample(shape, device, "last", torch.float16, seed) for seed in (0, 1))
    if device.type == "cuda":
        torch.cuda.empty_cache()
        if torch.cuda.mem_get_info()[0] < 14e9:
            pytest.skip("needs a GPU with 14 GB free")
    far_x, far_g = far_apart(x, axis, 2)
    assert far_x.stride(axis) * (shape[axis] - 1) > 2**32
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        check_raw_step(far_x.copy_(x), far_g.copy_(g), "last", torch.float16)
    ours = [event for event in profile.events() if event.name in KERNEL_CALLS]
    assert len(ours) == 3
    # Nothing was moved to a nearer place first.
    assert all(child.name != "aten::copy_" for event in ours for child in event.cpu_children)


@pytest.mark.slow
@pytest.mark.timeout(2400)
def test_more_samples_in_a_channel_than_32_bits_can_count(device):
    plane, rows = sample((1, 1, 2**16), device, "last", torch.bfloat16), 2**16 + 1
    moments = binding.moments(plane.expand(rows, -1, -1, -1), "last")
    mean, cov = oracle.moments(to_complex(plane, "last"))
    assert moments[0, 0] == rows * 2**16
    # 16-bit data is summed in float32. Leaving one row out of M2 would exceed this tolerance.
    oracle.assert_close(moments[:, 1:3], mean, torch.float32)
    oracle.assert_close(moments[0, 3:] / moments[0, 0], cov.flatten()[[0, 1, 3]], torch.float32)


def check_waves_give_the_same_bits(step, channels, wave):
    cn.scratch.reset_peak()
    expected = step()
    per_channel = cn.scratch.stats()["peak"] // channels
    assert per_channel > 0  # a call without scratch has no waves
    cn.scratch.set_limit(wave * per_channel)
    torch.testing.assert_close(step(), expected, rtol=0, atol=0)


@every_format
@pytest.mark.parametrize(
    ("shape", "wave"),
    [((1, 3, 32771), 2), ((1030, 5), 1), ((1030, 37), 17), ((40, 11, 3), 3)],
    ids=str,
)
def test_waves_of_any_number_of_channels_give_the_same_bits(shape, wave, form, dtype, device):
    def step():
        forward, backward = prepare_step(
            shape, device, form, dtype, inplace=True, training=True, negative_slope=0.25
        )
        y = forward()
        return y, backward(y)

    check_waves_give_the_same_bits(step, shape[1], wave)


@pytest.mark.parametrize("wave", [1, 3])
def test_a_column_that_needs_float64_does_not_change_its_neighbours(wave, device):
    z = oracle.sample((1030, 8), device)
    z[:, 4] = z[:, 4].real * (100 + 70j)
    x = to_form(z, "last", torch.float16)
    check_waves_give_the_same_bits(lambda: binding.moments(x, "last"), 8, wave)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32, torch.float64], ids=str)
@pytest.mark.parametrize("slope_shape", [(), (1,), (300,)], ids=str)
@pytest.mark.parametrize("shape", [(9, 300), (5, 300, 2), (0, 300)], ids=str)
def test_kernels_give_the_slopes_gradient_in_its_own_shape_and_dtype(
    shape, slope_shape, dtype, device
):
    x, g = (oracle.sample(shape, device, torch.complex128, seed) for seed in (0, 1))
    slope = torch.full(slope_shape, 0.25, dtype=dtype, device=device)
    _, statistics = binding.forward(call := binding.call(x, slope=slope))
    negative_parts = torch.view_as_real(oracle.batch_norm(x) if x.numel() else x).clamp(max=0)
    terms = (negative_parts * torch.view_as_real(g)).transpose(0, 1).flatten(1).sum(1)
    for wanted in [["slope"], ["input", "slope"]]:
        found = binding.backward(call, statistics, g, *wanted)[-1]
        assert (found.shape, found.dtype) == (slope_shape, dtype)
        oracle.assert_close(found, terms.sum_to_size(slope_shape), dtype)


def test_a_shared_slopes_gradient_has_the_same_bits_in_waves(device):
    x, g = (oracle.sample((5, 300, 2), device, torch.complex128, seed) for seed in (0, 1))
    slope = torch.tensor([0.25], dtype=torch.float64, device=device, requires_grad=True)

    def step():
        y = ops.complex_batch_norm(
            x.requires_grad_(), None, None, training=True, negative_slope=slope
        )
        return torch.autograd.grad(y, (x, slope), g)

    check_waves_give_the_same_bits(step, 300, 47)


@pytest.mark.sanitized
@pytest.mark.parametrize("shape", [(9, 3, 67), (1100, 35)], ids=str)
@pytest.mark.parametrize("first_share", [2, 0])
@pytest.mark.parametrize("limit", [None, 1300])
def test_phases_of_a_synchronised_layer_add_up_to_the_joined_batch(
    shape, first_share, limit, device
):
    cn.scratch.set_limit(limit)
    x, g = (oracle.sample(shape, device, torch.complex128, seed) for seed in (0, 1))
    sizes = [first_share, shape[0] - first_share]
    state = oracle.random_state(shape[1], device, torch.float64)
    weight, bias = state["weight"].requires_grad_(), state["bias"].requires_grad_()
    y = oracle.batch_norm(x.requires_grad_(), **state, negative_slope=0.25)
    dx, dweight, dbias = torch.autograd.grad(y, (x, weight, bias), g)

    xs, gs = x.detach().split(sizes), g.split(sizes)
    calls = [binding.call(part, weight=weight, bias=bias, negative_slope=0.25) for part in xs]
    gathered = torch.cat([binding.moments(part) for part in xs])
    ys, statistics = zip(*[binding.forward(call, gathered) for call in calls], strict=True)
    ranks = list(zip(calls, statistics, gs, strict=True))
    sums = torch.stack([binding.backward(*rank, "sums")[0] for rank in ranks])
    dxs = [binding.backward(*rank, "input", all_sums=sums.sum(0))[0] for rank in ranks]

    oracle.assert_close(torch.cat([part for (part,) in ys]), y, torch.float64)
    oracle.assert_close(torch.cat(dxs), dx, torch.float64)
    oracle.assert_close(sums.sum(0), torch.cat([dweight.flatten(1), dbias], 1), torch.float64)


@pytest.mark.sanitized
@pytest.mark.parametrize("singular", [None, 0, 31, 255, 256, 699])
def test_one_singular_weight_among_many_is_found(singular, device):
    weight = torch.eye(2, device=device).repeat(700, 1, 1)
    if singular is not None:
        weight[singular] = 1
    call = binding.call(oracle.sample((2, 700), device), weight=weight)
    assert kernels.is_invertible(call) == (singular is None)

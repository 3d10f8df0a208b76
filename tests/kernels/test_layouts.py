"""Every form, shape, dtype and arrangement in memory gives the same answer."""

import contextlib

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import complexnorm as cn
from complexnorm import ops
from tests.support import binding, mod_relu, oracle
from tests.support.forms import (
    FORMS,
    as_leaf,
    channels_last,
    layout_of,
    map_parts,
    parts_of,
    to_complex,
    to_form,
)
from tests.support.per_sample import Norm

DTYPES = (torch.float32, torch.float64, torch.float16, torch.bfloat16)


def around(*sizes):
    return st.sampled_from(sorted({size + step for size in sizes for step in (-1, 0, 1)}))


# Vectors hold 2 to 16 samples, and sums are flushed every 16 vectors or rows. A block of planes has
# at most 16 rows, 128 channels, and 8192 samples of each. One of columns has at most 512 rows and
# 128 columns. Planes below 16 samples must be adjacent, and are taken as columns, except those from
# 8 on in at most 32 rows.
PLANES = st.tuples(st.integers(2, 4), st.integers(1, 3), around(8, 16, 32, 256, 8192, 16384))
STACKED_PLANES = st.tuples(around(16, 482, 964), st.integers(1, 2), st.just(17))
ADJACENT_PLANES = st.tuples(around(16, 32), around(55, 128), st.sampled_from([16, 37]))
COLUMNS = st.tuples(
    around(16, 32), around(2, 4, 8, 16, 32, 128, 256), st.sampled_from([1, 1, 2, 3, 8, 15])
)
TALL_COLUMNS = st.tuples(around(512, 1024, 2048, 8192), st.sampled_from([2, 3, 4, 16]), st.just(1))


def check_against_oracle(x, g, form, dtype, training, slope=None, inplace=False, channel_dim=1):
    """x and g are in `form`, with any strides."""
    z, gz = (to_complex(t, form, channel_dim).detach() for t in (x, g))
    real = torch.promote_types(dtype, torch.float32)
    state = oracle.random_state(z.shape[channel_dim], z.device, real)
    parameters = as_leaf((state["weight"], state["bias"]))
    state["weight"], state["bias"] = parameters
    options = {"training": training, "negative_slope": slope, "channel_dim": channel_dim}
    exact = oracle.batch_norm(z.requires_grad_(), **state, **options)

    x = as_leaf(x)
    overwritable = map_parts(torch.clone, x) if inplace else x
    y = ops.complex_batch_norm(
        overwritable, **state, **options, layout=layout_of(form), inplace=inplace
    )
    assert parts_of(y)[0].dtype == parts_of(x)[0].dtype
    found = to_complex(y, form, channel_dim)
    oracle.assert_close(found, exact, dtype)

    if slope is not None:  # rounding may put a value on the other side of zero: follow the kernel
        signs = torch.view_as_real(found.detach()) > 0
        linear = oracle.batch_norm(z, **state, **{**options, "negative_slope": None})
        linear = torch.view_as_real(linear)
        exact = torch.view_as_complex(torch.where(signs, linear, slope * linear).contiguous())
    expected = torch.autograd.grad(exact, (z, *parameters), gz)
    *dx, dweight, dbias = torch.autograd.grad(parts_of(y), (*parts_of(x), *parameters), parts_of(g))
    # In place, backward starts from a rounded output. Rounding errors add up as a random walk.
    slack = 4 if inplace else 1
    oracle.assert_close(
        to_complex(dx if form == "pair" else dx[0], form, channel_dim), expected[0], dtype, slack
    )
    root = (z.numel() / z.shape[channel_dim]) ** 0.5
    oracle.assert_close(dweight / root, expected[1] / root, dtype if inplace else real, slack)
    oracle.assert_close(dbias / root, expected[2] / root, real)


@settings(max_examples=150)
@given(
    shape=st.one_of(PLANES, STACKED_PLANES, ADJACENT_PLANES, COLUMNS, TALL_COLUMNS),
    form=st.sampled_from(FORMS),
    dtype=st.sampled_from(DTYPES),
    training=st.booleans(),
    slope=st.sampled_from([None, 0.25]),
    inplace=st.booleans(),
)
def test_shapes_around_every_vector_and_tile_size(
    shape, form, dtype, training, slope, inplace, device, isa
):
    if form == "complex" and dtype.itemsize == 2:
        form = "last"  # the same memory
    x, g = (to_form(oracle.sample(shape, device, seed=seed), form, dtype) for seed in (0, 1))
    check_against_oracle(x, g, form, dtype, training, slope, inplace)


@st.composite
def rearranged(draw, tensor):
    """The same values with another order of axes, gaps, an offset, and a lazy conjugate or sign."""
    order = draw(st.permutations(range(tensor.ndim)))
    gaps = draw(st.booleans())
    strides, reach = [0] * tensor.ndim, draw(st.sampled_from([1, 2])) if gaps else 1
    for axis in order:
        strides[axis] = reach
        reach *= tensor.shape[axis] + (draw(st.sampled_from([0, 0, 1])) if gaps else 0)
    offset = draw(st.integers(0, 3))
    memory = torch.full((offset + reach,), torch.nan, dtype=tensor.dtype, device=tensor.device)
    view = memory.as_strided(tensor.shape, strides, offset)
    if draw(st.booleans()):
        view = view.conj() if view.is_complex() else torch._neg_view(view)
    return view.copy_(tensor)


@settings(max_examples=400)
@given(data=st.data(), form=st.sampled_from(FORMS), training=st.booleans())
def test_any_strides_of_input_and_gradient(data, form, training, device):
    others = data.draw(st.lists(st.sampled_from([1, 2, 3, 17, 65]), max_size=2))
    shape = data.draw(st.permutations([7, *others]))
    position = data.draw(st.integers(0, len(shape)))
    shape.insert(position, data.draw(st.integers(1, 3)))
    x, g = (
        map_parts(
            lambda part: data.draw(rearranged(part)),
            to_form(oracle.sample(shape, device, torch.complex128, seed), form, None, position),
        )
        for seed in (0, 1)
    )
    check_against_oracle(x, g, form, torch.float64, training, channel_dim=position)


def test_real_and_imaginary_views_of_one_tensor_as_a_pair(device):
    x, g = (oracle.sample((4, 3, 70), device, seed=seed) for seed in (0, 1))
    check_against_oracle((x.real, x.imag), (g.imag, g.real), "pair", torch.float32, True)


@pytest.mark.parametrize("axis", range(3))
def test_parts_whose_strides_differ_in_one_axis(axis, device):
    (re, im), g = (to_form(oracle.sample((4, 4, 4), device, seed=seed), "pair") for seed in (0, 1))
    re, im = re.movedim(0, axis), im.repeat_interleave(2, 0)[::2].movedim(0, axis)
    check_against_oracle((re, im), g, "pair", torch.float32, True)


def test_expanded_input(device):
    x = oracle.sample((9, 3, 1), device).expand(9, 3, 20)
    check_against_oracle(x, oracle.sample(x.shape, device, seed=1), "complex", torch.float32, True)


@pytest.mark.filterwarnings("ignore:ComplexHalf")
def test_complex32(device, backend):
    x, g = (oracle.sample((4, 3, 70), device, torch.complex32, seed) for seed in (0, 1))
    check_against_oracle(x, g, "complex", torch.float16, True)


@pytest.mark.parametrize("form", FORMS)
def test_negative_channel_dim_refers_to_the_complex_shape(form, device, backend):
    z = oracle.sample((4, 5, 3), device)
    norm = cn.ComplexBatchNorm(3, layout=layout_of(form), channel_dim=-1, device=device)
    y = norm(to_form(z, form, channel_dim=2))
    oracle.assert_close(to_complex(y, form, channel_dim=2), oracle.layer_output(norm, z))


def dense_inputs(form, device):
    x = to_form(oracle.sample((2, 3, 5, 4), device), form)
    yield x
    if form == "last":
        yield x.movedim(1, -2).contiguous().movedim(-2, 1)
    yield map_parts(channels_last, x)


@pytest.mark.parametrize("form", FORMS)
def test_output_keeps_the_memory_format(form, device, backend):
    norm = cn.ComplexBatchNorm2d(3, layout=layout_of(form), device=device)
    for x in dense_inputs(form, device):
        assert [y.stride() for y in parts_of(norm(x))] == [part.stride() for part in parts_of(x)]


@contextlib.contextmanager
def copies_made():
    copies = []
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        yield copies
    copies += [event for event in profile.events() if event.name == "aten::copy_"]


def test_moments_of_a_batch_expanded_from_one_row_need_no_copy(device):
    x = oracle.sample((1, 3, 100), device).expand(7, -1, -1)
    with copies_made() as copies:
        moments = binding.moments(x)
    assert not copies
    assert moments[:, 0].tolist() == [700] * 3
    oracle.assert_close(moments[:, 1:3], oracle.moments(x)[0])


@pytest.mark.parametrize("form", FORMS)
def test_contiguous_and_channels_last_are_not_copied(form, device):
    norm = cn.ComplexBatchNorm2d(3, layout=layout_of(form), device=device)

    def copies(x):
        x = as_leaf(x)
        with copies_made() as made:
            y = parts_of(norm(x))
            torch.autograd.grad(y, parts_of(x), y)
        return len(made)

    norm(next(iter(dense_inputs(form, device))))  # a new layer checks its weight
    for x in dense_inputs(form, device):
        assert copies(x) == 0
    assert copies(map_parts(lambda part: part[:, :, ::2], x)) > 0


@pytest.mark.parametrize("plane", [16, 63])
def test_planes_with_gaps_between_them_are_not_copied(plane, device):
    x = oracle.sample((5, 3, 70), device)[..., :plane]
    with copies_made() as copies:
        moments = binding.moments(x)
    assert not copies
    oracle.assert_close(moments[:, 1:3], oracle.moments(x)[0])


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize("shape", [(601, 2), (256, 4), (301, 2, 2), (17001, 2)], ids=str)
def test_narrow_halves_whose_rows_are_folded(shape, dtype, device, isa):
    x, g = (to_form(oracle.sample(shape, device, seed=seed), "halves", dtype) for seed in (0, 1))
    check_against_oracle(x, g, "halves", dtype, training=True, slope=0.25, inplace=True)
    mod_relu.check(x, g, mod_relu.biases(shape[1], device=device), "halves", dtype)
    Norm((3, shape[1], 700), 2).check_sample(device, "halves", dtype, channels_last)


@pytest.mark.cpu_kernels
def test_narrow_halves_are_folded_also_in_waves(isa):
    """Rows with a gap between them are not folded, and so are summed in another order."""
    x = to_form(oracle.sample((2000, 4)), "halves")
    cn.scratch.reset_peak()
    expected = binding.moments(x, "halves")
    cn.scratch.set_limit(cn.scratch.stats()["peak"] // 2)
    assert torch.equal(binding.moments(x, "halves"), expected)
    cn.scratch.set_limit(None)
    assert not torch.equal(binding.moments(x.repeat(1, 2)[:, :8], "halves"), expected)


@pytest.mark.cpu_kernels
@pytest.mark.parametrize("slope", [None, 0.25])
def test_an_activation_does_not_take_small_groups_from_the_engine_of_rows(slope):
    """Rows need scratch for their columns alone. Cells would take half the input, 256 KiB."""
    norm = Norm((1024, 64), 8, slope=slope)
    cn.scratch.reset_peak()
    norm.ours(norm.sample("cpu"), "complex", *norm.parameters("cpu"))
    assert cn.scratch.stats()["peak"] < 64 << 10


@pytest.mark.cpu_kernels
@pytest.mark.parametrize(("correlation", "is_exact"), [(0.3, False), (0.99, True)])
def test_long_planes_are_summed_in_float32_unless_they_are_correlated(correlation, is_exact, isa):
    re, noise = torch.randn(2, 1, 1, 4096)
    z = torch.complex(re, correlation * re + (1 - correlation**2) ** 0.5 * noise)
    found = binding.moments(z)[0, 3:] / 4096
    error = (found - oracle.moments(z)[1].flatten()[[0, 1, 3]]).abs().max()
    assert (error < 1e-13) == is_exact

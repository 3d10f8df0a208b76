"""Group, layer and RMS norm give the same answer in every form, shape, dtype and arrangement."""

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.support import oracle
from tests.support.forms import FORMS, as_leaf, channels_last, map_parts, parts_of, to_form
from tests.support.per_sample import STATISTICS, WEIGHTS, Norm

from .test_layouts import DTYPES, around, copies_made, rearranged

ANY_WEIGHT = st.sampled_from([*WEIGHTS, None])


@st.composite
def group_shapes(draw):
    """Around the widths of vectors and blocks, and the lengths of pieces and tiles."""
    groups, members, plane = draw(
        st.one_of(
            st.tuples(st.integers(1, 3), st.integers(1, 3), around(16, 32, 64, 512, 8192)),
            st.tuples(st.integers(1, 2), around(16, 64, 128, 300), st.sampled_from([1, 2, 7, 17])),
            st.tuples(st.integers(1, 2), st.integers(1, 9), around(112, 1024)),
            st.tuples(around(8, 32, 128), st.sampled_from([1, 3]), st.sampled_from([12, 15, 33])),
            st.tuples(around(16, 128), st.just(1), around(8, 16)),
        )
    )
    batch = st.integers(1, 3) if groups * members * plane > 5000 else around(2, 8, 16, 50)
    return (draw(batch), groups * members, plane), groups


ROW_SHAPES = st.one_of(
    st.tuples(around(2, 8, 16, 32, 300), around(16, 32, 64)),
    st.tuples(around(2, 16), around(256, 512, 1024, 4096)),
    st.tuples(around(1024, 2048), st.just(13)),
)


@settings(max_examples=100)
@given(
    shape=group_shapes(),
    form=st.sampled_from(FORMS),
    dtype=st.sampled_from(DTYPES),
    statistic=st.sampled_from(STATISTICS),
    weight=ANY_WEIGHT,
    slope=st.sampled_from([None, 0.25]),
    arrange=st.sampled_from([None, channels_last]),
)
def test_groups_around_every_vector_and_tile_size(
    shape, form, dtype, statistic, weight, slope, arrange, device, isa
):
    norm = Norm(*shape, statistic=statistic, slope=slope)
    norm.check_sample(device, form, dtype, arrange, weight=weight)


@settings(max_examples=100)
@given(
    shape=ROW_SHAPES,
    form=st.sampled_from(FORMS),
    dtype=st.sampled_from(DTYPES),
    statistic=st.sampled_from([*STATISTICS, "rms"]),
    weight=ANY_WEIGHT,
)
def test_rows_around_every_vector_and_tile_size(shape, form, dtype, statistic, weight, device, isa):
    Norm(shape, statistic=statistic).check_sample(device, form, dtype, weight=weight)


@pytest.mark.parametrize("weight", ["matrix", None])
@pytest.mark.parametrize("shape", [(70_001,), (2, 150_000)])
def test_single_and_very_long_rows(shape, weight, device, backend):
    Norm(shape).check_sample(device, weight=weight)


@settings(max_examples=150)
@given(data=st.data(), form=st.sampled_from(FORMS), groups=st.sampled_from([None, 1, 2, 4]))
def test_any_strides_of_input_and_gradient(data, form, groups, device, backend):
    others = data.draw(st.lists(st.sampled_from([1, 2, 3, 17]), max_size=2))
    if groups:
        norm = Norm(
            (data.draw(st.integers(1, 3)), 4, *data.draw(st.permutations([9, *others]))), groups
        )
    else:
        norm = Norm((*others, 9), axes=data.draw(st.integers(1, len(others) + 1)))
    x, g = (
        map_parts(
            lambda part: data.draw(rearranged(part)), norm.sample(device, form, torch.float64, seed)
        )
        for seed in (0, 1)
    )
    norm.check(x, g, form, torch.float64)


def test_rows_keep_their_statistics_if_a_hook_reorders_the_saved_input(device):
    def reordered(saved):
        if saved.shape != norm.shape:
            return saved
        return saved.transpose(0, 1).contiguous().transpose(0, 1)

    norm = Norm((3, 4, 20))
    x, g = (norm.sample(device, seed=seed) for seed in (0, 1))
    parameters = norm.parameters(device)
    with torch.autograd.graph.saved_tensors_hooks(reordered, lambda saved: saved):
        found = norm.step(x, g, "complex", parameters)
    torch.testing.assert_close(found, norm.step(x, g, "complex", parameters))


@pytest.mark.parametrize("norm", [Norm((3, 4, 20), 2), Norm((3, 4, 20))], ids=str)
def test_expanded_input_and_gradient(norm, device):
    x = oracle.sample((1, 4, 20), device).expand(norm.shape)
    norm.check(x, x.new_tensor(0.7 - 0.3j).expand(norm.shape), "complex")


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize(
    ("norm", "arrange"),
    [
        (Norm((2, 6, 5, 4), 2), torch.clone),
        (Norm((2, 6, 5, 4), 2), channels_last),
        (Norm((2, 6, 5, 4), 6), channels_last),
        (Norm((2, 6, 5, 4)), torch.clone),
        (Norm((2, 6, 5, 4), axes=2), torch.clone),
    ],
)
def test_dense_input_is_not_copied_and_keeps_its_format(norm, arrange, form, device):
    x = as_leaf(to_form(arrange(norm.sample(device)), form, channel_dim=norm.dim))
    parameters = norm.parameters(device)
    with copies_made() as copies:
        y = parts_of(norm.ours(x, form, *parameters))
        torch.autograd.grad(y, (*parts_of(x), *parameters), y)
    assert not copies
    assert [part.stride() for part in y] == [part.stride() for part in parts_of(x)]


def test_layer_norm_of_a_transposed_input_is_contiguous_as_in_torch(device, backend):
    x = oracle.sample((2, 6, 5), device).transpose(1, 2)
    assert Norm(x.shape).ours(x, "complex").is_contiguous()


@pytest.mark.parametrize(
    ("norm", "real"),
    [
        (Norm((3, 6, 5, 4), 2, statistic="split"), lambda x, *p: F.group_norm(x, 2, *p)),
        (Norm((3, 6, 20), 6, statistic="split"), lambda x, *p: F.instance_norm(x, None, None, *p)),
        (Norm((3, 6, 5), axes=2, statistic="split"), lambda x, *p: F.layer_norm(x, (6, 5), *p)),
    ],
)
def test_split_norm_is_torchs_real_one_on_each_part(norm, real, device, backend):
    x, g = (norm.sample(device, "pair", torch.float64, seed) for seed in (0, 1))
    parameters = norm.parameters(device, torch.float64, "diagonal")
    found = norm.step(x, g, "pair", parameters)
    x = as_leaf(x)
    y = [real(x[part], *(p[..., part] for p in parameters)) for part in range(2)]
    dx_re, dx_im, *gradients = torch.autograd.grad(y, (*x, *parameters), g)
    torch.testing.assert_close(found, (torch.complex(*y), torch.complex(dx_re, dx_im), *gradients))


@pytest.mark.parametrize(
    "norm",
    [
        Norm((2, 4, 20), 2, statistic="circular"),
        Norm((3, 20), statistic="circular"),
        Norm((3, 20), statistic="rms"),
    ],
    ids=str,
)
def test_circular_and_rms_norm_commute_with_a_turn_of_the_phase(norm, device):
    x, turn = norm.sample(device), torch.tensor(0.6 + 0.8j, device=device)
    gain = norm.parameters(device, weight="gain")[0]
    oracle.assert_close(norm.ours(turn * x, "complex", gain), turn * norm.ours(x, "complex", gain))


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize(
    "norm",
    [Norm((0, 4, 5), 2), Norm((3, 4, 0), 2), Norm((0, 3, 5), axes=2), Norm((3, 0, 5))],
    ids=str,
)
def test_empty_input_gives_empty_output_and_zero_gradients(norm, form, device, backend):
    x = norm.sample(device, form)
    y, dx, *gradients = norm.step(x, x, form, norm.parameters(device))
    assert y.shape == dx.shape == norm.shape
    assert not any(gradient.any() for gradient in gradients)


# Each is the smallest of its kind, or lies just beside a limit of csrc/cpu/row_tiling.cpp.
GROUPS_AS_ROWS = {
    "no planes": (Norm((33, 40), 5), None),
    "one chunk in pieces of whole channels": (Norm((16, 150, 7), 1), None),
    "two chunks in such pieces": (Norm((17, 300, 15), 2), None),
    "shortest runs of a channel": (Norm((19, 6, 16), 2), None),
    "runs in several pieces": (Norm((9, 600, 17), 1), None),
    "instances on short planes": (Norm((21, 5, 7), 5), None),
    "joined runs": (Norm((40, 3, 9), 1), channels_last),
    "joined runs, many of them": (Norm((9, 5, 15 * 101), 1), channels_last),
    "more runs than terms in a flush": (Norm((5, 40, 35), 2), channels_last),
    "runs in one chunk": (Norm((2, 1100, 7), 2), channels_last),
    "channels with gaps": (Norm((9, 4, 20), 2), lambda z: z.repeat(1, 1, 2)[..., :20]),
    "expanded entries": (Norm((20, 4, 5), 2), lambda z: z[:1].expand_as(z)),
}


@pytest.mark.parametrize("dtype", [torch.float64, torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("form", ["complex", "halves"])
@pytest.mark.parametrize("name", GROUPS_AS_ROWS)
def test_each_way_to_run_a_group_as_a_row(name, form, dtype, device, isa):
    norm, arrange = GROUPS_AS_ROWS[name]
    norm.check_sample(device, form, dtype, arrange)


@pytest.mark.parametrize("slopes", ["fixed", "shared", "one for each channel"])
@pytest.mark.parametrize("dtype", [torch.complex64, torch.complex128], ids=str)
@pytest.mark.parametrize("name", GROUPS_AS_ROWS)
def test_each_way_to_run_a_group_as_a_row_takes_an_activation(name, dtype, slopes, device, isa):
    norm, arrange = GROUPS_AS_ROWS[name]
    real, channels = dtype.to_real(), norm.shape[1]
    z, g = ((arrange or torch.clone)(oracle.sample(norm.shape, device, dtype, i)) for i in (0, 1))
    slope = torch.linspace(-0.5, 2, channels if slopes.startswith("one") else 1, dtype=real)
    leaves = [z.requires_grad_(), *norm.parameters(device, real)]
    if slopes != "fixed":
        leaves.append(slope := slope.to(device).requires_grad_())
    y = norm.ours(z, "complex", *leaves[1:3], slope=-0.5 if slopes == "fixed" else slope)

    linear = torch.view_as_real(norm.exact(*leaves[:3]).contiguous())
    gains = slope.cpu().double().view(-1, *[1] * (linear.ndim - 2))
    # Rounding may put a value on the other side of zero, so those near it get no gradient.
    g = torch.view_as_complex(torch.view_as_real(g).cpu() * (linear.abs() > 1e-4)).to(device)
    exact = torch.view_as_complex(torch.where(linear > 0, linear, gains * linear))
    oracle.assert_close(y, exact, real, slack=4)
    expected = torch.autograd.grad(exact, leaves, g.cpu().to(exact.dtype))
    for found, truth in zip(torch.autograd.grad(y, leaves, g), expected, strict=True):
        oracle.assert_close(found, truth, real, slack=16)

"""The layers as modules: state, options, casts and copies."""

import copy
import io
import itertools
import math

import pytest
import safetensors.torch
import torch
from torch import nn

import complexnorm as cn
from complexnorm import ops
from tests.support import oracle
from tests.support.forms import to_complex, to_form
from tests.support.state import assert_state_equal, snapshot

DTYPES = (torch.float16, torch.bfloat16, torch.float32, torch.float64)
ACTIVATIONS = {
    "none": lambda: None,
    "relu": lambda: nn.ReLU(inplace=True),
    "leaky": lambda: nn.LeakyReLU(0.1),
    "prelu": lambda: nn.PReLU(3),
}


def test_initial_state_is_the_documented_one():
    identity = torch.eye(2).expand(3, 2, 2)
    expected = {
        "weight": identity / math.sqrt(2),
        "bias": torch.zeros(3, 2),
        "running_mean": torch.zeros(3, 2),
        "running_cov": identity.double() / 2,
        "num_batches_tracked": torch.tensor(0),
    }
    norm = cn.ComplexBatchNorm(3)
    assert list(norm.state_dict()) == list(expected)
    torch.testing.assert_close(norm.state_dict(), expected)
    oracle.randomize(norm)(oracle.sample((4, 3)))
    norm.reset_parameters()
    torch.testing.assert_close(norm.state_dict(), expected)
    split = cn.ComplexBatchNorm(3, whiten=False)
    torch.testing.assert_close(split.weight.data, torch.full((3, 2), math.sqrt(0.5)))


def test_new_layer_in_eval_is_the_identity_up_to_eps(device):
    x = oracle.sample((4, 3), device)
    y = cn.ComplexBatchNorm(3, device=device).eval()(x)
    oracle.assert_close(y, x / math.sqrt(1 + 2e-5))


@pytest.mark.parametrize("activation", ACTIVATIONS)
@pytest.mark.parametrize("mode", ["train", "eval", "frozen"])
def test_every_combination_of_options_is_right_or_refused(mode, activation, device, backend):
    for affine, tracked, whiten, inplace in itertools.product([True, False], repeat=4):
        options = {
            "affine": affine,
            "track_running_stats": tracked,
            "whiten": whiten,
            "inplace": inplace,
            "use_global_stats": mode == "frozen",
            "activation": ACTIVATIONS[activation](),
        }
        if (mode == "frozen" and not tracked) or (inplace and activation == "relu"):
            with pytest.raises(ValueError, match=r"use_global_stats|ReLU"):
                cn.ComplexBatchNorm(3, **options)
            continue
        norm = cn.ComplexBatchNorm(3, device=device, dtype=torch.float64, **options)
        oracle.randomize(norm).train(mode != "eval")
        x, g = (oracle.sample((4, 3, 5), device, torch.complex128, seed) for seed in (0, 1))
        inputs = (x.requires_grad_(), *norm.parameters())
        exact = oracle.layer_output(norm, x)
        expected = (exact, *torch.autograd.grad(exact, inputs, g))
        y = norm(x.clone())
        for ours, truth in zip((y, *torch.autograd.grad(y, inputs, g)), expected, strict=True):
            oracle.assert_close(ours, truth, torch.float64)


def test_split_norm_equals_a_real_batch_norm_per_part(device):
    ours = cn.ComplexBatchNorm2d(3, whiten=False, layout="halves", device=device)
    nn.init.ones_(ours.weight)
    ours.running_cov.mul_(2)
    real = nn.BatchNorm2d(6, device=device)
    x = to_form(oracle.sample((4, 3, 5, 5), device), "halves")
    for training in (True, True, False):
        oracle.assert_close(ours.train(training)(x), real.train(training)(x))


def test_relu_gives_plain_zeros_and_no_gradient_at_zero(device):
    x = torch.tensor([[-1 + 0j], [2 - 3j]], device=device, requires_grad=True)
    state = torch.zeros(1, 2, device=device), torch.eye(2, device=device)[None]
    y = ops.complex_batch_norm(x, *state, eps=1e-12, negative_slope=0)
    y.backward(torch.full_like(y, 1 + 1j))
    assert not torch.view_as_real(y).signbit().any()
    assert x.grad.flatten().tolist() == [0j, 1 + 0j]


@pytest.mark.parametrize(
    ("layer", "ranks"),
    [
        (cn.ComplexBatchNorm, range(2, 8)),
        (cn.ComplexBatchNorm1d, (2, 3)),
        (cn.ComplexBatchNorm2d, (4,)),
        (cn.ComplexBatchNorm3d, (5,)),
    ],
)
def test_rank_check_counts_complex_axes(layer, ranks):
    for rank in range(2, 8):
        z = oracle.sample([5, 3] + [2] * (rank - 2))
        norm = layer(3, layout="last")
        if rank in ranks:
            y = norm(to_form(z, "last"))
            oracle.assert_close(to_complex(y, "last"), oracle.layer_output(norm, z))
        else:
            with pytest.raises(ValueError, match=f"got {rank}D input"):
                norm(to_form(z, "last"))


@pytest.mark.filterwarnings("ignore:Complex")
@pytest.mark.parametrize(
    ("dtype", "parameters", "statistics"),
    [
        (torch.float16, torch.float16, torch.float32),
        (torch.bfloat16, torch.bfloat16, torch.float32),
        (torch.float64, torch.float64, torch.float64),
        (torch.complex32, torch.float16, torch.float32),
        (torch.complex64, torch.float32, torch.float32),
        (torch.complex128, torch.float64, torch.float64),
    ],
)
def test_state_stays_real_and_statistics_at_least_float32(dtype, parameters, statistics):
    trained = oracle.randomize(cn.ComplexBatchNorm(3, activation=nn.PReLU()))
    cast = nn.Sequential(copy.deepcopy(trained)).to(dtype)[0]
    for norm in (cast, cn.ComplexBatchNorm(3, dtype=dtype, activation=nn.PReLU())):
        assert {p.dtype for p in norm.parameters()} == {parameters}
        assert [b.dtype for b in norm.buffers()] == [statistics, torch.float64, torch.int64]
    assert torch.equal(cast.running_cov, trained.running_cov)


@pytest.mark.parametrize("state_dtype", DTYPES)
@pytest.mark.parametrize("dtype", DTYPES)
def test_state_of_any_dtype_works_with_input_of_any_dtype(dtype, state_dtype, device, backend):
    state = oracle.random_state(3, device, state_dtype)
    x = to_form(oracle.sample((8, 3), device), "pair", dtype)
    z, weight = to_complex(x, "pair"), state["weight"].requires_grad_()
    mean = 0.9 * state["running_mean"].double() + 0.1 * oracle.moments(z)[0]
    for training in (False, True):
        exact = oracle.batch_norm(z, **state, training=training)
        y = ops.complex_batch_norm(x, **state, training=training)
        assert y[0].dtype == dtype
        oracle.assert_close(to_complex(y, "pair"), exact, dtype)
    coarser = max(state_dtype, torch.promote_types(dtype, torch.float32), key=oracle.TOLERANCE.get)
    oracle.assert_close(state["running_mean"], mean, coarser)  # its sums may be in float32
    (found,), (expected,) = torch.autograd.grad(y, weight, x), torch.autograd.grad(exact, weight, z)
    oracle.assert_close(found, expected, coarser)


def test_copies_and_files_keep_everything_after_a_step(device):
    norm = cn.ComplexBatchNorm1d(3, 1e-3, None, activation=nn.PReLU(), inplace=True, device=device)
    x = oracle.sample((8, 3), device)
    norm(x.clone()).abs().sum().backward()
    file = io.BytesIO()
    torch.save(norm, file)
    file.seek(0)
    from_safetensors = cn.ComplexBatchNorm1d(
        3, 1e-3, None, activation=nn.PReLU(), inplace=True, device=device
    )
    from_safetensors.load_state_dict(
        safetensors.torch.load(safetensors.torch.save(norm.state_dict()))
    )
    for twin in (copy.deepcopy(norm), torch.load(file, weights_only=False), from_safetensors):
        assert repr(twin) == repr(norm)
        assert_state_equal(twin, snapshot(norm))
        assert torch.equal(twin.eval()(x.clone()), norm.eval()(x.clone()))


def test_repr_names_what_differs_from_the_defaults():
    assert repr(cn.ComplexBatchNorm2d(3, layout="last")) == (
        "ComplexBatchNorm2d(3, eps=1e-05, momentum=0.1, affine=True, track_running_stats=True, "
        "layout='last')"
    )


def test_meta_device_gives_shapes_and_can_be_materialised():
    norm = cn.ComplexBatchNorm2d(3, momentum=None, activation=nn.LeakyReLU(), device="meta")
    x = torch.empty(4, 3, 5, 6, dtype=torch.complex64, device="meta", requires_grad=True)
    y = norm(x)
    y.backward(y)
    assert (y.shape, y.dtype, y.is_meta, x.grad.shape) == (x.shape, x.dtype, True, x.shape)
    norm.to_empty(device="cpu").reset_parameters()
    assert_state_equal(norm, snapshot(cn.ComplexBatchNorm2d(3)))


@pytest.mark.parametrize("shape", [(4, 3, 50), (200, 3)], ids=str)
def test_relu_masks_the_nan_gradient_of_a_magnitude_at_zero(shape, device, backend):
    x = to_form(oracle.sample(shape, device), "last").requires_grad_()
    fused = cn.ComplexBatchNorm(3, layout="last", activation=nn.ReLU(), device=device)
    apart = nn.Sequential(cn.ComplexBatchNorm(3, layout="last", device=device), nn.ReLU())
    found, expected = (
        torch.autograd.grad(layer(x).square().sum(-1).sqrt().sum(), (x, *layer.parameters()))
        for layer in (fused, apart)
    )
    torch.testing.assert_close(found, expected)


def test_relu_gives_zero_for_an_overflow_below_and_keeps_a_nan(device, backend):
    norm = cn.ComplexBatchNorm(1, layout="last", activation=nn.ReLU(), device=device).eval()
    with torch.no_grad():
        norm.weight.mul_(2)
    y = norm(torch.tensor([[[-3e38, -1]], [[math.nan, 1]]], device=device))
    assert y[0].eq(0).all()
    assert y[1].isnan().all()


def test_parametrised_weight_is_used(device):
    norm, x = cn.ComplexBatchNorm(3, device=device), oracle.sample((4, 3, 5), device)
    nn.utils.parametrize.register_parametrization(norm, "weight", nn.Tanh())
    oracle.assert_close(norm(x), oracle.layer_output(norm, x))


def test_counter_stays_an_integer_when_every_tensor_is_cast():
    norm = cn.ComplexBatchNorm(3).type(torch.float64)
    norm(oracle.sample((4, 3)))
    assert (norm.num_batches_tracked.dtype, norm.num_batches_tracked.item()) == (torch.int64, 1)


@pytest.mark.parametrize("layer", [cn.ComplexBatchNorm2d, cn.SyncComplexBatchNorm])
def test_initialisation_can_be_skipped(layer):
    assert nn.utils.skip_init(layer, 3).weight.shape == (3, 2, 2)

"""Bad arguments raise an error that names them, and change nothing."""

import math

import pytest
import torch
from torch import nn

import complexnorm as cn
from complexnorm import ops
from tests.support import oracle
from tests.support.state import assert_state_equal, snapshot
from tests.support.watchers import needs_torchscript

Z = oracle.sample((4, 3, 5))


@pytest.mark.parametrize(
    ("name", "value", "error"),
    [
        ("num_features", 0, ValueError),
        ("num_features", 2.5, TypeError),
        ("eps", 0, ValueError),
        ("eps", -1e-5, ValueError),
        ("eps", math.nan, ValueError),
        ("eps", "1e-5", TypeError),
        ("momentum", 5, ValueError),
        ("momentum", "0.1", TypeError),
        ("dtype", torch.int32, TypeError),
        ("layout", "interleaved", ValueError),
        ("channel_dim", None, TypeError),
        ("activation", nn.Softmax(1), TypeError),
        ("activation", nn.ReLU, TypeError),
        ("activation", "relu", TypeError),
        ("activation", type("modReLU", (nn.Module,), {})(), TypeError),
        ("activation", cn.ModReLU(6), ValueError),
        ("activation", cn.ModReLU(3, channel_dim=2), ValueError),
        ("activation", nn.PReLU(6), ValueError),
    ],
    ids=str,
)
def test_constructor_names_the_bad_argument(name, value, error):
    with pytest.raises(error, match=name):
        cn.ComplexBatchNorm(**{"num_features": 3, name: value})


@pytest.mark.parametrize(
    ("x", "options", "message"),
    [
        (Z.real, {}, 'layout="last".*layout="halves"'),
        (Z.real.int(), {"layout": "halves"}, "got a torch.int32 tensor"),
        (Z.real.numpy(), {}, "got ndarray"),
        (Z.real, {"layout": "last"}, "axis of 2"),
        (Z.real, {"layout": "halves"}, "2C channels"),
        (Z[:, :2], {}, "num_features=3.*got 2"),
        (Z[:0, :2], {}, "num_features=3.*got 2"),
        (Z[0, :, 0], {}, "a batch and a channel axis"),
        (Z, {"channel_dim": 3}, "channel_dim"),
        (Z[:1, :, :1], {}, "more than 1 value per channel"),
        ((Z.real, Z.imag[:2]), {}, "share shape"),
        ((Z.real, Z.imag.double()), {}, "share shape, dtype"),
        ((Z, Z), {}, "real floating"),
        ((Z.real,), {}, r"a tuple \(re, im\)"),
        (Z.to("meta"), {}, "meta"),
        (Z.to_sparse(), {}, "input must be dense"),
        ((Z.real.to_mkldnn(), Z.imag.to_mkldnn()), {}, "input must be dense"),
        (torch.nested.nested_tensor([Z[0], Z[1, :, :3]]), {}, "input must be dense"),
        (torch.nested.nested_tensor([Z[0], Z[1, :2]], layout=torch.jagged), {}, "must be dense"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_layer_refuses_bad_input_and_keeps_its_state(x, options, message, backend):
    norm = cn.ComplexBatchNorm(3, **options)
    before = snapshot(norm)
    with pytest.raises((TypeError, ValueError), match=message):
        norm(x)
    assert_state_equal(norm, before)


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("running_mean", None),
        ("running_mean", torch.zeros(2, 2)),
        ("running_mean", torch.zeros(3, 2, requires_grad=True)),
        ("running_cov", torch.zeros(3, 2)),
        ("weight", torch.ones(2)),
        ("weight", torch.ones(3, 2, 2, dtype=torch.int64)),
        ("bias", torch.zeros(3, 2, dtype=torch.complex64)),
        ("bias", torch.zeros(3, 2, device="meta")),
        ("bias", torch.zeros(3, 2).to_sparse()),
        ("momentum", None),
        ("momentum", -0.1),
        ("momentum", torch.ones(3)),
        ("eps", 0.0),
        ("negative_slope", torch.ones(2)),
        ("negative_slope", "leaky"),
        ("channel_dim", 1.0),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_function_names_the_bad_argument_and_overwrites_nothing(name, value, backend):
    state, x = oracle.random_state(3), Z.clone()
    with pytest.raises((TypeError, ValueError), match=name):
        ops.complex_batch_norm(x, **{**state, name: value}, training=True, inplace=True)
    torch.testing.assert_close((x, state), (Z, oracle.random_state(3)), rtol=0, atol=0)


def test_layer_that_was_left_on_the_meta_device_says_so(backend):
    with pytest.raises(ValueError, match=r"must be on cpu like the input.*meta"):
        cn.ComplexBatchNorm(3, device="meta")(Z)


@needs_torchscript
@pytest.mark.filterwarnings("ignore")
def test_state_of_a_traced_layer_is_refused_with_both_causes_and_the_cure_works():
    norm = cn.ComplexBatchNorm(2, track_running_stats=False)
    state = torch.jit.trace(norm, Z[:, :2]).state_dict()
    with pytest.raises(RuntimeError, match=r"traced.*dict\(state_dict\).*complextorch"):
        norm.load_state_dict(state)
    norm.load_state_dict(dict(state))


def test_global_statistics_must_exist():
    with pytest.raises(ValueError, match="running_mean"):
        ops.complex_batch_norm(Z, None, None)
    norm = cn.ComplexBatchNorm(3, track_running_stats=False)
    norm.use_global_stats = True
    with pytest.raises(ValueError, match="use_global_stats"):
        norm(Z)


@pytest.mark.skipif(not hasattr(torch, "bcomplex32"), reason="this torch has no bcomplex32")
def test_complex_dtype_without_kernels_is_named():
    with pytest.raises(TypeError, match=r"no kernels in torch\.bcomplex32"):
        cn.ComplexBatchNorm(3)(torch.empty(4, 3, dtype=torch.bcomplex32))

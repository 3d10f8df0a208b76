"""A folded block computes what the convolution and the batch norm did."""

import copy
import pickle

import onnx
import onnxruntime
import pytest
import torch
from torch import nn

import complexnorm as cn
from tests.support import oracle
from tests.support.forms import FORMS, layout_of, to_complex, to_form
from tests.support.state import assert_state_equal, snapshot
from tests.support.watchers import needs_torchscript

from .test_convolution import assert_close, build, every_form, every_setting

pytestmark = pytest.mark.filterwarnings("ignore:Using padding='same'", "ignore:Complex modules")


def randomized(activation):
    next(activation.parameters()).data.uniform_(-0.5, 0.5)
    return activation


NORMS = {
    "plain": lambda: {},
    "ReLU": lambda: {"activation": nn.ReLU(), "affine": False},
    "one slope": lambda: {"activation": nn.PReLU(), "inplace": True, "whiten": False},
    "slopes": lambda: {"activation": randomized(nn.PReLU(6)), "circular": True},
    "modReLU": lambda: {"activation": randomized(cn.ModReLU(6)), "bias": False},
    "own": lambda: {"activation": nn.Sequential(randomized(nn.PReLU(6)), nn.Softsign())},
}


def block(kind="Conv2d", form="complex", norm="slopes", **options):
    conv, theirs, z = build(kind, form, **options)
    norm = oracle.randomize(cn.ComplexBatchNorm(6, layout=layout_of(form), **NORMS[norm]())).eval()
    exact = copy.deepcopy(norm).double()(theirs(z.to(torch.complex128)).detach())
    return conv, norm, z, exact


@every_setting
@every_form
def test_every_convolution_folds(kind, options, form):
    conv, norm, z, exact = block(kind, form, **options)
    assert_close(to_complex(cn.fuse_conv_bn_eval(conv, norm)(to_form(z, form)), form), exact)


@pytest.mark.parametrize("name", NORMS)
@pytest.mark.parametrize("groups", [1, 2])
@every_form
def test_every_norm_folds_takes_every_form_and_changes_nothing(form, groups, name):
    conv, norm, z, exact = block(form=form, norm=name, groups=groups)
    both = nn.Sequential(conv, norm)
    state, folded = snapshot(both), cn.fuse_conv_bn_eval(conv, norm)
    for given in (form, "complex", "pair"):
        assert_close(
            to_complex(pickle.loads(pickle.dumps(folded))(to_form(z, given)), given), exact
        )
    for parameter in folded.parameters():
        parameter.data.zero_()
    assert_state_equal(both, state)


@pytest.mark.parametrize(
    ("norm", "error", "message"),
    [
        (cn.ComplexBatchNorm(6), ValueError, "eval mode"),
        (
            cn.ComplexBatchNorm(6, track_running_stats=False).eval(),
            ValueError,
            "running statistics",
        ),
        (cn.ComplexBatchNorm(4).eval(), ValueError, "suit"),
        (cn.ComplexBatchNorm1d(6).eval(), ValueError, "suit"),
        (cn.ComplexBatchNorm(6, channel_dim=-1).eval(), ValueError, "suit"),
        (cn.ComplexBatchNorm(6, layout="last").eval(), ValueError, "suit"),
        (cn.ComplexGroupNorm(2, 6).eval(), TypeError, "norm must be"),
    ],
)
def test_a_norm_that_cannot_be_folded_is_refused(norm, error, message):
    with pytest.raises(error, match=message):
        cn.fuse_conv_bn_eval(cn.ComplexConv2d(4, 6, 3, layout="halves"), norm)


def test_hooks_torchs_convolution_and_unbatched_input_are_refused():
    conv, norm, z, _ = block()
    with pytest.raises(TypeError, match="conv must be"):
        cn.fuse_conv_bn_eval(nn.Conv2d(4, 6, 3, dtype=z.dtype), norm)
    with pytest.raises(ValueError, match="expected 4D"):
        cn.fuse_conv_bn_eval(conv, norm)(z[0])
    conv.register_forward_hook(lambda *_: None)
    with pytest.raises(ValueError, match="hooks"):
        cn.fuse_conv_bn_eval(conv, norm)


def test_a_weight_that_overflows_its_dtype_is_refused():
    conv, norm = cn.ComplexConv1d(1, 1, 1).half(), cn.ComplexBatchNorm(1, eps=1e-16).eval()
    norm.running_cov.zero_()
    with pytest.raises(ValueError, match="overflows"):
        cn.fuse_conv_bn_eval(conv, norm)


@needs_torchscript
@pytest.mark.parametrize("name", ["ReLU", "slopes", "modReLU"])
@pytest.mark.parametrize("form", [form for form in FORMS if form != "pair"])
@pytest.mark.parametrize(
    ("kind", "options"),
    [
        ("Conv1d", {"padding": "same", "padding_mode": "reflect"}),
        ("ConvTranspose2d", {"groups": 2}),
    ],
)
def test_folded_and_plain_copies_script_trace_and_export(kind, options, form, name):
    conv, norm, z, exact = block(kind, form, name, **options)
    folded, x = nn.Sequential(cn.fuse_conv_bn_eval(conv, norm)), to_form(z, form)
    for model in (folded, cn.for_inference(nn.Sequential(conv, norm))):
        traced = torch.fx.symbolic_trace(model)
        assert "complexnorm" not in traced.code + repr(traced)
        for twin in (traced, torch.jit.script(model)):
            assert_close(to_complex(twin(x), form), exact)
    assert_close(to_complex(torch.export.export(folded, (x,)).module()(x), form), exact)


@pytest.mark.integration
@pytest.mark.parametrize("dynamo", [True, False])
@pytest.mark.parametrize(
    ("kind", "form", "name", "expected"),
    [
        ("Conv2d", "halves", "slopes", ["Conv", "PRelu"]),
        ("Conv1d", "halves", "plain", ["Conv"]),
        ("ConvTranspose2d", "halves", "ReLU", ["ConvTranspose", "Relu"]),
        ("Conv1d", "last", "modReLU", None),
    ],
)
def test_on_halves_it_is_one_onnx_node_and_the_activation(
    kind, form, name, expected, dynamo, tmp_path
):
    conv, norm, z, exact = block(kind, form, name, in_channels=200, padding=1)
    x, path = to_form(z, form), tmp_path / "block.onnx"
    for model in (nn.Sequential(conv, norm).eval(), cn.fuse_conv_bn_eval(conv, norm)):
        torch.onnx.export(model, (x,), path, input_names=["x"], dynamo=dynamo)
        (y,) = onnxruntime.InferenceSession(path).run(None, {"x": x.numpy()})
        assert_close(to_complex(torch.from_numpy(y), form), exact)
    assert expected in (None, [node.op_type for node in onnx.load(path).graph.node])

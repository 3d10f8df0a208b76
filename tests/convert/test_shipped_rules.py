"""Each public norm or activation without a drop-in gets a rule and stays equal, or is named."""

import copy
from functools import partial

import complextorch.nn
import pytest
import torch
import torch.nn.functional as F
import torchcvnn.nn
from torch import nn

import complexnorm as cn
from complexnorm._recompute.chains import is_mod_relu
from complexnorm._rules import ruled, shipped
from tests.support import oracle

from . import public_norms as public
from .networks import assert_same_results

SHAPE = (5, 8, 6, 8)


class Function(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, z):
        return self.function(z)


def on_each_part(function):
    return partial(Function, lambda z: torch.complex(function(z.real), function(z.imag)))


RULED = {
    "torchcvnn LayerNorm": (partial(torchcvnn.nn.LayerNorm, 8), shipped.torchcvnn_layer_norm),
    "torchcvnn RMSNorm": (partial(torchcvnn.nn.RMSNorm, (6, 8)), shipped.torchcvnn_rms_norm),
    "pasted LayerNorm": (partial(public.TorchcvnnLayerNorm, (6, 8)), shipped.torchcvnn_layer_norm),
    "pasted RMSNorm": (partial(public.TorchcvnnRMSNorm, 8), shipped.torchcvnn_rms_norm),
    "lucidrains": (partial(public.LucidrainsRMSNorm, 8), shipped.lucidrains_rms_norm),
    "MERLIN": (public.MerlinInstanceNormalization2d, shipped.merlin_instance_norm),
    "RetNet": (partial(public.RetNetGroupNorm, 2, 8), shipped.retnet_group_norm),
    "torchcvnn modReLU": (torchcvnn.nn.modReLU, shipped.any_mod_relu),
    "complextorch modReLU": (complextorch.nn.modReLU, shipped.any_mod_relu),
    "learned modReLU": (partial(complextorch.nn.modReLU, learnable=True), shipped.any_mod_relu),
    "pasted modReLU": (partial(public.PastedModReLU, 8), shipped.any_mod_relu),
    "torchcvnn GELU": (torchcvnn.nn.CGELU, shipped.child_on_parts),
    "torchcvnn ELU": (torchcvnn.nn.CELU, shipped.child_on_parts),
    "complextorch GELU": (complextorch.nn.CGELU, shipped.child_on_parts),
    "relu": (partial(public.NamedOnParts, "relu"), shipped.relu_on_parts),
    "leaky_relu": (partial(public.NamedOnParts, "leaky_relu"), shipped.leaky_relu_on_parts),
    "gelu": (partial(public.NamedOnParts, "gelu"), shipped.gelu_on_parts),
    "silu": (partial(public.NamedOnParts, "silu"), shipped.silu_on_parts),
    "tanh": (partial(public.NamedOnParts, "tanh"), shipped.tanh_on_parts),
    "sigmoid": (partial(public.NamedOnParts, "sigmoid"), shipped.sigmoid_on_parts),
}


@pytest.mark.parametrize("name", RULED)
def test_rule_is_found_and_equals_the_original_after_training(name, monkeypatch):
    build, rule = RULED[name]
    truth = build()
    module = cn.convert(copy.deepcopy(truth), example=(oracle.sample(SHAPE),), strict=True)
    assert ruled.rule_of(module) is rule
    with torch.no_grad():
        for parameter in truth.parameters():
            parameter -= 0.3 * torch.rand_like(parameter)
    module.load_state_dict(truth.state_dict())
    z = oracle.sample((7, *SHAPE[1:]), seed=1)
    assert ruled._by_rule(module, (z,), {})
    assert_same_results(module, truth, z)


def crelu(z):
    return torch.complex(z.real.relu(), z.imag.relu())


def clipping_gradients(z):
    if (y := crelu(z)).requires_grad:
        y.register_hook(lambda g: g.sgn() * g.abs().clamp_max(100))
    return y


class ClampedModReLU(torchcvnn.nn.modReLU):
    def forward(self, z):
        return (z.abs() + self.b.clamp_min(-2)).relu() * z.sgn()


class RoughModReLU(torchcvnn.nn.modReLU):
    def forward(self, z):
        return (z.abs() + self.b).relu() * z / z.abs().clamp_min(1e-8)


class Switchable(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("step", torch.tensor(0))

    def forward(self, z):
        return z if self.step == 12345 else crelu(z)


MERLIN = public.MerlinInstanceNormalization2d().forward


@pytest.mark.parametrize(
    ("first", "second"),
    [
        (partial(F.leaky_relu, negative_slope=0.01), partial(F.leaky_relu, negative_slope=0.5)),
        (lambda x: F.leaky_relu(x, 0.01), lambda x: F.leaky_relu(x, 0.5)),
        (lambda x: x.relu(), lambda x: x.tanh()),
    ],
)
def test_another_function_as_a_setting_is_noticed(first, second):
    module = cn.convert(on_each_part(first)(), example=(z := oracle.sample(SHAPE),))
    assert ruled.rule_of(module)
    module.function = (truth := on_each_part(second)()).function
    assert torch.equal(module(z), truth(z))


def test_output_of_a_frozen_call_and_the_bias_may_be_overwritten():
    z = oracle.sample(SHAPE).requires_grad_()
    gelu, mod_relu = cn.convert(
        nn.Sequential(torchcvnn.nn.CGELU(), torchcvnn.nn.modReLU()), example=(z,)
    )
    with torch.no_grad():
        y = gelu(z)
    y = mod_relu(y.add_(z))
    with torch.no_grad():
        mod_relu.b -= 100
    assert torch.autograd.grad(y.abs().sum(), z)[0].all()


@pytest.mark.parametrize("memory_format", [torch.contiguous_format, torch.channels_last])
def test_rule_serves_what_a_drop_in_gives_it(memory_format):
    model = nn.Sequential(torchcvnn.nn.BatchNorm2d(8), torchcvnn.nn.modReLU())
    cn.convert(model, example=(z := oracle.sample(SHAPE),))
    assert is_mod_relu(model(z.to(memory_format=memory_format)).grad_fn)


@pytest.mark.parametrize(
    "build",
    [
        torchcvnn.nn.Cardioid,
        torchcvnn.nn.zReLU,
        torchcvnn.nn.CPReLU,
        partial(torchcvnn.nn.Dropout, 0.1),
        on_each_part(partial(F.leaky_relu, negative_slope=0.011)),
        on_each_part(F.relu6),
        on_each_part(partial(F.gelu, approximate="tanh")),
        partial(Function, lambda z: torch.complex(z.real.relu(), z.imag)),
        partial(Function, lambda z: z if torch.rand(()) < 0.001 else crelu(z)),
        partial(Function, lambda z: crelu(z) if torch.is_grad_enabled() else z),
        on_each_part(lambda x: x.nan_to_num().relu()),
        RoughModReLU,
        partial(Function, lambda z: torch.cat([MERLIN(part) for part in z.split(64, 3)], 3)),
        partial(Function, lambda z: z if z[0, 0].numel() == 1 else MERLIN(z)),
        partial(Function, clipping_gradients),
        ClampedModReLU,
        Switchable,
        type("Registered", (torchcvnn.nn.modReLU,), {"__init_subclass__": lambda cls, key: None}),
        partial(Function, lambda z: torch.view_as_complex(torch.view_as_real(z).relu())),
    ],
)
def test_near_misses_and_modules_that_would_gain_nothing_get_no_rule(build):
    model = nn.Sequential(cn.ComplexBatchNorm(8), build())
    assert ruled.rule_of(cn.convert(model, example=(oracle.sample(SHAPE),))[1]) is None


Z = oracle.sample(SHAPE)
PAIR, LAST = (Z.real.clone(), Z.imag.clone()), (torch.view_as_real(Z),)
SAME, OTHER = "which computes the same function", "which computes another function"


@pytest.mark.parametrize(
    ("build", "example", "nearest"),
    [
        (partial(public.ComVoLayerNorm, 8), (Z[0],), "ComplexGroupNorm(num_groups=1"),
        (partial(public.WavehaxLayerNorm2d, 8), PAIR, OTHER),
        (partial(public.WavehaxBatchNorm2d, 8), PAIR, f"ComplexBatchNorm, {OTHER}"),
        (partial(public.D2FormerPreNorm, 8, nn.Tanh()), LAST, f"Norm(whiten=False), {SAME}"),
        (partial(public.YangNormSites, 8), PAIR, f"ComplexLayerNorm(whiten=False), {SAME}"),
        (partial(public.RetNetLayerNorm, 8), (Z,), f"ComplexLayerNorm(circular=True), {OTHER}"),
        (partial(public.RadialBatchNorm2d, 8), LAST, OTHER),
    ],
)
def test_the_others_are_named_with_the_nearest_layer(build, example, nearest, capsys):
    module = cn.convert(build(), example=example, verbose=True, strict=True)
    _, row, counts = capsys.readouterr().out.splitlines()
    assert f"({type(module).__name__})" in row
    assert nearest in row
    assert counts == "In all: 1 left alone"


def test_without_an_example_names_and_state_give_them_away(capsys):
    merlin = type("ComplexInstanceNormalization2d", (public.MerlinInstanceNormalization2d,), {})
    norms = merlin(), public.LucidrainsRMSNorm(8), public.TorchcvnnLayerNorm(8)
    cn.convert(nn.Sequential(*norms, public.ComVoLayerNorm(8)), verbose=True)
    assert capsys.readouterr().out.count("rules need an example") == 4


@pytest.mark.parametrize("build", [public.UformerChannelNorm, public.uformer_pooled_batch_norm])
def test_bare_torch_norms_are_not_named(build, capsys):
    cn.convert(build(8), example=LAST, verbose=True)
    assert "found no complex norm" in capsys.readouterr().out

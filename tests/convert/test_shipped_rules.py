"""Each public norm or activation without a drop-in gets a rule and stays equal, or is named."""

import copy
import re
from functools import partial

import complextorch.nn
import pytest
import torch
import torch.nn.functional as F
import torchcvnn.nn
from torch import nn
from torch.autograd import forward_ad

import complexnorm as cn
from tests.drop_ins.originals import assert_matches, is_converted
from tests.support import oracle

from . import public_norms as public
from .networks import assert_same_results

pytestmark = pytest.mark.filterwarnings("error:.*runs its own forward")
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
    "torchcvnn LayerNorm": partial(torchcvnn.nn.LayerNorm, 8),
    "torchcvnn RMSNorm": partial(torchcvnn.nn.RMSNorm, (6, 8)),
    "pasted LayerNorm": partial(public.TorchcvnnLayerNorm, (6, 8)),
    "pasted RMSNorm": partial(public.TorchcvnnRMSNorm, 8),
    "lucidrains": partial(public.LucidrainsRMSNorm, 8),
    "MERLIN": public.MerlinInstanceNormalization2d,
    "RetNet": partial(public.RetNetGroupNorm, 2, 8),
    "torchcvnn modReLU": torchcvnn.nn.modReLU,
    "complextorch modReLU": complextorch.nn.modReLU,
    "learned modReLU": partial(complextorch.nn.modReLU, learnable=True),
    "pasted modReLU": partial(public.PastedModReLU, 8),
    "torchcvnn GELU": torchcvnn.nn.CGELU,
    "torchcvnn ELU": torchcvnn.nn.CELU,
    "complextorch GELU": complextorch.nn.CGELU,
    "relu": partial(public.NamedOnParts, "relu"),
    "leaky_relu": partial(public.NamedOnParts, "leaky_relu"),
    "gelu": partial(public.NamedOnParts, "gelu"),
    "silu": partial(public.NamedOnParts, "silu"),
    "tanh": partial(public.NamedOnParts, "tanh"),
    "another slope": on_each_part(lambda x: F.leaky_relu(x, 0.2)),
    "another GELU": on_each_part(lambda x: F.gelu(x, approximate="tanh")),
    "sigmoid": partial(public.NamedOnParts, "sigmoid"),
}


@pytest.mark.parametrize("name", RULED)
def test_rule_is_found_and_equals_the_original_after_training(name):
    truth = RULED[name]()
    module = cn.convert(copy.deepcopy(truth), example=(oracle.sample(SHAPE),), strict=True)
    assert is_converted(module)
    with torch.no_grad():
        for parameter in truth.parameters():
            parameter -= 0.3 * torch.rand_like(parameter)
    module.load_state_dict(truth.state_dict())
    z = oracle.sample((7, *SHAPE[1:]), seed=1)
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


def test_another_function_as_a_setting_is_noticed():
    module = cn.convert(on_each_part(torch.relu)(), example=(z := oracle.sample(SHAPE),))
    module.function = (truth := on_each_part(torch.tanh)()).function
    with pytest.warns(UserWarning, match="its function has changed"):
        assert torch.equal(module(z), truth(z))


@pytest.mark.parametrize(
    "build", [torchcvnn.nn.modReLU, partial(complextorch.nn.modReLU, learnable=True)]
)
def test_mod_relu_gives_what_its_original_does_on_masked_values(build, backend):
    truth, z = build(), oracle.sample(SHAPE) * (torch.rand(SHAPE) < 0.5)
    nn.init.constant_(next(truth.parameters()), 0.5)
    module = cn.convert(copy.deepcopy(truth), example=(z,))
    assert_matches(module(z), truth(z))
    g = oracle.sample(SHAPE, seed=1)
    assert_matches(*(torch.autograd.grad(m(z), m.parameters(), g)[0] for m in (module, truth)))


@pytest.mark.parametrize("name", ["relu", "torchcvnn GELU", "torchcvnn modReLU"])
def test_activation_keeps_channels_last_both_ways(name):
    z = oracle.sample(SHAPE).contiguous(memory_format=torch.channels_last).requires_grad_()
    y = cn.convert(RULED[name](), example=(z,))(z)
    assert y.stride() == torch.autograd.grad(y, z, y.detach())[0].stride() == z.stride()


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


NEAR_MISSES = [
    (torchcvnn.nn.Cardioid, "output differs"),
    (torchcvnn.nn.zReLU, "it uses gt|it uses ge"),
    (on_each_part(F.relu6), "it uses relu6"),
    (partial(Function, lambda z: torch.complex(z.real.relu(), z.imag)), "output differs"),
    (partial(Function, lambda z: z if torch.rand(()) < 0.001 else crelu(z)), "it uses rand"),
    (partial(Function, lambda z: crelu(z) if torch.is_grad_enabled() else z), "is_grad_enabled"),
    (on_each_part(lambda x: x.nan_to_num().relu()), "it uses nan_to_num"),
    (RoughModReLU, "every side of its clamp_min"),
    (partial(Function, lambda z: z if z[:, 0].numel() == 1 else crelu(z)), "the size of an axis"),
    (partial(Function, clipping_gradients), "it uses requires_grad"),
    (ClampedModReLU, "every side of its clamp_min"),
    (Switchable, "it uses eq"),
    (partial(Function, lambda z: torch.view_as_complex(torch.view_as_real(z).relu())), "differs"),
]


@pytest.mark.parametrize(("build", "reason"), NEAR_MISSES)
def test_near_misses_and_modules_that_would_gain_nothing_are_left_alone(build, reason, capsys):
    module = cn.convert(build(), example=(oracle.sample(SHAPE),), verbose=True, strict=True)
    assert not is_converted(module)
    assert re.search(f"left alone, because .*({reason})", capsys.readouterr().out)


Z = oracle.sample(SHAPE)
PAIR, LAST = (Z.real.clone(), Z.imag.clone()), (torch.view_as_real(Z),)


@pytest.mark.parametrize(
    ("build", "example", "reason"),
    [
        (partial(public.ComVoLayerNorm, 8), (Z[0],), "a module as an object"),
        (partial(public.WavehaxLayerNorm2d, 8), PAIR, "a module as an object"),
        (partial(public.WavehaxBatchNorm2d, 8), PAIR, "a module as an object"),
        (partial(public.RadialBatchNorm2d, 8), LAST, "it uses hypot"),
        (partial(public.LucidrainsRMSNorm, 8), None, "there is no example"),
        (partial(torchcvnn.nn.LayerNorm, 8), None, "there is no example"),
    ],
)
def test_norms_that_compute_something_else_are_a_complaint(build, example, reason):
    with pytest.raises(ValueError, match=reason):
        cn.convert(build(), example=example, strict=True)


@pytest.mark.parametrize("build", [public.UformerChannelNorm, public.uformer_pooled_batch_norm])
def test_bare_torch_norms_are_not_named(build, capsys):
    cn.convert(build(8), example=LAST, verbose=True)
    assert "found no complex norm" in capsys.readouterr().out


def test_activation_passes_tangents_on():
    truth = public.NamedOnParts("tanh")
    with forward_ad.dual_level(), torch.no_grad():
        dual = forward_ad.make_dual(Z, oracle.sample(SHAPE, seed=1))
        layers = cn.convert(copy.deepcopy(truth), example=(Z,)), truth
        assert_matches(*(forward_ad.unpack_dual(layer(dual)).tangent for layer in layers))

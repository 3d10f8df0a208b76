"""convert swaps what it can prove, and leaves everything else as it was."""

import copy
import logging
import warnings

import complextorch.nn
import cplxmodule.nn
import pytest
import torch
import torchcvnn.nn
from complexPyTorch import complexLayers
from torch import nn
from torch.nn.utils import parametrize, prune

import complexnorm as cn
from complexnorm._libraries.table import LIBRARIES
from tests.drop_ins import stand_ins
from tests.drop_ins.originals import (
    assert_matches,
    assert_same_function,
    every_layout,
    every_library,
    is_drop_in,
    original,
    randomize,
    sample,
    state_of,
    step,
)
from tests.support.watchers import needs_torchscript


def twins(build):
    """Two equal layers; some cannot be deep-copied once they have run."""
    first = randomize(build())
    return first, copy.deepcopy(first)


@every_library
def test_layer_is_swapped_at_any_depth_in_the_middle_of_training(name, caplog):
    layer, truth = twins(lambda: original(name, eps=0.05, track_running_stats=True))
    z, grad_output = sample(), sample()
    for module in (layer, truth):
        step(module, name, z, grad_output)
    model = nn.Sequential(nn.ReLU(), nn.ModuleDict({"norm": layer}))
    parameters, state, random = list(model.parameters()), state_of(model), torch.get_rng_state()

    with caplog.at_level(logging.INFO, "complexnorm"):
        assert cn.convert(model, strict=True) is model

    assert caplog.messages == [f"Swapped 1.norm ({type(layer).__name__}) for the {name} drop-in"]
    assert torch.equal(torch.get_rng_state(), random)
    assert all(a is b for a, b in zip(model.parameters(), parameters, strict=True))
    assert_matches(model.state_dict(), state, tolerance=0)
    assert_matches(parameters[0].grad, next(truth.parameters()).grad, tolerance=0)
    swapped = model[1].norm
    assert is_drop_in(swapped)
    assert cn.convert(model, strict=True)[1].norm is swapped
    assert_same_function(swapped, truth, name)


@pytest.mark.parametrize(
    ("name", "build", "shape"),
    [
        ("complexpytorch", complexLayers.ComplexBatchNorm1d, (9, 3)),
        ("complexpytorch_naive", complexLayers.NaiveComplexBatchNorm1d, (4, 3, 5)),
        ("torchcvnn", torchcvnn.nn.BatchNorm1d, (4, 3, 5)),
        ("cplxmodule", cplxmodule.nn.CplxBatchNorm1d, (9, 3)),
        ("cplxmodule", cplxmodule.nn.CplxBatchNorm3d, (2, 3, 2, 2, 4)),
        ("complextorch", complextorch.nn.BatchNorm1d, (4, 3, 5)),
        ("complextorch", complextorch.nn.BatchNorm3d, (2, 3, 2, 2, 4)),
        ("complextorch_naive", complextorch.nn.NaiveBatchNorm3d, (2, 3, 2, 2, 4)),
    ],
)
def test_layers_of_other_ranks_are_swapped(name, build, shape):
    layer, truth = twins(lambda: build(3, eps=0.05))
    swapped = cn.convert(layer, strict=True)
    assert is_drop_in(swapped)
    assert_same_function(swapped, truth, name, shape)


@pytest.mark.parametrize("name", ["se_dcunet", "complexpytorch", "cplxmodule", "frcrn"])
@pytest.mark.parametrize("channels", [1, 2, 5, 1024])
@pytest.mark.parametrize(
    "options",
    [{"momentum": None}, {"affine": False}, {"affine": False, "track_running_stats": False}],
    ids=str,
)
def test_proof_succeeds_at_any_width_and_with_any_options(name, channels, options):
    assert is_drop_in(cn.convert(original(name, channels, **options), strict=True))


@every_layout
@pytest.mark.parametrize(
    "context", [torch.no_grad, torch.inference_mode, lambda: torch.autocast("cpu")]
)
def test_proof_does_not_depend_on_the_callers_modes(name, context):
    layer = original(name)
    with context():
        swapped = cn.convert(layer, strict=True)
    assert is_drop_in(swapped)
    assert step(swapped, name, sample(), sample())["grad_input"].isfinite().all()


@every_layout
@pytest.mark.parametrize("move", [nn.Module.half, nn.Module.double, lambda m: m.to("meta")])
def test_layers_are_swapped_in_any_precision_and_on_any_device(name, move):
    layer = move(original(name))
    swapped = cn.convert(layer, strict=True)
    assert is_drop_in(swapped)
    assert {buffer.device for buffer in swapped.buffers()} == {next(layer.buffers()).device}
    assert torch.float16 not in {buffer.dtype for buffer in swapped.buffers()}


class PastedWithAnotherForm(stand_ins.SeDcunet):
    def forward(self, spectrum):
        return torch.stack(self.on_axis_1(*spectrum.unbind(-1)), -1)


class PastedWithOtherNames(stand_ins.Split):
    parts = ("norm_imag", "norm_real")

    def forward(self, x):
        return torch.stack([self.norm_real(x[..., 0]), self.norm_imag(x[..., 1])], -1)


@pytest.mark.parametrize("build", [PastedWithAnotherForm, PastedWithOtherNames])
def test_adapted_copies_are_swapped(build):
    layer, truth = twins(lambda: build(3))
    swapped = cn.convert(layer, strict=True)
    assert is_drop_in(swapped)
    assert_same_function(swapped, truth, "frcrn")


def test_modes_sharing_and_frozen_parameters_are_kept():
    shared, frozen = original("torchcvnn").eval().requires_grad_(False), original("frcrn")
    for part in frozen.children():
        part.eval()
    model = nn.Sequential(shared, nn.Sequential(shared), shared, frozen)
    modes = [module.training for module in model.modules()]
    cn.convert(model, strict=True)
    assert is_drop_in(model[0])
    assert model[0] is model[1][0] is model[2]
    assert [module.training for module in model.modules()] == modes
    assert not model[0].weight.requires_grad


def test_live_optimiser_goes_on():
    models = twins(lambda: nn.Sequential(original("complexpytorch")))
    optimisers = [torch.optim.Adam(model.parameters(), 0.05) for model in models]
    for k in range(6):
        if k == 3:
            cn.convert(models[0], strict=True)
        z, target = sample(), sample()
        for model, optimiser in zip(models, optimisers, strict=True):
            optimiser.zero_grad()
            (model(z) - target).abs().square().mean().backward()
            optimiser.step()
    assert_matches(models[0].state_dict(), models[1].state_dict())


def test_other_modules_are_passed_over_in_silence():
    model = nn.Sequential(
        nn.BatchNorm2d(3),
        nn.BatchNorm1d(3, affine=False, track_running_stats=False),
        nn.InstanceNorm2d(3),
        nn.LazyBatchNorm2d(),
        nn.Sequential(nn.BatchNorm2d(3), nn.BatchNorm2d(3)),
        cn.ComplexBatchNorm(2),
        complextorch.nn.LayerNorm(3),
        complextorch.nn.MagBatchNorm2d(3),
    )
    modules = list(model.modules())
    assert list(cn.convert(model, strict=True).modules()) == modules


def test_only_modules_can_be_converted():
    with pytest.raises(TypeError, match=r"model must be a torch\.nn\.Module, got OrderedDict"):
        cn.convert(nn.Linear(2, 2).state_dict())


def variant(base=stand_ins.EspnetDcunet, **members):
    return type("Variant", (base,), members)(3, track_running_stats=True)


def followed_by(function):
    return variant(forward=lambda self, x: function(stand_ins.EspnetDcunet.forward(self, x)))


def changed(name, change):
    layer = original(name, track_running_stats=True)
    change(layer)
    return layer


def remember_with_fixed_momentum(self, mean, cov):
    self.momentum = 0.1
    stand_ins.Whitening.remember(self, mean, cov)


LOOK_ALIKES = {
    "eps stored": (lambda: variant(eps_is_stored=True), "running cov in training differs"),
    "fixed momentum": (lambda: variant(remember=remember_with_fixed_momentum), "running mean in"),
    "always trains": (lambda: variant(train=lambda self, mode: self), "output in eval differs"),
    "conjugates": (lambda: followed_by(torch.conj), "output in training differs"),
    "clamps": (lambda: followed_by(lambda y: y / (y.abs() / 50).clamp(min=1)), "output in"),
    "scales gradients": (
        lambda: followed_by(lambda y: 2 * y - y.detach()),
        "gradient of the input",
    ),
    "adds noise": (lambda: followed_by(lambda y: y + 0.01 * torch.randn_like(y)), "output in"),
    "raises": (lambda: followed_by(lambda y: 1 / 0), "fails on a probe: ZeroDivisionError"),
    "differs at one rank": (lambda: followed_by(lambda y: -y if y.ndim == 3 else y), "output in"),
    "takes a mask": (lambda: variant(forward=lambda self, x, mask=None: x), r"forward\(x, mask"),
    "swaps parts": (
        lambda: variant(stand_ins.Asteroid, parts=("im_module", "re_module")),
        "output",
    ),
    "own loader": (lambda: variant(get_extra_state=lambda self: 1), "own get_extra_state"),
    "eps of zero": (lambda: original("se_dcunet", eps=0.0), "eps must be positive"),
    "more state": (
        lambda: changed("dccrn", lambda m: m.register_buffer("gate", torch.ones(3))),
        "its state is not that of se_dcunet",
    ),
    "submodule": (
        lambda: changed("dccrn", lambda m: m.add_module("act", nn.PReLU())),
        "submodules would be lost: act",
    ),
    "hook": (lambda: changed("dccrn", lambda m: m.register_forward_hook(print)), "hooks"),
    "hook on a part": (
        lambda: changed("frcrn", lambda m: m.bn_im.register_full_backward_hook(print)),
        "hooks",
    ),
    "pruned": (lambda: changed("cplxmodule", lambda m: prune.identity(m, "weight")), "hooks"),
    "parametrised": (
        lambda: changed(
            "dccrn", lambda m: parametrize.register_parametrization(m, "Wri", nn.Tanh())
        ),
        "parametrisations",
    ),
    "patched": (lambda: changed("dccrn", lambda m: setattr(m, "forward", abs)), "replaced"),
    "unequal parts": (lambda: changed("frcrn", lambda m: m.bn_re.eval()), "two real norms differ"),
    "one part twice": (
        lambda: changed("frcrn", lambda m: setattr(m, "bn_im", m.bn_re)),
        "one real norm",
    ),
}


@pytest.mark.parametrize("kind", LOOK_ALIKES)
def test_look_alike_is_left_alone_with_the_reason(kind):
    build, reason = LOOK_ALIKES[kind]
    model = nn.Sequential(original("torchcvnn"), build())
    modules, random = list(model), torch.get_rng_state()
    buffers = {key: buffer.clone() for key, buffer in model.named_buffers()}
    message = rf"1 \(\w+\) is left alone, because .*({reason})"

    with pytest.raises(ValueError, match=message):
        cn.convert(model, strict=True)
    assert list(model) == modules

    with pytest.warns(UserWarning, match=message) as caught:
        cn.convert(model)
    assert [warning.filename for warning in caught] == [__file__]
    assert is_drop_in(model[0])
    assert model[1] is modules[1]
    assert torch.equal(torch.get_rng_state(), random)
    assert_matches(dict(model.named_buffers()), buffers, tolerance=0)


@pytest.mark.parametrize(
    "switch", ["batch_unbiased", "running_unbiased", "eps_in_running", "eps_in_eval"]
)
@pytest.mark.parametrize("channels", [2, 64])
def test_proof_tells_each_convention_apart_even_on_its_largest_probe(switch, channels, monkeypatch):
    library = LIBRARIES["complextorch"]
    flipped = library.conventions._replace(**{switch: not getattr(library.conventions, switch)})
    for name in ("cplxmodule", "complextorch"):
        monkeypatch.setitem(LIBRARIES, name, LIBRARIES[name]._replace(conventions=flipped))
    with pytest.raises(ValueError, match="differs from that of complextorch"):
        cn.convert(complextorch.nn.BatchNorm3d(channels), strict=True)


def test_split_layer_whose_child_is_also_called_directly_is_left_alone():
    layer = original("frcrn")
    with pytest.raises(ValueError, match="also used elsewhere"):
        cn.convert(nn.Sequential(layer, layer.bn_re), strict=True)


@needs_torchscript
def test_scripted_real_norms_are_passed_over_in_silence():
    model = torch.jit.script(nn.Sequential(nn.BatchNorm1d(3), nn.InstanceNorm1d(3)))
    assert cn.convert(model, strict=True) is model


@needs_torchscript
def test_traced_layer_is_left_alone():
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        traced = torch.jit.trace(original("dccrn").eval(), torch.randn(4, 6))
    with pytest.raises(ValueError, match="TorchScript"):
        cn.convert(traced, strict=True)

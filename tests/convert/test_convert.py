"""convert takes what it understands, and leaves everything else as it was."""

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
from complexnorm.compat._drop_ins.libraries import CONVERTIBLE
from tests.drop_ins import stand_ins
from tests.drop_ins.originals import (
    assert_matches,
    assert_same_function,
    every_layout,
    every_library,
    is_converted,
    original,
    randomize,
    sample,
    state_of,
    step,
)
from tests.support.state import assert_state_equal
from tests.support.watchers import needs_torchscript

pytestmark = pytest.mark.filterwarnings("error:.*runs its own forward")


def twins(build):
    """Two equal layers; some cannot be deep-copied once they have run."""
    first = randomize(build())
    return first, copy.deepcopy(first)


@every_library
def test_layer_is_converted_at_any_depth_in_the_middle_of_training(name, caplog):
    layer, truth = twins(lambda: original(name, eps=0.05, track_running_stats=True))
    z, grad_output = sample(), sample()
    for module in (layer, truth):
        step(module, name, z, grad_output)
    model = nn.Sequential(nn.ReLU(), nn.ModuleDict({"norm": layer}))
    parameters, state, random = list(model.parameters()), state_of(model), torch.get_rng_state()

    with caplog.at_level(logging.INFO, "complexnorm"):
        assert cn.convert(model, strict=True) is model

    (message,) = caplog.messages
    assert message.startswith(f"1.norm ({type(layer).__name__}) is converted as ")
    assert torch.equal(torch.get_rng_state(), random)
    assert all(a is b for a, b in zip(model.parameters(), parameters, strict=True))
    assert_matches(model.state_dict(), state, tolerance=0)
    assert_matches(parameters[0].grad, next(truth.parameters()).grad, tolerance=0)
    assert model[1].norm is layer
    assert isinstance(layer, type(truth))
    assert isinstance(layer, cn.ComplexNorm)
    assert repr(layer) == repr(truth)
    assert_same_function(cn.convert(layer, strict=True), truth, name)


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
def test_layers_of_other_ranks_are_converted(name, build, shape):
    layer, truth = twins(lambda: build(3, eps=0.05))
    converted = cn.convert(layer, strict=True)
    assert is_converted(converted)
    assert_same_function(converted, truth, name, shape)


@pytest.mark.parametrize("name", ["se_dcunet", "complexpytorch", "cplxmodule", "frcrn"])
@pytest.mark.parametrize("channels", [1, 2, 105])
@pytest.mark.parametrize(
    "options",
    [{"momentum": None}, {"affine": False}, {"affine": False, "track_running_stats": False}],
    ids=str,
)
def test_comparison_succeeds_at_any_width_and_with_any_options(name, channels, options):
    assert is_converted(cn.convert(original(name, channels, **options), strict=True))


@every_layout
@pytest.mark.parametrize(
    "context", [torch.no_grad, torch.inference_mode, lambda: torch.autocast("cpu")]
)
def test_comparison_does_not_depend_on_the_callers_modes(name, context):
    layer = original(name)
    with context():
        converted = cn.convert(layer, strict=True)
    assert is_converted(converted)
    assert step(converted, name, sample(), sample())["grad_input"].isfinite().all()


@every_layout
@pytest.mark.parametrize("move", [nn.Module.half, nn.Module.double, lambda m: m.to("meta")])
def test_layers_are_converted_in_any_precision_and_on_any_device(name, move):
    layer = move(original(name))
    converted = cn.convert(layer, strict=True)
    assert is_converted(converted)
    assert {buffer.device for buffer in converted.buffers()} == {next(layer.buffers()).device}


class PastedWithAnotherForm(stand_ins.SeDcunet):
    def forward(self, spectrum):
        return torch.stack(self.on_axis_1(*spectrum.unbind(-1)), -1)


class PastedWithOtherNames(stand_ins.Split):
    parts = ("norm_imag", "norm_real")

    def forward(self, x):
        return torch.stack([self.norm_real(x[..., 0]), self.norm_imag(x[..., 1])], -1)


@pytest.mark.parametrize("build", [PastedWithAnotherForm, PastedWithOtherNames])
def test_adapted_copies_are_converted(build):
    layer, truth = twins(lambda: build(3))
    converted = cn.convert(layer, strict=True)
    assert is_converted(converted)
    assert_same_function(converted, truth, "frcrn")


def test_modes_sharing_and_frozen_parameters_are_kept():
    shared, frozen = original("torchcvnn").eval().requires_grad_(False), original("frcrn")
    for part in frozen.children():
        part.eval()
    model = nn.Sequential(shared, nn.Sequential(shared), shared, frozen)
    modes = [module.training for module in model.modules()]
    cn.convert(model, strict=True)
    assert is_converted(model[0])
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
    self.num_batches_tracked += 1
    for name, new in zip(self.means + self.covariances, mean + cov):  # noqa: B905
        getattr(self, name).lerp_(new.detach(), 0.1)


def catching(y):
    try:
        return y.view(y.shape)
    except RuntimeError:
        return y


def recording(self, x):
    self.last = x
    return stand_ins.EspnetDcunet.forward(self, x)


def overwriting(self, x):
    y = stand_ins.EspnetDcunet.forward(self, x * 1)
    x.detach().mul_(2)
    return y


def under_autocast(y):
    with torch.autocast("cpu", enabled=False):
        return y


class Identity(torch.autograd.Function):
    forward = backward = staticmethod(lambda ctx, y: y.clone())


SEEN, TABLE = [], {"gain": 1.0}
# Each kind of refusal, with the words of its reason.
LOOK_ALIKES = {
    # The comparison
    "eps stored": (lambda: variant(eps_is_stored=True), "RVrr differs"),
    "fixed momentum": (lambda: variant(remember=remember_with_fixed_momentum), "RMr differs"),
    "conjugates": (lambda: followed_by(torch.conj), "output differs"),
    "slightly off": (lambda: followed_by(lambda y: y * (1 + 1e-7)), "output differs"),
    "off by a size": (lambda: followed_by(lambda y: y * (1 + 1e-3 / len(y))), "output differs"),
    "clamps": (lambda: followed_by(lambda y: y / (y.abs() / 50).clamp(min=1)), "output differs"),
    "clamps far out": (
        lambda: followed_by(lambda y: torch.complex(y.real.clamp(max=1e30), y.imag)),
        "no probe reaches every side of its clamp",
    ),
    "scales gradients": (lambda: followed_by(lambda y: 2 * y - y.detach()), "gradient of input 0"),
    "returns a tuple": (lambda: followed_by(lambda y: (y,)), "type of output differs"),
    "overwrites its input": (lambda: variant(forward=overwriting), "overwrites its input"),
    "raises": (lambda: followed_by(lambda y: 1 / 0), "fails on a probe: ZeroDivisionError"),
    # What Python looks at
    "values": (lambda: followed_by(lambda y: y if y.real.sum() else -y), "a tensor's values"),
    "an item": (lambda: followed_by(lambda y: -y if y.real.sum().item() > 1e30 else y), "values"),
    "a rounded item": (lambda: followed_by(lambda y: y + 0 * int(y.real.sum())), "it rounds"),
    "a size": (lambda: followed_by(lambda y: -y if len(y) == 64 else y), "the size of an axis"),
    "half a size": (lambda: followed_by(lambda y: y + 0 * (len(y) // 2)), "the size of an axis"),
    "a dtype": (lambda: followed_by(lambda y: y if y.dtype != torch.float32 else -y), "a dtype"),
    "a device": (lambda: followed_by(lambda y: -y if y.device.type == "mps" else y), "a device"),
    "a class": (
        lambda: followed_by(lambda y: -y if isinstance(y, nn.Parameter) else y),
        "a class that may change",
    ),
    "identity": (lambda: followed_by(lambda y: -y if y is SEEN else y), "objects with `is`"),
    "try": (lambda: followed_by(catching), "catching has a `try` statement"),
    "a dict": (lambda: followed_by(lambda y: y * TABLE["gain"]), "TABLE, which is a dict"),
    "autocast": (lambda: followed_by(under_autocast), "it calls autocast"),
    # Operations
    "noise": (lambda: followed_by(lambda y: y + 0 * torch.randn_like(y)), "it uses randn_like"),
    "NaN": (lambda: followed_by(lambda y: -y if y.isnan().any() else y), "it uses isnan"),
    "a mask": (lambda: followed_by(lambda y: y * (y.abs() < 1e30)), "it uses lt"),
    "a slice": (lambda: followed_by(lambda y: y[:1000]), "index depends on the size of an axis"),
    "windows": (lambda: followed_by(lambda y: y.split(1000)[0]), "split depends on the size"),
    "a count as an axis": (lambda: followed_by(lambda y: y.unsqueeze(len(y) - 3)), "unsqueeze"),
    "another device": (lambda: followed_by(lambda y: y.to("cpu")), "it gives 'cpu' to to"),
    "another precision": (lambda: followed_by(lambda y: y.to(torch.complex128)), "complex128"),
    "a Function": (lambda: followed_by(lambda y: Identity.apply(y)), "Function Identity"),
    # Writes
    "an attribute": (lambda: variant(forward=recording), "writes to self.last, which is no buffer"),
    "a list": (lambda: followed_by(lambda y: SEEN.append(1) or y), "it writes to SEEN"),
    # The module
    "hook on a part": (
        lambda: changed("frcrn", lambda m: m.bn_im.register_full_backward_hook(print)),
        "bn_im has hooks",
    ),
    "parametrised": (
        lambda: changed(
            "dccrn", lambda m: parametrize.register_parametrization(m, "Wri", nn.Tanh())
        ),
        "parametrised",
    ),
    "patched": (lambda: changed("dccrn", lambda m: setattr(m, "forward", abs)), "replaced"),
    "eps of zero": (lambda: original("se_dcunet", eps=0.0), "eps is no number that"),
    "unequal parts": (
        lambda: changed("frcrn", lambda m: setattr(m.bn_re, "eps", 0.1)),
        "their eps",
    ),
    "one part twice": (
        lambda: changed("frcrn", lambda m: setattr(m, "bn_im", m.bn_re)),
        "used under two names",
    ),
    "synchronised": (
        lambda: nn.SyncBatchNorm.convert_sync_batchnorm(original("frcrn")),
        "synchronise themselves",
    ),
    "own call": (lambda: variant(__call__=lambda self, x: x), "its own __call__"),
    "registry": (lambda: variant(__init_subclass__=lambda cls: None), "watches for subclasses"),
}


@pytest.mark.parametrize("kind", LOOK_ALIKES)
def test_look_alike_is_left_alone_with_the_reason(kind):
    build, reason = LOOK_ALIKES[kind]
    model = nn.Sequential(original("torchcvnn"), build())
    random = torch.get_rng_state()
    state = state_of(model)
    message = rf"1 \(\w+\) is left alone, because .*({reason})"

    with pytest.raises(ValueError, match=message):
        cn.convert(model, strict=True)
    assert not any(map(is_converted, model))

    with pytest.warns(UserWarning, match=message) as caught:
        cn.convert(model)
    assert [warning.filename for warning in caught] == [__file__]
    assert is_converted(model[0])
    assert not is_converted(model[1])
    assert torch.equal(torch.get_rng_state(), random)
    assert_state_equal(model, state)


@pytest.mark.parametrize(
    "switch", ["batch_unbiased", "running_unbiased", "eps_in_running", "eps_in_eval"]
)
@pytest.mark.parametrize("channels", [2, 64])
def test_comparison_tells_each_convention_apart(switch, channels, monkeypatch):
    library = CONVERTIBLE["complextorch"]
    flipped = library.conventions._replace(**{switch: not getattr(library.conventions, switch)})
    for name in ("cplxmodule", "complextorch"):
        monkeypatch.setitem(CONVERTIBLE, name, CONVERTIBLE[name]._replace(conventions=flipped))
    with pytest.raises(ValueError, match="differs from that of"):
        cn.convert(complextorch.nn.BatchNorm3d(channels), strict=True)


KEPT = {
    "own loader": lambda: variant(
        _load_from_state_dict=lambda *args: nn.Module._load_from_state_dict(*args)
    ),
    "optional argument": lambda: variant(
        forward=lambda self, x, mask=None: (
            stand_ins.EspnetDcunet.forward(self, x) if mask is None else x
        )
    ),
    "more state": lambda: changed(
        "espnet_dcunet", lambda m: m.register_buffer("gate", torch.ones(3))
    ),
    "submodule": lambda: changed("espnet_dcunet", lambda m: m.add_module("act", nn.Tanh())),
    "hook": lambda: changed(
        "espnet_dcunet", lambda m: m.register_forward_hook(lambda _, __, y: 2 * y)
    ),
    "pruned": lambda: changed("espnet_dcunet", lambda m: prune.l1_unstructured(m, "Wri", 1)),
}


@pytest.mark.parametrize("kind", KEPT)
def test_what_the_object_keeps_is_no_reason_to_refuse_it(kind):
    layer, truth = KEPT[kind](), KEPT[kind]()
    layer.load_state_dict(truth.state_dict())
    assert_same_function(cn.convert(layer, strict=True), truth, "espnet_dcunet")


def test_equal_layers_are_compared_once_and_others_on_their_own():
    model = cn.convert(nn.Sequential(*(original("dccrn", channels) for channels in (3, 3, 4))))
    assert type(model[0]) is type(model[1]) is not type(model[2])
    assert model[2](torch.randn(5, 8)).shape == (5, 8)


@needs_torchscript
def test_scripted_real_norms_are_passed_over_in_silence():
    model = torch.jit.script(nn.Sequential(nn.BatchNorm1d(3), nn.InstanceNorm1d(3)))
    assert cn.convert(model, strict=True) is model


@needs_torchscript
def test_traced_layer_is_left_alone():
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        traced = torch.jit.trace(original("dccrn").eval(), torch.randn(4, 6))
    with pytest.warns(UserWarning, match="found no layer"):
        assert not is_converted(cn.convert(traced, strict=True))

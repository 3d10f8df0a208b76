"""Whatever is done to the children of a split layer counts, be it a drop-in or converted."""

import copy
import functools
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.modules.batchnorm import _BatchNorm
from torch.nn.utils import parametrize, prune
from torch.optim import swa_utils

import complexnorm as cn
from tests.support.forms import to_form

from . import originals, per_sample_originals
from .originals import (
    ORIGINALS,
    assert_matches,
    assert_same_function,
    call,
    drop_in,
    original,
    randomize,
    sample,
    state_of,
)

SPLIT = [name for name in ORIGINALS if list(original(name).children())]
pytestmark = pytest.mark.filterwarnings("ignore:.*runs its own forward")
every_split = pytest.mark.parametrize("name", SPLIT)


@pytest.fixture(params=["converted", "drop-in"])
def ours_and_original(request):
    def build(name):
        truth = randomize(original(name))
        layer = (
            drop_in(name) if request.param == "drop-in" else cn.convert(original(name), strict=True)
        )
        layer.load_state_dict(truth.state_dict())
        return layer, truth

    return build


def first_child(layer):
    return next(layer.named_children())


def hook(layer):
    first_child(layer)[1].register_forward_hook(lambda module, input, output: 2 * output + 1)


def patch_forward(layer):
    child = first_child(layer)[1]
    forward = child.forward
    child.forward = lambda x: forward(x).tanh()


def both(action):
    return lambda layer: [action(child) for child in layer.children()]


CHANGES = {
    "hook": hook,
    "patched forward": patch_forward,
    "pruned": both(lambda child: prune.l1_unstructured(child, "weight", 1)),
    "parametrised": both(lambda c: parametrize.register_parametrization(c, "weight", nn.Tanh())),
    "one in eval": lambda layer: first_child(layer)[1].eval(),
    "one momentum": lambda layer: setattr(first_child(layer)[1], "momentum", None),
    "one eps": lambda layer: setattr(first_child(layer)[1], "eps", 0.5),
    "one untracked": lambda layer: setattr(first_child(layer)[1], "track_running_stats", False),
    "one replaced": lambda layer: setattr(layer, first_child(layer)[0], nn.GroupNorm(1, 3)),
    "both frozen": both(lambda child: child.eval()),
    "both cumulative, one ahead": lambda layer: (
        both(lambda child: setattr(child, "momentum", None))(layer),
        first_child(layer)[1](torch.arange(24.0).view(2, 3, 2, 2)),
    ),
}


@every_split
@pytest.mark.parametrize("change", CHANGES)
def test_a_change_to_the_children_does_what_it_does_in_the_original(
    name, change, ours_and_original
):
    layer, truth = ours_and_original(name)
    for each in (layer, truth):
        CHANGES[change](each)
    assert_same_function(layer, truth, name)


@every_split
def test_plain_children_are_computed_by_one_kernel(name, ours_and_original):
    layer, _ = ours_and_original(name)
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        call(layer, name, sample())
    ran = [event.name for event in profile.events()]
    assert (ran.count("complexnorm::forward"), ran.count("aten::batch_norm")) == (1, 0)


@every_split
def test_children_keep_their_identity_and_their_kind(name):
    layer = original(name)
    children = list(layer.children())
    assert list(cn.convert(layer, strict=True).children()) == children
    assert all(isinstance(child, nn.BatchNorm2d) for child in children)
    assert all(isinstance(child, _BatchNorm) for child in drop_in(name).children())


@every_split
def test_torchs_update_bn_finds_them(name, ours_and_original):
    batches = [sample() + k for k in range(3)]
    layers = ours_and_original(name)
    for layer in layers:
        model = nn.Sequential(layer)
        model.forward = lambda z, layer=layer: call(layer, name, z)
        swa_utils.update_bn(batches, model)
    assert_matches(*(layer.state_dict() for layer in layers))


@every_split
def test_torchs_sync_converter_replaces_them_and_they_are_called(name, ours_and_original):
    layer, truth = ours_and_original(name)
    layer = nn.SyncBatchNorm.convert_sync_batchnorm(layer).eval()
    assert [type(child) for child in layer.children()] == 2 * [nn.SyncBatchNorm]
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        output = call(layer, name, z := sample())
    assert [event.name for event in profile.events()].count("aten::batch_norm") == 2
    assert_matches(output, call(truth.eval(), name, z))


def hooked(layer):
    first_child(layer)[1].register_forward_hook(lambda *_: None)
    return layer


@pytest.mark.parametrize("shape", [(8, 3), (4, 3, 5), (2, 3, 2, 2, 2, 2)])
def test_called_children_take_any_number_of_axes(shape):
    layer = randomize(drop_in("asteroid"))
    assert_same_function(hooked(copy.deepcopy(layer)), layer, "asteroid", shape)


@pytest.mark.parametrize("state", [torch.bfloat16, torch.float32, torch.float64])
@pytest.mark.parametrize("data", [torch.bfloat16, torch.float32, torch.float64])
def test_called_children_take_any_dtypes(state, data):
    layer = randomize(drop_in("frcrn")).to(state)
    called, x = hooked(copy.deepcopy(layer)), to_form(sample(), "last", data)
    for training in (True, False):
        torch.testing.assert_close(
            called.train(training)(x),
            layer.train(training)(x),
            rtol=0,
            atol=8 * torch.finfo(data).eps + 4e-6,
        )
    assert_matches(called.state_dict(), layer.state_dict())


def test_frozen_parent_freezes_called_children_and_update_bn_spares_them():
    layer, truth = drop_in("asteroid"), original("asteroid")
    hooked(layer).use_global_stats = True
    before, z = state_of(layer), sample()
    assert_matches(layer(z), truth.eval()(z))
    cn.update_bn([z], nn.Sequential(layer, nn.Identity()))
    assert all(module.training for module in layer.modules())
    torch.testing.assert_close(state_of(layer), before)


def test_pickles_of_the_first_release_get_real_children():
    path = Path(__file__).parents[1] / "checkpoints/format2_drop_ins.pt"
    layers = torch.load(path, weights_only=False)
    for name in SPLIT:
        truth = original(name, eps=0.05)
        truth.load_state_dict(layers[name].state_dict())
        assert all(isinstance(child, _BatchNorm) for child in layers[name].children())
        for each in (layers[name], truth):
            hook(each)
        assert_same_function(layers[name], truth, name)


def clamped(function):
    return functools.wraps(function)(lambda *args: function(*args).clamp(-1, 1))


@pytest.mark.parametrize(
    ("name", "owner", "attribute"),
    [
        ("asteroid", _BatchNorm, "forward"),
        ("asteroid", F, "batch_norm"),
        ("complexnn_layer", nn.LayerNorm, "forward"),
        ("complexnn_layer", F, "layer_norm"),
        ("d2former_instance", nn.InstanceNorm2d, "forward"),
    ],
)
def test_a_patch_of_torch_reaches_the_children(name, owner, attribute, monkeypatch):
    source = per_sample_originals if name in per_sample_originals.PER_SAMPLE else originals
    layers = source.drop_in(name), cn.convert(source.original(name), strict=True)
    monkeypatch.setattr(owner, attribute, clamped(getattr(owner, attribute)))
    for layer in layers:
        z = sample((4, 3, 2, 5) if source is originals else per_sample_originals.SHAPE)
        assert_matches(call(layer, name, z), call(source.original(name), name, z))
        assert call(layer, name, z).real.max() == 1


def test_a_rebound_name_of_torch_changes_nothing(monkeypatch):
    layer, z = per_sample_originals.drop_in("complexnn_layer"), sample((3, 6))
    expected = layer(z)
    monkeypatch.setattr(nn, "LayerNorm", type("FasterNorm", (nn.Module,), {}))
    assert torch.equal(layer(z), expected)

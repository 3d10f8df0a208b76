"""A drop-in is built, called and stored like its original."""

import inspect

import pytest
import torch
from torch import nn

import complexnorm as cn
from tests.support.forms import to_form

from . import stand_ins
from .originals import (
    assert_matches,
    assert_same_function,
    call,
    drop_in,
    every_layout,
    every_library,
    original,
    randomize,
    sample,
    state_of,
)


@every_library
def test_new_drop_in_equals_the_new_original_from_the_same_seed(name):
    layers = []
    for build in (original, drop_in):
        torch.manual_seed(1)
        layers.append(build(name))
        layers.append(torch.rand(1))
    theirs, their_draw, ours, our_draw = layers
    assert_matches(ours.state_dict(), theirs.state_dict(), tolerance=1e-7)
    assert list(dict(ours.named_parameters())) == list(dict(theirs.named_parameters()))
    assert our_draw == their_draw
    assert_same_function(ours, theirs, name)


@every_library
@pytest.mark.parametrize(
    "options", [{"affine": False}, {"track_running_stats": False}, {"momentum": None}], ids=str
)
def test_options_mean_what_they_do_in_the_original(name, options):
    options = {"eps": 0.1, "track_running_stats": True, **options}
    if name == "speechbrain":
        options.pop("affine", None)  # it has scale and center instead
    if name == "torchcvnn" and options["track_running_stats"]:
        options = {"eps": 0.1, "momentum": 0.5}  # the original raises on the other two
    theirs, ours = randomize(original(name, **options)), drop_in(name, **options)
    ours.load_state_dict(theirs.state_dict())
    assert_same_function(ours, theirs, name)
    theirs.load_state_dict(ours.state_dict())


@every_library
def test_arguments_of_forward_go_by_the_originals_names(name):
    keywords = list(inspect.signature(original(name).forward).parameters)
    layer = drop_in(name).eval()

    def by_keyword(*args):
        return layer(**dict(zip(keywords, args, strict=True)))

    z = sample()
    assert torch.equal(call(by_keyword, name, z), call(layer, name, z))


@every_layout
def test_reset_returns_to_a_new_layer(name):
    torch.manual_seed(1)
    layer = drop_in(name)
    new = state_of(layer)
    call(randomize(layer), name, sample())
    torch.manual_seed(1)
    layer.reset_parameters()
    assert_matches(layer.state_dict(), new, tolerance=0)


def test_drop_in_can_be_parametrised():
    theirs, ours = original("se_dcunet"), drop_in("se_dcunet")
    ours.load_state_dict(theirs.state_dict())
    for layer in (theirs, ours):
        nn.utils.parametrize.register_parametrization(layer, "Wri", nn.Tanh())
    assert_same_function(ours, theirs, "se_dcunet")


@pytest.mark.parametrize("axis", [0, 2, -1, -3])
def test_dccrn_splits_along_its_complex_axis(axis):
    theirs, ours = stand_ins.Dccrn(6, complex_axis=axis), drop_in("dccrn", complex_axis=axis)
    ours.load_state_dict(theirs.state_dict())
    x = to_form(sample(), "halves", channel_dim=axis)
    assert_matches(ours(x), theirs(x))


def test_speechbrain_takes_a_shape_and_a_channel_axis():
    x = torch.randn(5, 6, 4)
    assert_matches(
        cn.compat.drop_in("speechbrain", x.shape, dim=1)(x), stand_ins.Speechbrain(6, dim=1)(x)
    )


def test_speechbrain_without_scale_only_centres():
    layer, x = randomize(drop_in("speechbrain", scale=False)), 5 * torch.randn(8, 6) + 1
    assert list(layer.state_dict()) == ["beta", "num_batches_tracked", "moving_mean"]
    assert_matches(layer(x), x - x.mean(0) + layer.beta)
    assert_matches(layer.moving_mean, 0.1 * x.mean(0))
    assert_matches(layer.eval()(x), x - 0.1 * x.mean(0) + layer.beta)


def test_split_layer_goes_by_its_childrens_settings_and_mode():
    theirs, ours = original("frcrn"), drop_in("frcrn")
    for layer in (theirs, ours):
        for part in layer.children():
            part.momentum, part.eps = 0.7, 0.5
    assert_same_function(ours, theirs, "frcrn")
    for layer in (theirs, ours):
        for part in layer.train().children():
            part.eval()
    assert_same_function(ours, theirs, "frcrn")


@pytest.mark.parametrize("name", ["se_dcunet", "frcrn"])
def test_turning_tracking_off_later_does_what_it_does_in_the_original(name):
    theirs, ours = original(name), drop_in(name)
    ours.load_state_dict(theirs.state_dict())
    for module in (*theirs.modules(), *ours.modules()):
        module.track_running_stats = False
    assert_same_function(ours, theirs, name)


@pytest.mark.skipif(
    "bias" not in inspect.signature(torch.nn.BatchNorm2d).parameters,
    reason="this torch's batch norm takes no `bias`",
)
def test_split_layer_takes_torchs_further_arguments():
    layer = drop_in("frcrn", dtype=torch.float64, device="meta", bias=False)
    assert list(dict(layer.named_parameters())) == ["bn_re.weight", "bn_im.weight"]
    assert (layer.bn_im.running_var.dtype, layer.bn_im.weight.is_meta) == (torch.float64, True)


def test_split_layer_loads_checkpoints_from_before_torch_had_a_counter():
    theirs, ours = randomize(original("frcrn")), drop_in("frcrn")
    ours.load_state_dict({k: v for k, v in theirs.state_dict().items() if v.ndim})
    assert_matches(ours.state_dict(), theirs.state_dict(), tolerance=0)


@pytest.mark.parametrize(
    ("args", "kwargs", "error", "message"),
    [
        (("keras", 4), {}, ValueError, "name must be one of se_dcunet, dccrn"),
        (("se_dcunet",), {}, TypeError, r"drop_in\('se_dcunet'\) missing .* 'num_features'"),
        (("se_dcunet", 4), {"dim": 1}, TypeError, "unexpected keyword argument 'dim'"),
        (("se_dcunet", 0), {}, ValueError, "at least 1 complex channel"),
        (("se_dcunet", 2.0), {}, TypeError, "num_features must be an int"),
        (("frcrn", 4), {"eps": 0}, ValueError, "eps must be positive"),
        (("frcrn", 4), {"momentum": 2}, ValueError, "momentum must be between 0 and 1"),
        (("frcrn", 4), {"dtype": torch.int32}, TypeError, "dtype must be a floating"),
        (("dccrn", 5), {}, ValueError, "num_features .* must be even, got 5"),
        (("speechbrain",), {}, ValueError, "input_shape or input_size"),
        (("torchcvnn", 4), {"cdtype": torch.float32}, TypeError, "cdtype must be a complex"),
    ],
)
def test_bad_constructor_arguments_are_named(args, kwargs, error, message):
    with pytest.raises(error, match=message):
        cn.compat.drop_in(*args, **kwargs)


@pytest.mark.parametrize(
    ("name", "args", "message"),
    [
        ("se_dcunet", [torch.ones(4, 3)], r"called as layer\(xr, xi\)"),
        ("se_dcunet", [torch.ones(4, 3), torch.ones(5, 3)], "must share shape"),
        ("torchcvnn", [torch.ones(4, 3)], "z must be complex, got a torch.float32"),
        ("dccrn", [torch.ones(4, 7)], "2C channels"),
        ("frcrn", [torch.ones(4, 3, 3)], "axis of 2"),
        ("cplxmodule", [None], "got NoneType"),
    ],
)
def test_bad_input_is_named_and_changes_nothing(name, args, message):
    layer = drop_in(name)
    before = state_of(layer)
    with pytest.raises((TypeError, ValueError), match=message):
        layer(*args)
    assert_matches(layer.state_dict(), before, tolerance=0)


@every_library
@pytest.mark.parametrize("channels", [2, 3])
@pytest.mark.parametrize("tracked", [True, False])
def test_native_layer_refuses_a_foreign_checkpoint_and_names_the_drop_in(name, channels, tracked):
    checkpoint = nn.Sequential(original(name, channels, track_running_stats=tracked)).state_dict()
    model = nn.Sequential(cn.ComplexBatchNorm(channels, track_running_stats=tracked))
    before = state_of(model)
    needs_version = channels == 2 and not tracked and name in ("cplxmodule", "complextorch")
    for state in [checkpoint] if needs_version else [checkpoint, dict(checkpoint)]:
        with pytest.raises(RuntimeError, match=rf"state of 0 .*drop_in\('{name}', "):
            model.load_state_dict(state, strict=False)
    assert_matches(model.state_dict(), before, tolerance=0)


@pytest.mark.parametrize("channels", [1, 2, 3])
@pytest.mark.parametrize("tracked", [True, False])
@pytest.mark.parametrize("whiten", [True, False])
def test_native_checkpoint_is_never_taken_for_a_foreign_one(channels, tracked, whiten):
    saved, loaded = (
        randomize(cn.ComplexBatchNorm(channels, track_running_stats=tracked, whiten=whiten))
        for _ in range(2)
    )
    for state in (saved.state_dict(), dict(saved.state_dict())):
        randomize(loaded).load_state_dict(state)
        assert_matches(loaded.state_dict(), saved.state_dict(), tolerance=0)

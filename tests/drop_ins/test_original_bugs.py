"""Faults of the originals that a drop-in could have inherited."""

import copy
import gc
import weakref

import pytest
import torch
from torch.utils.checkpoint import checkpoint

import complexnorm as cn
from tests.support.forms import channels_last

from .originals import (
    ORIGINALS,
    assert_matches,
    call,
    drop_in,
    every_layout,
    every_library,
    original,
    randomize,
    sample,
    state_of,
    step,
)

REAL_FORMS = [name for name, (_, form) in ORIGINALS.items() if form != "complex"]


def tracking(name, channels=3, **options):
    return drop_in(name, channels, **{"track_running_stats": True, **options})


def surviving_inputs(layer, name):
    """How many of ten batches outlive their forward pass, with the collector off."""
    references = []
    gc.disable()
    try:
        for _ in range(10):
            z = sample().requires_grad_()
            references.append(weakref.ref(z))
            call(layer, name, z)
        del z
        return sum(reference() is not None for reference in references)
    finally:
        gc.enable()


@every_library
def test_running_statistics_keep_no_graph(name):
    layer = tracking(name)
    assert surviving_inputs(layer, name) == 0
    assert not any(buffer.requires_grad for buffer in layer.buffers())
    assert_matches(copy.deepcopy(layer).state_dict(), layer.state_dict(), tolerance=0)


def test_conversion_ends_the_leak_of_se_dcunet():
    layer = original("se_dcunet", track_running_stats=True)
    assert surviving_inputs(layer, "se_dcunet") == 10
    first = sample().requires_grad_()
    call(layer, "se_dcunet", first)
    first = weakref.ref(first)

    layer = cn.convert(layer, strict=True)
    gc.collect()
    assert first() is None
    assert surviving_inputs(layer, "se_dcunet") == 0


@every_library
def test_frozen_layer_has_gradients_after_training(name):
    layer, z, grad_output = tracking(name), sample(), sample()
    step(layer, name, z, grad_output)
    fresh = tracking(name)
    fresh.load_state_dict(layer.state_dict())
    assert_matches(*(step(m.eval(), name, z, grad_output) for m in (layer, fresh)))


@every_library
def test_channels_of_constant_phase_stay_finite(name):
    shape = (8, 256, 4, 4)
    z = 100 * torch.randn(shape) * torch.polar(torch.ones(256, 1, 1), 6.3 * torch.rand(256, 1, 1))
    layer = tracking(name, 256, momentum=1.0)
    for training in (True, False):
        results = step(layer.train(training), name, z, sample(shape))
        assert all(result.isfinite().all() for result in results.values())


@every_library
def test_huge_input_does_not_overflow(name):
    layer, z = tracking(name, eps=1e-12), sample()
    assert_matches(call(layer, name, 4e11 * z), call(layer, name, z))
    assert all(buffer.isfinite().all() for buffer in layer.buffers())


@pytest.mark.parametrize("name", REAL_FORMS)
@pytest.mark.parametrize("spread", [0.005, 20])
def test_half_precision_layer_is_accurate(name, spread):
    layer, z = tracking(name).half(), spread * sample()
    truth = copy.deepcopy(layer).float()
    # Input and output each round to 2^-11.
    assert_matches(call(layer, name, z, torch.float16), call(truth, name, z), tolerance=2e-3)
    assert_matches(dict(layer.named_buffers()), dict(truth.named_buffers()), tolerance=2e-3)


@pytest.mark.parametrize("name", REAL_FORMS)
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_autocast_activations_are_accurate(name, dtype):
    layer, z = tracking(name), 20 * sample()
    truth = copy.deepcopy(layer)
    with torch.autocast("cpu", dtype):
        output = call(layer, name, z, dtype)
    output.abs().sum().backward()
    assert_matches(output, call(truth, name, z), tolerance=2 * torch.finfo(dtype).eps)
    assert all(parameter.grad.isfinite().all() for parameter in layer.parameters())


@every_library
def test_autocast_leaves_single_precision_input_alone(name):
    layer, z = tracking(name), sample()
    expected = call(layer, name, z)
    with torch.autocast("cpu", torch.bfloat16):
        assert torch.equal(call(layer, name, z), expected)


@pytest.mark.filterwarnings("ignore:ComplexHalf")
def test_torchcvnn_takes_complex32():
    layer, z = drop_in("torchcvnn"), sample()
    assert_matches(call(layer, "torchcvnn", z, torch.float16), layer(z), tolerance=2e-3)


@pytest.mark.parametrize("name", ["complexpytorch", "torchcvnn"])
def test_casts_keep_imaginary_parts_of_the_state(name):
    layer = randomize(drop_in(name))
    layer(sample())
    before = state_of(layer)
    assert_matches(layer.to(torch.float32).state_dict(), before, tolerance=0)
    assert layer.to(torch.float64).running_mean.dtype == torch.complex128
    assert_matches(layer.float().state_dict(), before, tolerance=0)


@every_library
def test_double_layer_computes_in_double(name):
    layer = randomize(tracking(name, 2)).double()
    z = sample((3, 2, 2)).cdouble().requires_grad_()
    assert torch.autograd.gradcheck(
        lambda z: call(layer, name, z, torch.float64), z, fast_mode=True
    )


@every_library
def test_one_channel_is_treated_like_any_other(name):
    single, double, z = tracking(name, 1), tracking(name, 2), sample((4, 2, 5))
    for layer in (single, double):
        for parameter in layer.parameters():
            torch.nn.init.constant_(parameter, 0.5)
    for training in (True, False):
        expected = call(double.train(training), name, z)[:, :1]
        assert_matches(call(single.train(training), name, z[:, :1]), expected)


def test_torchcvnn_options_work():
    z = sample()
    plain = drop_in("torchcvnn", affine=False)
    assert_matches(plain(z), 2**0.5 * drop_in("torchcvnn")(z))

    cumulative = drop_in("torchcvnn", momentum=None)
    for shift in (0, 2, 7):
        cumulative(z + shift)
    assert_matches(cumulative.running_mean, z.mean((0, 2, 3)) + 3)

    wide = drop_in("torchcvnn", cdtype=torch.complex128)
    assert_matches(wide(z.cdouble()), drop_in("torchcvnn").double()(z.cdouble()), tolerance=1e-7)


@every_library
@pytest.mark.parametrize(
    ("shape", "message"),
    [((4, 6, 5), "must have 3 complex channels"), ((1, 3), "more than 1 value per channel")],
)
def test_wrong_channel_count_and_lone_value_are_refused(name, shape, message):
    layer = tracking(name)
    before = state_of(layer)
    with pytest.raises(ValueError, match=message):
        call(layer, name, sample(shape))
    assert_matches(layer.state_dict(), before, tolerance=0)


@every_library
def test_empty_batch_changes_no_state(name):
    layer = tracking(name)
    before = state_of(layer)
    assert call(layer, name, sample((0, 3, 5))).shape == (0, 3, 5)
    assert_matches(layer.state_dict(), before, tolerance=0)


@pytest.mark.parametrize("z", [sample(), channels_last(sample())], ids=["contiguous", "last"])
def test_torchcvnn_keeps_the_memory_format(z):
    assert drop_in("torchcvnn")(z).stride() == z.stride()


@pytest.mark.parametrize("name", ["complexpytorch", "se_dcunet"])
@pytest.mark.parametrize("shape", [(4, 3, 3), (4, 3, 5), (4, 3, 2, 3)])
def test_parameters_follow_the_channel_axis_at_every_rank(name, shape):
    layer, z = randomize(drop_in(name, track_running_stats=False)), sample(shape)
    truth = original(name, track_running_stats=False)
    truth.load_state_dict(layer.state_dict())
    assert_matches(call(layer, name, z), call(truth, name, z.view(4, 3, -1, 1)).view(shape))


def test_speechbrain_without_center_whitens_around_zero():
    layer, centred = drop_in("speechbrain", center=False), drop_in("speechbrain", momentum=1.0)
    assert not {"beta", "moving_mean"} & set(layer.state_dict())
    x = torch.randn(9, 6) + 1
    centred(x)
    centred.moving_mean.zero_()
    assert_matches(layer(x), centred.eval()(x))
    centred.load_state_dict(layer.state_dict(), strict=False)
    assert_matches(layer.eval()(x), centred(x))


@pytest.mark.parametrize("tracked", [True, False])
def test_speechbrain_without_momentum_runs_in_eval_before_training(tracked):
    x = torch.randn(9, 6)
    layers = (drop_in("speechbrain", momentum=m, track_running_stats=tracked) for m in (None, 0.1))
    assert_matches(*(layer.eval()(x) for layer in layers))


@every_layout
@pytest.mark.parametrize("reentrant", [False, True])
def test_activation_checkpointing_updates_the_statistics_once(name, reentrant):
    layer, z = tracking(name), sample().requires_grad_()
    truth = copy.deepcopy(layer)
    checkpoint(call, layer, name, z, use_reentrant=reentrant).abs().sum().backward()
    call(truth, name, z)
    assert_matches(layer.state_dict(), truth.state_dict(), tolerance=0)

"""What the running statistics learn, and when."""

import copy
import math

import pytest
import torch
from torch.utils.checkpoint import checkpoint

import complexnorm as cn
from complexnorm import ops
from tests.support import oracle
from tests.support.state import assert_state_equal, snapshot

pytestmark = pytest.mark.usefixtures("backend")


@pytest.mark.parametrize("whiten", [True, False])
def test_update_takes_the_unbiased_covariance_without_eps(whiten, device):
    norm = cn.ComplexBatchNorm(3, eps=0.5, momentum=0.25, whiten=whiten, device=device)
    buffers = list(norm.buffers())
    x = oracle.sample((2, 3, 3), device).requires_grad_()
    oracle.assert_close(norm(x), oracle.layer_output(norm, x))
    mean, cov = oracle.moments(x, correction=1)
    identity = torch.eye(2, device=device)
    oracle.assert_close(norm.running_mean, 0.25 * mean)
    oracle.assert_close(
        norm.running_cov, 0.375 * identity + 0.25 * cov * (1 if whiten else identity)
    )
    assert norm.num_batches_tracked == 1
    for old, new in zip(buffers, norm.buffers(), strict=True):
        assert new is old
        assert not new.requires_grad


def test_no_momentum_is_the_mean_over_batches_that_are_not_empty(device):
    norm = cn.ComplexBatchNorm(3, momentum=None, device=device, dtype=torch.float64)
    batches = [oracle.sample((n, 3), device, torch.complex128, seed=n) for n in (4, 9, 5)]
    for x in batches:
        norm(x)
        norm(x[:0])
    means, covs = zip(*(oracle.moments(x, correction=1) for x in batches), strict=True)
    oracle.assert_close(norm.running_mean, sum(means) / 3, torch.float64)
    oracle.assert_close(norm.running_cov, sum(covs) / 3, torch.float64)
    assert norm.num_batches_tracked == 3


def test_momentum_may_be_a_tensor(device):
    state, x = oracle.random_state(3, device), oracle.sample((8, 3), device)
    expected = 0.75 * state["running_mean"] + 0.25 * oracle.moments(x)[0]
    ops.complex_batch_norm(x, **state, training=True, momentum=torch.tensor(0.25))
    oracle.assert_close(state["running_mean"], expected)


@pytest.mark.parametrize("whiten", [True, False])
@pytest.mark.parametrize("value", [math.inf, math.nan, complex(0, -math.inf)])
@pytest.mark.parametrize("shape", [(8, 3), (2, 3, 40)])
def test_overflowing_batch_spoils_only_its_channel_and_only_once(shape, value, whiten, device):
    norm = oracle.randomize(cn.ComplexBatchNorm(3, whiten=whiten, device=device))
    clean, before = copy.deepcopy(norm), snapshot(norm)
    x = oracle.sample(shape, device)
    expected = clean(x)
    x[1, 1] = value
    y = norm(x)
    assert torch.view_as_real(y[:, 1]).isnan().all()
    assert torch.equal(y[:, ::2], expected[:, ::2])
    for name in ("running_mean", "running_cov"):
        assert torch.equal(getattr(norm, name)[1], before[name][1])
        assert torch.equal(getattr(norm, name)[::2], getattr(clean, name)[::2])


def test_covariance_beyond_the_buffers_range_is_not_stored(device):
    mean, cov = torch.zeros(1, 2, device=device), torch.eye(2, device=device)[None]
    x = 1e25 * oracle.sample((8, 1), device)
    assert cn.ops.complex_batch_norm(x, mean, cov, training=True).isfinite().all()
    assert mean.eq(0).all()
    assert cov.isfinite().all()


@pytest.mark.parametrize("shape", [(0, 3, 5), (4, 3, 0)])
@pytest.mark.parametrize("training", [True, False])
def test_empty_batch_changes_nothing_and_has_zero_gradients(shape, training, device):
    norm = cn.ComplexBatchNorm(3, activation=torch.nn.PReLU(), device=device).train(training)
    before, x = snapshot(norm), oracle.sample(shape, device).requires_grad_()
    y = norm(x)
    y.backward(torch.ones_like(y))
    assert y.shape == x.grad.shape == shape
    assert all(parameter.grad.eq(0).all() for parameter in norm.parameters())
    assert_state_equal(norm, before)


@pytest.mark.parametrize("reentrant", [True, False])
@pytest.mark.parametrize("momentum", [0.1, None])
def test_checkpointing_updates_once(momentum, reentrant, device):
    norm = cn.ComplexBatchNorm(3, momentum=momentum, device=device)
    plain = copy.deepcopy(norm)
    x, g = oracle.sample((8, 3), device).requires_grad_(), oracle.sample((8, 3), device, seed=1)
    checkpoint(norm, x, use_reentrant=reentrant).backward(g)
    plain(x.detach())
    assert_state_equal(norm, snapshot(plain))
    oracle.assert_close(x.grad, torch.autograd.grad(oracle.layer_output(plain, x), x, g)[0])


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_statistics_move_without_gradients_too(mode, device):
    norm, x = cn.ComplexBatchNorm(3, device=device), oracle.sample((8, 3), device)
    with mode():
        norm(x)
    oracle.assert_close(norm.running_mean, 0.1 * oracle.moments(x)[0])


def test_frozen_statistics_survive_train(device):
    norm = oracle.randomize(cn.ComplexBatchNorm(3, use_global_stats=True, device=device))
    model = copy.deepcopy(torch.nn.Sequential(norm)).train()
    x = oracle.sample((8, 3), device)
    oracle.assert_close(model(x), oracle.layer_output(norm.eval(), x))
    assert_state_equal(model[0], snapshot(norm))


def test_tracking_switched_off_later_stops_updates_but_eval_still_reads(device):
    norm = oracle.randomize(cn.ComplexBatchNorm(3, device=device))
    norm.track_running_stats = False
    before, x = snapshot(norm), oracle.sample((8, 3), device)
    for training in (True, False):
        state = {name: before[name] for name in ("running_mean", "running_cov", "weight", "bias")}
        oracle.assert_close(
            norm.train(training)(x), oracle.batch_norm(x, **state, training=training)
        )
    assert_state_equal(norm, before)


def test_tracking_switched_on_later_keeps_batch_statistics(device):
    norm = cn.ComplexBatchNorm(3, affine=False, track_running_stats=False, device=device)
    norm.track_running_stats = True
    norm.reset_running_stats()
    x = oracle.sample((8, 3), device)
    for training in (True, False):
        oracle.assert_close(norm.train(training)(x), oracle.batch_norm(x))
    assert not norm.state_dict()


def test_eval_treats_each_sample_alone_also_after_loading(device):
    norm = oracle.randomize(cn.ComplexBatchNorm(3, device=device)).eval()
    loaded = cn.ComplexBatchNorm(3, device=device).eval()
    loaded.load_state_dict(norm.state_dict())
    x = oracle.sample((8, 3), device)
    assert torch.equal(loaded(x[2:3]), norm(x)[2:3])


def test_running_mean_of_a_bfloat16_layer_arrives(device):
    norm = cn.ComplexBatchNorm(1, momentum=0.01, layout="last", device=device).bfloat16()
    x = torch.full((4, 1, 2), 10.0, dtype=torch.bfloat16, device=device)
    for _ in range(300):
        norm(x)
    oracle.assert_close(norm.running_mean, torch.full((1, 2), 10 * (1 - 0.99**300)), slack=10)


def test_float16_state_counts_more_samples_than_float16_can(device):
    state = oracle.random_state(1, device, torch.float16)
    x = oracle.sample((75_000, 1), device)
    ops.complex_batch_norm(x, **state, training=True, momentum=1.0)
    oracle.assert_close(state["running_mean"], oracle.moments(x)[0], torch.float16)


def test_a_variance_below_the_range_of_float32_is_stored_accurately(device):
    norm, x = (
        cn.ComplexBatchNorm(1, momentum=1.0, device=device),
        3e-23 * oracle.sample((2, 1, 4096), device),
    )
    norm(x)
    oracle.assert_close(1e45 * norm.running_cov, 1e45 * oracle.moments(x, correction=1)[1])

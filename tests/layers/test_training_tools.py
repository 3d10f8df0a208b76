"""Mixed precision, and recomputing statistics after weight averaging."""

import pytest
import torch
from torch import nn

import complexnorm as cn
from tests.support import oracle
from tests.support.forms import to_complex
from tests.support.state import assert_state_equal, snapshot


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_autocast_keeps_the_activations_dtype_and_float32_state(dtype, device, backend):
    conv = nn.Conv1d(2, 6, 3, device=device)
    norm = oracle.randomize(cn.ComplexBatchNorm(3, layout="halves", device=device))
    with torch.autocast(device.type, dtype):
        x = conv(400 * torch.randn(4, 2, 30, device=device))  # its squares overflow float16
        y = norm(x)
    assert (x.dtype, y.dtype, norm.running_mean.dtype) == (dtype, dtype, torch.float32)
    z, g = to_complex(x, "halves"), torch.randn_like(y)
    exact = oracle.layer_output(norm, z)
    oracle.assert_close(to_complex(y, "halves"), exact, dtype)
    expected = torch.autograd.grad(exact, norm.weight, to_complex(g, "halves"))
    oracle.assert_close(torch.autograd.grad(y, norm.weight, g)[0], expected[0])


def test_autocast_does_not_lower_complex64(device, backend):
    norm, x = oracle.randomize(cn.ComplexBatchNorm(3, device=device)), oracle.sample((9, 3), device)
    with torch.autocast(device.type, torch.bfloat16):
        y = norm(x)
    oracle.assert_close(y, oracle.layer_output(norm, x))


def test_grad_scaler_skips_an_overflowing_step_and_unscales_the_next(device):
    norm = cn.ComplexBatchNorm(3, device=device)
    optimizer = torch.optim.Adam(norm.parameters(), fused=True)
    scaler, before = torch.amp.GradScaler(device.type), norm.weight.detach().clone()
    x, g = (oracle.sample((9, 3), device, seed=seed) for seed in (0, 1))
    (expected,) = torch.autograd.grad(oracle.layer_output(norm, x), norm.weight, g)

    def step(x):
        optimizer.zero_grad()
        scaler.scale(oracle.inner(norm(x), g)).backward()
        scaler.step(optimizer)
        scaler.update()

    step(x.index_fill(0, torch.tensor([2], device=device), torch.inf))
    assert torch.equal(norm.weight, before)
    step(x)
    assert not torch.equal(norm.weight, before)
    oracle.assert_close(norm.weight.grad, expected)
    oracle.assert_close(norm.running_mean, 0.1 * oracle.moments(x)[0])


class Mixed(nn.Module):
    def __init__(self):
        super().__init__()
        self.ours, self.real = cn.ComplexBatchNorm(3), nn.BatchNorm1d(3, momentum=0.3)
        self.frozen = oracle.randomize(cn.ComplexBatchNorm(3, use_global_stats=True))

    def forward(self, z):
        return self.ours(z), self.real(z.real), self.frozen(z)


def test_update_bn_averages_ours_and_torchs_and_spares_frozen_layers(device):
    model = Mixed()
    model(5 * oracle.sample((8, 3)))
    model.to(device).eval().real.train()
    frozen = snapshot(model.frozen)
    batches = [oracle.sample((8, 3), seed=seed) for seed in range(3)]
    cn.update_bn([(x, "label") for x in batches], model, device)
    means, covs = zip(*(oracle.moments(x, correction=1) for x in batches), strict=True)
    oracle.assert_close(model.ours.running_mean, sum(means) / 3)
    oracle.assert_close(model.ours.running_cov, sum(covs) / 3)
    oracle.assert_close(model.real.running_var, sum(covs)[:, 0, 0] / 3)
    assert_state_equal(model.frozen, frozen)
    assert (model.ours.momentum, model.real.momentum) == (0.1, 0.3)
    assert (model.training, model.ours.training, model.real.training) == (False, False, True)


@pytest.mark.parametrize("batches", [[], [oracle.sample((8, 3)), oracle.sample((8, 2))]])
def test_update_bn_that_fails_or_has_no_data_loses_no_state(batches):
    model = Mixed()
    model(oracle.sample((8, 3)))
    before = snapshot(model)
    with pytest.raises(ValueError, match=r"num_features|loader"):
        cn.update_bn(batches, model)
    assert_state_equal(model, before)
    assert model.ours.momentum == 0.1

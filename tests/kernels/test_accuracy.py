"""Hard inputs stay finite, and within the documented error bounds."""

import functools
import math

import pytest
import torch

import complexnorm as cn
from complexnorm import ops
from tests.support import oracle
from tests.support.bounds import assert_within_bounds
from tests.support.forms import as_leaf, channels_last, layout_of, parts_of, to_complex, to_form
from tests.support.hard_cases import hard_cases

EPS = 1e-5
CASES = {name: x for name, x in hard_cases(big=False) if name != "one_sample"}
ORDERS = {"planes": torch.Tensor.contiguous, "columns": channels_last}


@functools.cache
def gradients_for(name):
    """A random gradient hides errors in the covariance's term; the other two do not."""
    x = CASES[name]
    noise = oracle.sample(x.shape, seed=1)
    y = ops.complex_batch_norm(x.nan_to_num(0, 0, 0), None, None, training=True)
    return noise, y + 0.1 * noise, torch.full_like(x, 0.7 - 0.3j)


def check_step(x, g, device, order, form="complex", storage=torch.float32):
    state = oracle.random_state(x.shape[1], device)
    weight, bias = as_leaf((state["weight"], state["bias"]))
    g = to_complex(to_form(g, "pair", storage), "pair").to(torch.complex64)
    given, grad_output = (to_form(ORDERS[order](z).to(device), form, storage) for z in (x, g))
    given = as_leaf(given)
    y = ops.complex_batch_norm(
        given, None, None, weight, bias, True, eps=EPS, layout=layout_of(form)
    )
    *dx, dweight, dbias = torch.autograd.grad(
        parts_of(y), (*parts_of(given), weight, bias), parts_of(grad_output)
    )
    y, dx = to_complex(y, form), to_complex(dx if form == "pair" else dx[0], form)
    assert_within_bounds((y, dx, dweight, dbias), x, weight, bias, EPS, g, storage)
    broken = ~x.isfinite().all(2).all(0)
    assert torch.view_as_real(y.cpu()[:, broken]).isnan().all()


@pytest.mark.parametrize("order", ORDERS)
@pytest.mark.parametrize("name", CASES)
def test_hard_case_is_within_bounds(name, order, device, isa):
    for g in gradients_for(name):
        check_step(CASES[name], g, device, order)
    check_step(CASES[name], gradients_for(name)[1], device, order, "pair")


@pytest.mark.parametrize("name", CASES)
def test_reference_is_within_bounds(name, device, reference):
    for g in gradients_for(name):
        check_step(CASES[name], g, device, "planes")


@pytest.mark.parametrize("order", ORDERS)
@pytest.mark.parametrize("form", ["pair", "last"])
@pytest.mark.parametrize("name", [name for name in CASES if name[2:5] == "16_"])
def test_16_bit_storage_adds_one_rounding(name, form, order, device, isa):
    storage = torch.bfloat16 if name.startswith("bf16") else torch.float16
    check_step(CASES[name], gradients_for(name)[1], device, order, form, storage)


@pytest.mark.slow
@pytest.mark.parametrize("order", ORDERS)
def test_more_samples_than_float32_can_count(order, device, isa):
    x = dict(hard_cases())["n_2pow25"]
    if order == "columns":  # one channel is always planes, so share the samples out to two
        x = x.reshape(32, 2, -1)
    check_step(x, x + (0.7 - 0.3j), device, order)


@pytest.mark.parametrize("order", ORDERS)
def test_outlier_as_pivot_of_a_long_block_is_within_bounds(order, device, isa):
    x = oracle.sample((1, 3, 8192))
    x[0, :, 0] = 1e6 * torch.exp(1j * torch.tensor([0.6, 2.0, -1.0]))
    check_step(x, oracle.sample(x.shape, seed=1), device, order)


@pytest.mark.parametrize("scale", [1e-60, 1e60])
def test_float64_spans_its_documented_range(scale, device, backend):
    x = (scale * oracle.sample((9, 2, 20), device, torch.complex128)).requires_grad_()
    eps = 1e-5 * scale**2
    y = ops.complex_batch_norm(x, None, None, training=True, eps=eps)
    expected = oracle.batch_norm(x / scale)
    oracle.assert_close(y, expected, torch.float64)
    g = oracle.sample(x.shape, device, torch.complex128, seed=1)
    (dx,), (dx_expected,) = (torch.autograd.grad(output, x, g) for output in (y, expected))
    oracle.assert_close(dx * scale, dx_expected * scale, torch.float64)


@pytest.mark.cpu_kernels
def test_float64_mean_that_drifts_along_the_batch_costs_a_few_roundings(device, isa):
    mean, drift = 1e10, torch.linspace(-1, 1, 1024, device=device)[:, None, None]
    pattern = oracle.sample((1, 16, 64), device, torch.complex128)
    x = mean * (1 + 1j) + pattern + drift * pattern[..., :1]
    centred = x - mean * (1 + 1j)  # exactly
    y = ops.complex_batch_norm(x, None, None, training=True)
    parts = torch.view_as_real(centred).transpose(0, 1).reshape(16, -1, 2)
    least_spread = torch.stack([torch.linalg.eigvalsh(p.T.cov())[0] for p in parts]).sqrt()
    error = (y - oracle.batch_norm(centred)).abs().amax((0, 2))
    assert (error <= 8 * 2**-53 * mean * 2**0.5 / least_spread).all()  # 8 m, in docs/maths.md


@pytest.mark.parametrize("amplitude", [10, 100, 1000])
def test_constant_phase_stays_finite_in_training_and_eval(amplitude, device, backend):
    phases = torch.exp(2j * math.pi * torch.rand(200))
    norm = cn.ComplexBatchNorm1d(200, momentum=0.5, device=device)
    for step in range(12):
        x = (amplitude * torch.randn(64, 200) * phases).to(device).requires_grad_()
        y = norm.train(step < 11)(x)
        y.backward(torch.randn_like(y))
        assert all(t.isfinite().all() for t in (y, x.grad, norm.weight.grad))
    assert y.abs().max() < 10


def test_eval_survives_a_stored_covariance_with_a_negative_eigenvalue(device, backend):
    cov = torch.tensor([[[1e6, 1e6 / 3], [1e6 / 3, 1e6 / 9]]], device=device)
    assert torch.linalg.eigvalsh(cov.double()).min() < -100 * EPS
    along_the_line = torch.tensor([[3e3 + 1e3j], [-3e3 - 1e3j]], device=device)
    y = ops.complex_batch_norm(along_the_line, torch.zeros(1, 2, device=device), cov)
    oracle.assert_close(y, along_the_line / (1e6 * 10 / 9) ** 0.5, slack=100)


@pytest.mark.parametrize("order", ORDERS)
def test_global_statistics_keep_their_accuracy_under_a_large_mean(order, device, isa):
    state = oracle.random_state(4, device, torch.float64)
    state["running_mean"] += 1e4
    x = ORDERS[order](oracle.sample((5, 4, 40), device) + (1e4 + 1e4j))
    y = ops.complex_batch_norm(x, **state)
    oracle.assert_close(y, oracle.batch_norm(x, **state, training=False))


def test_slope_gradient_ignores_idle_lanes_beside_a_huge_constant(device, isa):
    x = torch.full((2, 1, 21), 3e37 + 3e37j, device=device)
    slope = torch.tensor([0.25], device=device, requires_grad=True)
    bias = torch.tensor([[-1.0, 2.0]], device=device)
    y = ops.complex_batch_norm(x, None, None, bias=bias, training=True, negative_slope=slope)
    y.backward(torch.full_like(y, 1 + 1j))
    assert slope.grad.item() == -42


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_16_bit_results_round_as_torch_does(dtype, device, isa):
    x = torch.arange(-(2**15), 2**15).short().view(dtype).reshape(-1, 1, 64).to(device)
    state = torch.zeros(1, 2, device=device), torch.eye(2, device=device)[None].double()
    for gain in (1.0, 1.5, 1.0009765625 * 2**-7):
        weight = torch.full((1, 2), gain, device=device)
        pair = (x, torch.zeros_like(x))
        y, _ = ops.complex_batch_norm(pair, *state, weight, eps=1e-30, whiten=False)
        torch.testing.assert_close(y, (x.float() * gain).to(dtype), rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("eps", [1e-20, 1e20])
@pytest.mark.parametrize("scale", [0, 1e-30, 1e-10, 1, 1e30])
def test_results_are_finite_at_both_ends_of_the_range_of_eps(eps, scale, device, backend):
    x = (scale * oracle.sample((64, 2), device)).requires_grad_()
    y = ops.complex_batch_norm(x, None, None, training=True, eps=eps)
    (dx,) = torch.autograd.grad(y, x, 65536 * oracle.sample((64, 2), device, seed=1))
    assert y.isfinite().all()
    assert dx.isfinite().all()


@pytest.mark.parametrize("length", [32, 600, 5000])
@pytest.mark.parametrize("order", ["planes", "columns"])
def test_correlations_around_the_limit_of_float32_moments_are_within_bounds(
    order, length, device, isa
):
    correlation = torch.linspace(0.6, 0.95, 24)[:, None]
    re, noise = torch.randn(2, 1, 24, length)
    x = torch.complex(re, correlation * re + (1 - correlation**2).sqrt() * noise) + 30
    check_step(x, oracle.sample(x.shape, seed=1), device, order)

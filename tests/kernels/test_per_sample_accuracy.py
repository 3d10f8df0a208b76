"""Group, instance, layer and RMS norm keep the error bounds of batch norm, set by set."""

from dataclasses import replace

import pytest
import torch

from tests.support import bounds, oracle
from tests.support.forms import as_leaf, channels_last, to_complex, to_form
from tests.support.hard_cases import hard_cases
from tests.support.per_sample import Norm

# Each has four channels, which become four sets.
CASES = {name: x for name, x in hard_cases(big=False) if name not in ("one_sample", "empty")}
ARRANGEMENTS = ["instance", "instance, columns", "group", "group, columns", "rows"]


def arranged(x, arrangement):
    """The norm that has the channels of x for its sets, and x as its input."""
    n, _, length = x.shape
    sets = x.transpose(0, 1)
    if arrangement == "rows":
        return Norm((4, n * length)), sets.reshape(4, -1)
    shape = (2, 2 * n, length) if arrangement.startswith("group") else (2, 2, n * length)
    sets = sets.reshape(shape)
    return Norm(shape, groups=2), channels_last(sets) if "columns" in arrangement else sets


def restored(sets, like):
    return sets.reshape(4, like.shape[0], -1).transpose(0, 1).cpu()


def check_step(x, g, arrangement, device, form="complex", storage=torch.float32):
    """All channels have one weight and bias, so each set is a channel of a batch norm."""
    g = to_complex(to_form(g, "pair", storage), "pair").to(torch.complex64)
    (norm, sets), (_, grad_sets) = arranged(x, arrangement), arranged(g, arrangement)
    state = oracle.random_state(1)
    weight, bias = state["weight"].repeat(4, 1, 1), state["bias"].repeat(4, 1)
    parameters = as_leaf(
        tuple(p[0].expand(*norm.parameter_shape, *p.shape[1:]).to(device) for p in (weight, bias))
    )
    given = (to_form(z.to(device), form, storage) for z in (sets, grad_sets))
    y, dx, *gradients = norm.step(*given, form, parameters)

    exact_y, exact_dx, *exact_gradients = bounds.truth(x, weight, bias, norm.eps, g)
    limits = bounds.tolerance(x, norm.eps, weight, bias, g, storage)
    healthy = x.isfinite().all(2).all(0)
    for name, found, exact in (("y", y, exact_y), ("dx", dx, exact_dx)):
        error = torch.view_as_real(restored(found, x) - exact).abs().amax((0, 2, 3))
        assert error[healthy].isfinite().all(), name
        assert (error <= limits[name])[healthy].all(), f"{name}: {error / limits[name]}"
    assert torch.view_as_real(restored(y, x)[:, ~healthy]).isnan().all()
    for name, found, exact in zip(("dweight", "dbias"), gradients, exact_gradients, strict=True):
        if healthy.all():
            error = (found.cpu().double().sum(0) - exact.sum(0)).abs().max()
            assert error.isfinite(), name
            assert error <= limits[name].sum(), name


def gradients_for(x):
    """A random gradient hides errors in the covariance's term; the other two do not."""
    noise, state = oracle.sample(x.shape, seed=1), oracle.random_state(4)
    y = bounds.truth(x.nan_to_num(0, 0, 0), state["weight"], state["bias"], 1e-5, noise)[0]
    return noise, y.to(x.dtype) + 0.1 * noise, torch.full_like(x, 0.7 - 0.3j)


@pytest.mark.parametrize("name", CASES)
def test_hard_case_is_within_bounds(name, device, isa):
    x = CASES[name]
    gradients = gradients_for(x)
    for arrangement in ARRANGEMENTS:
        for g, form in zip(gradients, ("pair", "complex", "complex"), strict=True):
            check_step(x, g, arrangement, device, form)


@pytest.mark.parametrize("length", [8, 32, 600])
def test_short_sets_around_the_limit_of_float32_moments_are_within_bounds(length, device, isa):
    for correlation in torch.linspace(0.6, 0.95, 24).reshape(6, 4, 1):
        re, noise = torch.randn(2, 1, 4, length)
        x = torch.complex(re, correlation * re + (1 - correlation**2).sqrt() * noise) + 30
        for arrangement in ARRANGEMENTS:
            for g in gradients_for(x):
                check_step(x, g, arrangement, device)


@pytest.mark.parametrize("name", CASES)
def test_reference_is_within_bounds(name, device, reference):
    for arrangement in ("instance", "group, columns", "rows"):
        for g in gradients_for(CASES[name]):
            check_step(CASES[name], g, arrangement, device)


@pytest.mark.parametrize("name", [name for name in CASES if name[2:5] == "16_"])
def test_16_bit_storage_adds_one_rounding(name, device, isa):
    storage = torch.bfloat16 if name.startswith("bf16") else torch.float16
    g = gradients_for(CASES[name])[1]
    for arrangement in ARRANGEMENTS:
        form = "pair" if "columns" in arrangement else "last"
        check_step(CASES[name], g, arrangement, device, form, storage)


@pytest.mark.parametrize("name", [name for name in CASES if name not in ("nan", "inf")])
def test_statistics_that_do_not_whiten_lose_only_a_few_roundings(name, device, backend):
    """They divide by no determinant, so no hard case is ill-conditioned for them."""
    x = CASES[name]
    for arrangement, statistic in (
        ("group", "circular"),
        ("instance, columns", "split"),
        ("rows", "circular"),
        ("rows", "rms"),
    ):
        norm, sets = arranged(x, arrangement)
        norm, g = replace(norm, statistic=statistic), oracle.sample(sets.shape, seed=1)
        y, dx = (
            t.cpu().reshape(4, -1) for t in norm.step(sets.to(device), g.to(device), "complex", ())
        )
        exact = norm.exact(z := sets.to(torch.complex128).requires_grad_())
        (exact_dx,) = torch.autograd.grad(exact, z, g.to(z.dtype))
        exact, z = exact.detach().reshape(4, -1), z.detach().reshape(4, -1)
        centred = torch.view_as_real(z if statistic == "rms" else z - z.mean(1, keepdim=True))
        variances = centred.square().mean(1)
        least = variances.amin(1) if statistic == "split" else variances.sum(1)
        size = exact.abs().amax(1).clamp_min(1)
        dx_size = g.abs().max() * size * (least + norm.eps).rsqrt()
        unit = bounds.CONSTANT * bounds.U32
        assert ((y - exact).abs().amax(1) <= unit * size).all()
        assert ((dx - exact_dx.reshape(4, -1)).abs().amax(1) <= unit * dx_size + 2.0**-122).all()


@pytest.mark.parametrize("amplitude", [1, 100, 1e11])
@pytest.mark.parametrize(
    "norm", [Norm((16, 16, 24), 16), Norm((16, 32, 3), 16), Norm((256, 24))], ids=str
)
def test_sets_of_constant_phase_stay_finite(norm, amplitude, device, backend):
    phases = torch.exp(2j * torch.pi * torch.rand(256, 1))
    x = (amplitude * torch.randn(norm.shape).reshape(256, -1) * phases).reshape(norm.shape)
    results = norm.step(x.to(device), norm.sample(device), "complex", norm.parameters(device))
    assert all(t.isfinite().all() for t in results)


@pytest.mark.parametrize("bad", [torch.nan, torch.inf])
@pytest.mark.parametrize("arrange", [torch.clone, channels_last])
@pytest.mark.parametrize(
    "norm", [Norm((5, 6, 19), 2), Norm((5, 6, 3), 6), Norm((5, 6, 19))], ids=str
)
def test_bad_value_stays_in_its_set(norm, arrange, bad, device, backend):
    x, g = (arrange(norm.sample(device, seed=seed)) for seed in (0, 1))
    expected = norm.step(x, g, "complex", norm.parameters(device))[:2]
    x[2, 1, 0] = bad
    spoilt = torch.zeros(norm.shape, dtype=torch.bool, device=device)
    spoilt[2, : 3 if norm.groups == 2 else 2] = True
    spoilt[2, 0] = norm.groups == 2
    for found, clean in zip(
        norm.step(x, g, "complex", norm.parameters(device)), expected, strict=False
    ):
        assert torch.equal(found[~spoilt], clean[~spoilt])
        assert found[spoilt].isnan().all()


@pytest.mark.parametrize("norm", [Norm((3, 4), 4), Norm((3, 4, 1), 4), Norm((7, 1))], ids=str)
def test_set_of_one_value_gives_the_bias(norm, device, backend):
    parameters = norm.parameters(device)
    y, dx, dweight, _ = norm.step(norm.sample(device), norm.sample(device), "complex", parameters)
    bias = torch.view_as_complex(parameters[1].detach())
    assert torch.equal(y.flatten(1), bias.expand(norm.shape[0], -1).to(y.dtype))
    assert not dweight.any()
    oracle.assert_close(dx, torch.zeros_like(dx), slack=norm.eps**-0.5)


def test_rms_norm_of_one_value_gives_its_direction(device, backend):
    Norm((7, 1), statistic="rms").check_sample(device)

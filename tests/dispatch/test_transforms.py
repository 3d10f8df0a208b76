"""Higher derivatives, forward AD and torch.func are right, or raise."""

import pytest
import torch
from torch import func, nn
from torch.autograd import forward_ad

import complexnorm as cn
from complexnorm import ops
from tests.support import oracle
from tests.support.forms import FORMS, as_leaf, layout_of, parts_of, to_form
from tests.support.state import assert_state_equal, snapshot

MODES = {"eval": {}, "untracked": {"track_running_stats": False}}


def build(device, training=False, **options):
    norm = cn.ComplexBatchNorm(3, device=device, dtype=torch.float64, **options)
    return oracle.randomize(norm).train(training)


def data(device, seed=0, shape=(5, 3, 2)):
    return oracle.sample(shape, device, torch.complex128, seed)


def assert_exact(found, expected):
    oracle.assert_close(found, expected, torch.float64, slack=10)


@pytest.mark.parametrize("training", [True, False])
@pytest.mark.parametrize("form", FORMS)
def test_gradgradcheck(form, training, device):
    state = oracle.random_state(2, device, torch.float64)
    mean, cov, *parameters = state.values()
    slope = torch.tensor([0.2], dtype=torch.float64, device=device)
    parts = parts_of(to_form(data(device, shape=(4, 2)), form))

    def layer(weight, bias, slope, *x):
        x = x if form == "pair" else x[0]
        options = {"layout": layout_of(form), "negative_slope": slope}
        return ops.complex_batch_norm(
            x, mean.clone(), cov.clone(), weight, bias, training, **options
        )

    assert torch.autograd.gradgradcheck(
        layer, as_leaf((*parameters, slope, *parts)), fast_mode=True
    )


@pytest.mark.parametrize("mode", ["train", "eval", "frozen parameters"])
def test_gradient_penalty_reaches_the_input_and_the_parameters(mode, device):
    norm = build(device, mode == "train").requires_grad_(mode != "frozen parameters")
    x = data(device).requires_grad_()
    inputs = [t for t in (x, *norm.parameters()) if t.requires_grad]

    def gradients(layer):
        loss = (layer(x).abs() ** 3).sum()
        (dx,) = torch.autograd.grad(loss, x, create_graph=True)
        return torch.autograd.grad(loss + dx.abs().square().sum(), inputs)

    expected = gradients(lambda x: oracle.layer_output(norm, x))
    for found, exact in zip(gradients(norm), expected, strict=True):
        assert_exact(found, exact)
    assert norm.num_batches_tracked == (mode == "train")


def test_differentiable_backward_counts_a_weight_that_also_made_the_input_once(device):
    norm = build(device, training=True)
    x, g = data(device) * norm.weight[:, 0, :1], data(device, seed=1)
    (expected,) = torch.autograd.grad(oracle.layer_output(norm, x), norm.weight, g, True)
    assert_exact(torch.autograd.grad(norm(x), norm.weight, g, create_graph=True)[0], expected)


def test_in_place_layer_refuses_higher_derivatives(device):
    x = data(device).requires_grad_()
    y = build(device, training=True, inplace=True)(x.clone())
    with pytest.raises(RuntimeError, match="higher derivatives of an in-place"):
        torch.autograd.grad(y.abs().sum(), x, create_graph=True)


@pytest.mark.parametrize("inplace", [False, True])
@pytest.mark.parametrize("training", [True, False])
def test_forward_ad(training, inplace, device):
    norm = build(device, training, activation=nn.LeakyReLU(0.2), inplace=inplace)
    x, tangent = data(device), data(device, seed=1)
    expected = func.jvp(lambda x: oracle.layer_output(norm, x), (x,), (tangent,))[1]
    with forward_ad.dual_level():
        y = norm(forward_ad.make_dual(x.clone(), tangent.clone()))
        assert_exact(forward_ad.unpack_dual(y).tangent, expected)
        assert forward_ad.unpack_dual(norm.running_cov).tangent is None
    assert norm.num_batches_tracked == training


TRANSFORMS = {
    "vmap": lambda f, x: func.vmap(f)(torch.stack([x, x.flip(0) * 2j])),
    "grad": lambda f, x: func.grad(lambda x: (f(x).abs() ** 3).sum())(x),
    "jvp": lambda f, x: func.jvp(f, (x,), (x.flip(1),))[1],
    "vmap of grad": lambda f, x: func.vmap(func.grad(lambda x: f(x).abs().sum()))(x[None]),
}


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("name", TRANSFORMS)
def test_torch_func_where_no_statistics_change(name, mode, device):
    norm, x = build(device, activation=nn.PReLU(), **MODES[mode]), data(device)
    expected = TRANSFORMS[name](lambda x: oracle.layer_output(norm, x), x)
    assert_exact(TRANSFORMS[name](norm, x), expected)


@pytest.mark.parametrize("name", TRANSFORMS)
def test_torch_func_refuses_to_update_statistics(name, device):
    norm = build(device, training=True)
    before = snapshot(norm)
    with pytest.raises(RuntimeError, match="track_running_stats=False"):
        TRANSFORMS[name](norm, data(device))
    assert_state_equal(norm, before)


def test_vmap_over_an_ensemble_of_layers(device):
    layers = [oracle.randomize(build(device), seed) for seed in range(3)]
    x = data(device)
    found = func.vmap(lambda state: func.functional_call(layers[0], state, (x,)))(
        func.stack_module_state(layers)
    )
    assert_exact(found, torch.stack([oracle.layer_output(layer, x) for layer in layers]))


def test_vmap_over_the_backward_of_an_eager_call(device):
    norm, x = build(device, training=True), data(device).requires_grad_()
    cotangents = torch.stack([data(device, seed) for seed in (1, 2)])
    y, exact = norm(x), oracle.layer_output(norm, x)
    expected = torch.stack([torch.autograd.grad(exact, x, g, True)[0] for g in cotangents])
    assert_exact(func.vmap(lambda g: torch.autograd.grad(y, x, g, True)[0])(cotangents), expected)
    assert_exact(torch.autograd.grad(y, x, cotangents, is_grads_batched=True)[0], expected)

"""In place is the same function as out of place, or an error."""

import warnings

import pytest
import torch
from torch import nn
from torch._subclasses import FakeTensorMode
from torch.utils.checkpoint import checkpoint

import complexnorm as cn
from complexnorm import ops
from tests.support import oracle
from tests.support.forms import FORMS, layout_of, parts_of, to_complex, to_form
from tests.support.state import assert_state_equal, snapshot
from tests.support.watchers import LoggingDispatchMode

INVERTIBLE = {
    "negative": [[-1.0, 0.2], [0.1, -0.5]],
    "indefinite": [[0.3, 1.0], [1.0, 0.2]],
    "condition 19": [[1.0, 0.9], [0.9, 1.0]],
}
NOT_INVERTIBLE = {
    "zero": [[0.0, 0.0], [0.0, 0.0]],
    "singular": [[1.0, 1.0], [1.0, 1.0]],
    "nearly singular": [[1.0, 1.0], [1.0, 1.0001]],
    "small beside the bias": [[1e-5, 0.0], [0.0, 1e-5]],
}


def build(device, **options):
    options = {"activation": nn.PReLU(3), "inplace": True, **options}
    return oracle.randomize(cn.ComplexBatchNorm(3, device=device, **options))


def check_step(norm, device, slack=1):
    """Compares a step with the oracle, and returns the warnings that it gave."""
    x, g = (oracle.sample((4, 3, 20), device, seed=seed) for seed in (0, 1))
    inputs = (x.requires_grad_(), *norm.parameters())
    exact = oracle.layer_output(norm, x)
    expected = (exact, *torch.autograd.grad(exact, inputs, g))
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        y = norm(x.clone())
    for found, truth in zip((y, *torch.autograd.grad(y, inputs, g)), expected, strict=True):
        oracle.assert_close(found, truth, slack=slack)
    return [str(warning.message) for warning in caught]


@pytest.mark.parametrize("training", [True, False])
@pytest.mark.parametrize("name", INVERTIBLE)
def test_any_invertible_weight_works_from_the_output(name, training, device):
    norm = build(device).train(training)
    norm.weight.data[1] = torch.tensor(INVERTIBLE[name])
    assert check_step(norm, device, slack=5) == []


@pytest.mark.parametrize("training", [True, False])
@pytest.mark.parametrize("name", NOT_INVERTIBLE)
def test_other_weights_keep_a_copy_and_warn_once(name, training, device):
    norm = build(device).train(training)
    norm.weight.data[1] = torch.tensor(NOT_INVERTIBLE[name])
    (warning,) = check_step(norm, device)
    assert "keeps a copy" in warning
    assert check_step(norm, device) == []


@pytest.mark.parametrize("slope", [0.0, -0.3])
def test_learned_slope_may_cross_zero(slope, device):
    norm = build(device)
    assert check_step(norm, device) == []
    norm.activation.weight.data[2] = slope
    assert len(check_step(norm, device)) == 1


@pytest.mark.parametrize(("dtype", "copies"), [(torch.float32, False), (torch.bfloat16, True)])
def test_coarser_storage_tolerates_less(dtype, copies, device, recwarn):
    norm = build(device, layout="last")
    norm.weight.data[0] = torch.tensor([[1.0, 0.0], [0.0, 0.01]])
    norm(to_form(oracle.sample((8, 3), device), "last", dtype))
    assert bool(recwarn) == copies


def test_unsafe_channel_gets_nan_from_a_backward_that_could_not_test_it(device, monkeypatch):
    monkeypatch.setattr("complexnorm._dispatch.inplace.can_work_from_output", lambda *_: True)
    norm = build(device)
    norm.weight.data[1] = torch.tensor(NOT_INVERTIBLE["nearly singular"])
    x = oracle.sample((4, 3, 20), device).requires_grad_()
    norm(x.clone()).abs().sum().backward()
    for gradient in (x.grad.transpose(0, 1), *(p.grad for p in norm.parameters())):
        assert gradient[1].isnan().all()
        assert gradient[::2].isfinite().all()


@pytest.mark.parametrize("grad_mode", [torch.enable_grad, torch.no_grad])
@pytest.mark.parametrize("form", FORMS)
def test_output_is_the_input_with_the_bits_of_out_of_place(form, grad_mode, device, backend):
    norms = [build(device, layout=layout_of(form), inplace=inplace) for inplace in (True, False)]
    x = to_form(oracle.sample((4, 3, 20), device), form)
    versions = [part._version for part in parts_of(x)]
    with grad_mode():
        expected, y = norms[1](x), norms[0](x)
    assert all(a is b for a, b in zip(parts_of(y), parts_of(x), strict=True))
    assert all(part._version > old for part, old in zip(parts_of(x), versions, strict=True))
    assert torch.equal(to_complex(y, form), to_complex(expected, form))
    assert_state_equal(norms[0], snapshot(norms[1]))


@pytest.mark.parametrize(
    "view",
    [lambda z: z[:, 1:4], lambda z: z[::2, :3, ::3], lambda z: z[:, :3].conj()],
    ids=["channels", "strided", "conjugate"],
)
def test_view_is_overwritten_and_the_rest_of_its_base_is_not(view, device):
    norm = build(device, dtype=torch.float64)
    x, g = (oracle.sample((4, 5, 20), device, torch.complex128, seed) for seed in (0, 1))
    base, expected = x.requires_grad_().clone(), x.clone()
    view(expected).copy_(oracle.layer_output(norm, view(x)))
    norm(view(base))
    oracle.assert_close(base, expected, torch.float64)
    (dx,), (dx_expected,) = (torch.autograd.grad(y, x, g) for y in (base, expected))
    oracle.assert_close(dx, dx_expected, torch.float64)


def test_pair_of_views_works_without_gradients(device):
    norm, z = build(device), oracle.sample((4, 3, 20), device)
    expected = oracle.layer_output(norm, z)
    with torch.no_grad():
        norm((z.real, z.imag))
    oracle.assert_close(z, expected)


def in_inference_mode(z):
    with torch.inference_mode():
        return z.clone()


def viewed_without_grad(z):
    base = z.requires_grad_().clone()
    with torch.no_grad():
        return base[:]


MISUSES = {
    "leaf": lambda z: z.requires_grad_(),
    "view of a leaf": lambda z: z.requires_grad_()[:3],
    "expanded": lambda z: z[:1].expand_as(z),
    "sliding windows": lambda z: z[:, :, :4].unfold(2, 2, 1),
    "one tensor twice": lambda z: (z.real.clone(),) * 2,
    "pair of views": lambda z: (z.real, z.imag),
    "chunk": lambda z: z.requires_grad_().clone().chunk(2)[0],
    "view from no_grad": viewed_without_grad,
    "inference tensor": in_inference_mode,
}


@pytest.mark.parametrize("misuse", MISUSES)
def test_misuse_raises_before_anything_is_overwritten(misuse, device):
    norm = build(device)
    x = MISUSES[misuse](oracle.sample((4, 3, 20), device))
    state, values = snapshot(norm), [part.detach().clone() for part in parts_of(x)]
    with pytest.raises((RuntimeError, ValueError), match=r"inplace|overlap"):
        norm(x)
    assert all(map(torch.equal, parts_of(x), values))
    assert_state_equal(norm, state)


def test_overlapping_parts_are_refused_without_gradients_too(device):
    memory = torch.randn(5, 3, 20, device=device)
    with torch.no_grad(), pytest.raises((RuntimeError, ValueError), match="overlap"):
        build(device)((memory[:4], memory[1:]))


def test_plain_relu_is_refused(device):
    with pytest.raises(ValueError, match="ReLU"):
        ops.complex_batch_norm(
            oracle.sample((4, 3), device), None, None, training=True, negative_slope=0, inplace=True
        )


def test_changing_the_output_before_backward_raises(device):
    y = build(device)(oracle.sample((4, 3), device))
    y.mul_(2)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        y.abs().sum().backward()


def test_overwriting_what_an_earlier_op_saved_raises(device):
    y = build(device)(oracle.sample((4, 3), device).requires_grad_().exp())
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        y.abs().sum().backward()


def test_checkpointing_does_not_hide_a_changed_output(device):
    norm, x = build(device), oracle.sample((4, 3), device).requires_grad_()

    def gradient(change, run=lambda block, x: checkpoint(block, x, use_reentrant=False)):
        y = run(lambda x: change(norm(x.clone())).sin(), x)
        return torch.autograd.grad(y.real.sum(), x)

    assert torch.equal(*gradient(lambda y: y + x), *gradient(lambda y: y + x, lambda f, x: f(x)))
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        gradient(lambda y: y.add_(x))


@pytest.mark.parametrize("part", [0, 1])
def test_checkpointing_does_not_hide_a_change_to_one_part_of_a_pair(part, device):
    norm, x = build(device), oracle.sample((4, 3), device).requires_grad_()

    def block(x):
        y = norm(to_form(x, "pair"))
        y[part].mul_(2)
        return torch.complex(*y).sin()

    y = checkpoint(block, x, use_reentrant=False)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        y.real.sum().backward()


def test_fake_tensors_give_shapes():
    with FakeTensorMode():
        norm = cn.ComplexBatchNorm(3, inplace=True)
        norm(torch.empty(4, 3, dtype=torch.complex64)).real.sum().backward()
    assert norm.weight.grad.shape == (3, 2, 2)


BAD_STATE = {
    "running_cov": lambda cov: cov[:1].expand_as(cov),
    "num_batches_tracked": lambda counter: counter.float(),
}


@pytest.mark.parametrize("name", BAD_STATE)
@pytest.mark.parametrize("context", [torch.enable_grad, torch.no_grad, LoggingDispatchMode])
def test_update_that_is_refused_leaves_the_input_as_it_was(name, context, device):
    norm, x = build(device), oracle.sample((4, 3, 5), device)
    setattr(norm, name, BAD_STATE[name](getattr(norm, name)))
    with context(), pytest.raises((ValueError, RuntimeError), match=name):
        norm(x)
    assert torch.equal(x, oracle.sample((4, 3, 5), device))

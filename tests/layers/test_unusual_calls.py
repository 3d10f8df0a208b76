"""The layers under modes and hooks of autograd, and with activations of the user's own."""

import copy
import inspect

import pytest
import torch
from torch import nn

import complexnorm as cn
from tests.support import oracle

ON_HALVES = {
    "batch": lambda: cn.ComplexBatchNorm(2, layout="halves"),
    "group": lambda: cn.ComplexGroupNorm(1, 2, layout="halves"),
    "drop-in": lambda: cn.compat.drop_in("dccrn", 4),
}
on_halves = pytest.mark.parametrize("name", ON_HALVES)


def relative_error(found, exact):
    return (found.double() - exact).norm() / exact.norm()


def exact_gradient(layer, x, g):
    x = x.detach().double().requires_grad_()
    return torch.autograd.grad(copy.deepcopy(layer).double()(x), x, g.double())[0]


@on_halves
def test_a_differentiable_16_bit_gradient_is_rounded_once(name, device):
    layer = ON_HALVES[name]().to(device)
    x, g = torch.randn(2, 8, 4, 300, device=device).bfloat16()
    x, g = x.clone().requires_grad_(), g + 10
    (found,) = torch.autograd.grad(layer(x), x, g, create_graph=True)
    assert relative_error(found, exact_gradient(layer, x, g)) < 2**-8


@on_halves
def test_hooks_may_store_float16_although_the_count_is_beyond_its_range(name, device, backend):
    layer = ON_HALVES[name]().to(device)
    x = torch.randn(2, 4, 34000, device=device, requires_grad=True)
    g = torch.randn_like(x) + 1
    with torch.autograd.graph.saved_tensors_hooks(
        lambda t: (t.detach().half(), t.dtype), lambda stored: stored[0].to(stored[1])
    ):
        y = layer(x)
    assert relative_error(torch.autograd.grad(y, x, g)[0], exact_gradient(layer, x, g)) < 2**-9


@pytest.mark.parametrize("name", ["batch", "drop-in"])
def test_a_forward_in_a_gradient_hook_counts_as_a_batch(name, device, backend):
    layer, x = ON_HALVES[name]().to(device), torch.randn(8, 4, device=device)
    twin, leaf = copy.deepcopy(layer), torch.ones((), requires_grad=True)
    leaf.register_hook(lambda g: g + 0 * layer(x).sum().item())
    (2 * leaf).backward()
    twin(x)
    torch.testing.assert_close(layer.state_dict(), twin.state_dict())


@on_halves
def test_nothing_is_recorded_under_enable_grad_within_inference_mode(name, device, backend):
    layer, x = ON_HALVES[name]().to(device).eval(), torch.randn(8, 4, 3, device=device)
    with torch.inference_mode(), torch.enable_grad():
        y = layer(x.clone())
    assert not y.requires_grad
    assert torch.equal(y, layer(x))


@pytest.mark.filterwarnings("ignore:complexnorm. an in-place layer")
@pytest.mark.parametrize(("frozen", "scale"), [(False, 1e-5), (False, 1e-4), (True, 1e-2)])
def test_in_place_the_weights_gradient_is_right_on_quiet_data(frozen, scale, device):
    x, g = torch.randn(2, 8, 4, 300, device=device).bfloat16()
    layer = cn.ComplexBatchNorm(2, layout="halves", device=device, use_global_stats=frozen)
    nn.init.constant_(layer.bias, 0.5)
    exact = copy.deepcopy(layer).double()
    layer.inplace, x = True, scale * x
    (expected,) = torch.autograd.grad(exact(x.double()), exact.weight, g.double())
    assert relative_error(torch.autograd.grad(layer(x), layer.weight, g)[0], expected) < 1e-5


class GainPerChannel(nn.Module):
    def forward(self, x):
        return x * torch.arange(4.0, device=x.device)[:, None, None]


def test_an_activation_sees_the_axes_of_a_part(device):
    z = oracle.sample((4, 4, 4, 4), device)
    norm = cn.ComplexBatchNorm2d(4, activation=GainPerChannel(), device=device)
    expected = GainPerChannel()(cn.ComplexBatchNorm2d(4, device=device)(z))
    torch.testing.assert_close(norm(z), expected)


def test_an_activation_must_keep_the_shape():
    with pytest.raises(ValueError, match="must keep the shape"):
        cn.ComplexBatchNorm(2, activation=nn.Flatten())(oracle.sample((4, 2, 3)))


def test_an_assigned_activation_is_checked_at_once():
    norm = cn.ComplexBatchNorm(4)
    with pytest.raises((TypeError, ValueError), match="elementwise"):
        norm.activation = nn.Softmax(1)
    assert norm.activation is None


def test_reset_parameters_passes_over_the_placeholders_of_zero_3():
    norm = cn.ComplexBatchNorm(4)
    norm.weight.data = torch.empty(0)
    norm.bias.data.fill_(1)
    norm.reset_parameters()
    assert norm.weight.numel() == 0
    assert not norm.bias.any()


def test_plain_copies_check_and_take_what_their_layers_do():
    z = oracle.sample((4, 1, 5))
    with pytest.raises(ValueError, match="3"):
        cn.for_inference(cn.ModReLU(3))(z)
    norm = cn.ComplexBatchNorm(1).eval()
    torch.testing.assert_close(cn.for_inference(norm)(z, None), norm(z, None))


def test_a_layers_source_can_be_shown():
    assert inspect.getsource(cn.ComplexBatchNorm2d).startswith("class ComplexBatchNorm2d")


def test_a_wrapped_prelu_is_refused_where_it_would_take_another_axis():
    norm = cn.ComplexBatchNorm(4, channel_dim=-1, activation=nn.Sequential(nn.PReLU(4)))
    with pytest.raises(ValueError, match="must be the activation itself"):
        norm(oracle.sample((4, 4, 4)))


def test_functional_call_updates_float32_statistics_where_they_lie():
    norm, z = cn.ComplexBatchNorm(2), oracle.sample((8, 2))
    given = {"running_cov": norm.running_cov.float()}
    kept = given["running_cov"]
    torch.func.functional_call(norm, given, (z,))
    twin = cn.ComplexBatchNorm(2)
    twin(z)
    torch.testing.assert_close(kept, twin.running_cov.float())

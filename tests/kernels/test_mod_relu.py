"""The modReLU kernels agree with the definition, on every form, dtype, layout and scale."""

import math

import pytest
import torch

from complexnorm import ops
from tests.support import mod_relu, oracle
from tests.support.forms import FORMS, channels_last, to_form

DTYPES = (torch.float32, torch.float64, torch.float16, torch.bfloat16)
FORMATS = [(f, d) for f in FORMS for d in DTYPES if f != "complex" or d.itemsize > 2]


@pytest.mark.parametrize(("form", "dtype"), FORMATS, ids=str)
@pytest.mark.parametrize("shape", [(3, 2, 67), (37, 19), (20, 8, 3), (2, 3, 4099)], ids=str)
def test_output_and_gradients(shape, form, dtype, device, isa):
    x, g = mod_relu.samples(shape, device, form, dtype)
    for count in (1, shape[1]):
        bias = mod_relu.biases(count, device, torch.promote_types(dtype, torch.float32))
        mod_relu.check(x, g, bias, form, dtype)


LAYOUTS = {
    "channels last": channels_last,
    "every other sample": lambda z: z[..., ::2],
    "cropped": lambda z: z[1:, :, 1:-1, 2:],
    "expanded": lambda z: z[:1].expand_as(z),
    "transposed": lambda z: z.mT,
    "conjugated": torch.conj,
}


@pytest.mark.parametrize("of_input", [True, False])
@pytest.mark.parametrize("name", LAYOUTS)
def test_strides_of_the_input_and_of_the_gradient(name, of_input, device):
    x, g = map(LAYOUTS[name], mod_relu.samples((3, 5, 6, 18), device, "complex", torch.float32))
    x, g = (x, g.resolve_conj().contiguous()) if of_input else (x.resolve_conj().contiguous(), g)
    for count in (1, 5):
        mod_relu.check(x, g, mod_relu.biases(count, device))


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("channel_dim", [0, 2])
def test_any_channel_axis(channel_dim, form, device):
    x, g = mod_relu.samples((6, 4, 6), device, form, torch.float32, channel_dim)
    mod_relu.check(x, g, mod_relu.biases(6, device), form, channel_dim=channel_dim)


@pytest.mark.parametrize("share", [-0.75, 0.0, 0.75])
def test_every_scale_from_1e_minus_30_to_1e30(share, device, isa, backend):
    scales = torch.logspace(-30, 30, 61, device=device)
    z = (oracle.sample((33, 61), device) * scales).requires_grad_()
    bias, g = (share * scales).requires_grad_(), oracle.sample(z.shape, device, seed=1)
    y, expected = ops.mod_relu(z, bias), mod_relu.exact(z, bias)
    oracle.assert_close(y / scales, expected / scales.cpu())
    found, truth = (torch.autograd.grad(t, (z, bias), g.to(t)) for t in (y, expected))
    for ours, exact in zip(found, truth, strict=True):
        oracle.assert_close(ours, exact, slack=4)


@pytest.mark.parametrize("value", [-1.0, 0.0, 1.0])
def test_zero_gives_zero_and_no_gradient(value, device, isa, backend):
    z = torch.zeros(3, 2, 17, dtype=torch.complex64, device=device, requires_grad=True)
    bias = torch.full((2,), value, device=device, requires_grad=True)
    y = ops.mod_relu(z, bias)
    for tensor in (y, *torch.autograd.grad(y, (z, bias), torch.full_like(y, 1 + 2j))):
        assert not tensor.any()


def test_nan_stays_in_its_own_sample(device, isa, backend):
    z = oracle.sample((3, 2, 17), device)
    z[1, 1, 5] = math.nan
    assert torch.equal(ops.mod_relu(z, mod_relu.biases(2, device)).isnan(), z.isnan())


@pytest.mark.parametrize("wanted", [0, 1])
def test_either_gradient_alone_has_the_same_bits(wanted, device):
    x, g = mod_relu.samples((3, 4, 300), device, "complex", torch.float32)
    both = [x.requires_grad_(), mod_relu.biases(4, device).requires_grad_()]
    one = [t.detach().requires_grad_(k == wanted) for k, t in enumerate(both)]
    found, expected = (torch.autograd.grad(ops.mod_relu(*t), t[wanted], g) for t in (one, both))
    assert torch.equal(*found, *expected)


@pytest.mark.parametrize("count", [1, 24])
@pytest.mark.parametrize("shape", [(4, 24, 3000), (9000, 24)], ids=str)
def test_bits_do_not_depend_on_the_number_of_threads(shape, count):
    x, g = (to_form(oracle.sample(shape, seed=seed), "complex") for seed in (0, 1))
    leaves = x.requires_grad_(), mod_relu.biases(count).requires_grad_()
    before, results = torch.get_num_threads(), []
    for threads in (1, 3):
        torch.set_num_threads(threads)
        results.append(torch.autograd.grad(ops.mod_relu(*leaves), leaves, g))
    torch.set_num_threads(before)
    torch.testing.assert_close(*results, rtol=0, atol=0)

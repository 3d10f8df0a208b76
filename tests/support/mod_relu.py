"""modReLU by its definition, in float64, and a comparison of the function with that."""

import torch

from complexnorm import ops

from . import oracle
from .forms import as_leaf, layout_of, parts_of, to_complex, to_form


def exact(z, bias, channel_dim=1):
    z, bias = z.cpu().to(torch.complex128), bias.cpu().double()
    bias = bias.reshape(-1, *[1] * (z.ndim - 1 - channel_dim % z.ndim))
    return (z.abs() + bias).relu() * z.sgn()


def check(x, g, bias, form="complex", dtype=torch.float32, channel_dim=1):
    """Compare the output and both gradients, for x and g in that form."""
    x, bias = as_leaf(x), as_leaf(bias)
    z = to_complex(x, form, channel_dim).detach().cpu().requires_grad_()
    y = ops.mod_relu(x, bias, layout=layout_of(form), channel_dim=channel_dim)
    *dx, dbias = torch.autograd.grad(parts_of(y), (*parts_of(x), bias), parts_of(g))
    expected = exact(z, wide := as_leaf(bias.double()), channel_dim)
    dz, dwide = torch.autograd.grad(expected, (z, wide), to_complex(g, form, channel_dim).cpu())
    assert parts_of(y)[0].dtype == parts_of(x)[0].dtype
    dx = tuple(dx) if form == "pair" else dx[0]
    oracle.assert_close(to_complex(y, form, channel_dim), expected, dtype)
    oracle.assert_close(to_complex(dx, form, channel_dim), dz, dtype)
    # A sum of n terms of either sign, whose roundings grow like sqrt(n) even where it cancels.
    terms = z.numel() / bias.numel()
    atol = 16 * torch.finfo(bias.dtype).eps * terms**0.5
    torch.testing.assert_close(dbias.double(), dwide, rtol=atol, atol=atol)


def biases(count, device="cpu", dtype=torch.float32):
    return torch.linspace(-1.1, 0.4, count, dtype=torch.float64).to(device, dtype)


def samples(shape, device, form, dtype, channel_dim=1):
    return [
        to_form(oracle.sample(shape, device, torch.complex128, seed), form, dtype, channel_dim)
        for seed in (0, 1)
    ]

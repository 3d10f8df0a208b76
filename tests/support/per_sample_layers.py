"""Each native layer that never pools over the batch, for the complex shape (N, 4, 3, 5)."""

import pytest
import torch
from torch import nn

import complexnorm as cn

from . import oracle
from .forms import layout_of, to_form
from .per_sample import Norm

SHAPE = (2, 4, 3, 5)

# How to build it, and what it computes.
LAYERS = {
    "group": (lambda **o: cn.ComplexGroupNorm(2, 4, **o), Norm(SHAPE, 2)),
    "split group": (
        lambda **o: cn.ComplexGroupNorm(1, 4, whiten=False, activation=nn.PReLU(4, 0.25), **o),
        Norm(SHAPE, 1, statistic="split", slope=0.25),
    ),
    "instance": (lambda **o: cn.ComplexInstanceNorm(4, **o), Norm(SHAPE, 4)),
    "circular instance": (
        lambda **o: cn.ComplexInstanceNorm2d(
            4, affine=True, circular=True, activation=nn.ReLU(), **o
        ),
        Norm(SHAPE, 4, statistic="circular", slope=0),
    ),
    "layer": (lambda **o: cn.ComplexLayerNorm(5, **o), Norm(SHAPE)),
    "circular layer": (
        lambda **o: cn.ComplexLayerNorm((3, 5), circular=True, **o),
        Norm(SHAPE, axes=2, statistic="circular"),
    ),
    "rms": (lambda **o: cn.ComplexRMSNorm([3, 5], **o), Norm(SHAPE, axes=2, statistic="rms")),
}
every_per_sample_layer = pytest.mark.parametrize("name", LAYERS)


def build(name, form="complex", **options):
    """With parameters that differ everywhere."""
    layer = LAYERS[name][0](layout=layout_of(form), **options)
    with torch.no_grad():
        for parameter in layer.parameters(recurse=False):
            parameter.add_(0.3 * torch.randn_like(parameter))
    return layer


def sample(name, form="complex", batch=SHAPE[0], device="cpu", seed=0):
    z = oracle.sample((batch, *SHAPE[1:]), device, seed=seed)
    return z, to_form(z, form, channel_dim=LAYERS[name][1].dim)


def exact(name, layer, z):
    norm = LAYERS[name][1]
    norm = Norm(z.shape, norm.groups, norm.axes, norm.statistic, norm.slope)
    y = torch.view_as_real(norm.exact(z, layer.weight, getattr(layer, "bias", None)))
    return torch.view_as_complex(y if norm.slope is None else torch.where(y > 0, y, norm.slope * y))

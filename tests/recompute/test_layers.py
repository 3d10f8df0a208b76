"""Every norm recomputes its output, with the forward's bits."""

import pytest
import torch
from torch import nn

import complexnorm as cn
from tests.support import oracle
from tests.support import per_sample_layers as per_sample
from tests.support.forms import FORMS, channels_last, layout_of, map_parts, parts_of, to_form

from .models import assert_same_bits


class Read(nn.Module):
    """A layer, a reader that saves its output, and a norm after them."""

    def __init__(self, layer, activation=None):
        super().__init__()
        self.layer, self.activation = layer, activation or nn.Identity()
        self.last = cn.ComplexRMSNorm(1, layout="halves")

    def forward(self, x):
        y = self.layer(map_parts(lambda part: part.clone().requires_grad_() * 1, x))
        parts = [torch.view_as_real(p) if p.is_complex() else p for p in parts_of(y)]
        values = torch.cat([self.activation(part).sin().flatten() for part in parts])
        return self.last(values.view(-1, 2))


def batch_norm(name, form):
    options = {
        "training": {},
        "frozen": {"use_global_stats": True},
        "circular": {"circular": True, "affine": False},
        "activated": {"activation": nn.PReLU(5), "whiten": False},
    }[name]
    return oracle.randomize(cn.ComplexBatchNorm(5, layout=layout_of(form), **options))


@pytest.mark.parametrize("name", ["training", "frozen", "circular", "activated"])
@pytest.mark.parametrize(
    ("form", "dtype"),
    [*((form, torch.float32) for form in FORMS), ("last", torch.float64), ("pair", torch.bfloat16)],
)
@pytest.mark.parametrize("shape", [(3, 5, 2, 3), (2, 5, 70, 65), (37, 5)])
def test_batch_norm(name, form, dtype, shape, device, replays):
    model, z = Read(batch_norm(name, form)).to(device), oracle.sample(shape, device)
    assert_same_bits(model, to_form(channels_last(z) if form == "pair" else z, form, dtype))
    assert replays


@per_sample.every_per_sample_layer
@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("activation", [None, nn.ReLU()], ids=str)
def test_per_sample_norm(name, form, activation, device, isa, replays):
    model = Read(per_sample.build(name, form), activation).to(device)
    assert_same_bits(model, per_sample.sample(name, form, batch=19, device=device)[1])
    assert len(replays) == 1


def test_instance_norm_without_a_batch_axis(device, replays):
    model = Read(cn.ComplexInstanceNorm2d(4, layout="last"), nn.ReLU()).to(device)
    assert_same_bits(model, torch.randn(4, 3, 5, 2, device=device))
    assert len(replays) == 1


def test_replay_gives_the_same_bits_under_a_scratch_limit(device, replays):
    def run(model, x):
        y = model(x)
        cn.scratch.set_limit(4096)
        (gradient,) = torch.autograd.grad(y.sin().sum(), model.layer.weight)
        cn.scratch.set_limit(None)
        return gradient

    model = Read(cn.ComplexGroupNorm(16, 64)).to(device)
    model.last = cn.ComplexBatchNorm(1, layout="halves", device=device)
    assert_same_bits(model, oracle.sample((3, 64, 20), device), run)
    assert replays

"""Assigned to a drop-in, `activation` and `inplace` mean what they do on the native layer."""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import complexnorm as cn

from . import originals, stand_ins
from .originals import assert_matches


@originals.every_library
@pytest.mark.parametrize("hooked", [False, True])
@pytest.mark.parametrize("inplace", [False, True])
def test_drop_in_takes_an_activation_and_works_in_place(name, inplace, hooked):
    layer = originals.randomize(originals.drop_in(name))
    truth, z = copy.deepcopy(layer), originals.sample()
    layer.activation, layer.inplace = nn.PReLU(3, init=0.3), inplace
    for child in layer.children() if hooked else ():
        child.register_forward_hook(lambda *_: None)
    shares = []
    layer.register_forward_hook(
        lambda _, args, y: shares.append(
            args[0] is y or getattr(args[0], "real", 0) is getattr(y, "real", y[0])
        )
    )
    found = originals.call(layer, name, z.clone())
    expected = torch.view_as_real(originals.call(truth, name, z))
    assert_matches(torch.view_as_real(found), F.leaky_relu(expected, 0.3))
    assert shares == [inplace]


def test_drop_in_with_halves_along_another_axis_works_in_place():
    layer, truth = cn.compat.drop_in("dccrn", 6, complex_axis=0), stand_ins.Dccrn(6, complex_axis=0)
    truth.load_state_dict(layer.state_dict())
    layer.inplace, x = True, torch.randn(8, 3, 5, 2, requires_grad=True)
    y = x.clone()
    assert layer(y) is y
    assert_matches(y, truth(x))

"""An encoder in the style of DCCRN: six complex 5x2 convolutions, each with a norm and a PReLU."""

import itertools
from collections.abc import Callable

import torch
from torch import Tensor, nn

import complexnorm as cn

from .contenders import Contender, OnHalves
from .plain import PlainComplexBatchNorm
from .timing import Step

CHANNELS = (1, 16, 32, 64, 128, 128, 128)
INPUT_SHAPE = (2, 2, 256, 320)  # one complex channel, as halves


_AFTER_CONV: dict[str, Callable[[int], list[nn.Module]]] = {
    "no norm": lambda c: [nn.PReLU()],
    "ours, fused and in place": lambda c: [
        cn.ComplexBatchNorm2d(c, layout="halves", activation=nn.PReLU(), inplace=True)
    ],
    "ours, then PReLU": lambda c: [cn.ComplexBatchNorm2d(c, layout="halves"), nn.PReLU()],
    "the plain layer": lambda c: [
        OnHalves(Contender(PlainComplexBatchNorm(c), "pair")),
        nn.PReLU(),
    ],
}


def _step(after_conv: Callable[[int], list[nn.Module]], x: Tensor) -> Step:
    model = nn.Sequential()
    for inputs, outputs in itertools.pairwise(CHANNELS):
        conv = cn.ComplexConv2d(
            inputs, outputs, (5, 2), (2, 1), (2, 0), bias=False, layout="halves"
        )
        model.extend([conv, *after_conv(outputs)])
    parameters = list(model.to(x.device).parameters())
    return lambda: torch.autograd.grad(model(x).square().mean(), parameters)


def encoder_steps(device: torch.device) -> dict[str, Step]:
    x = torch.randn(INPUT_SHAPE, device=device)
    return {name: _step(after_conv, x) for name, after_conv in _AFTER_CONV.items()}

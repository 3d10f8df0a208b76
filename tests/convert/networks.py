"""Small networks of convolution, norm and activation, in the styles that real models use."""

import copy

import torch
import torch.nn.functional as F
from torch import nn

import complexnorm as cn
from tests.drop_ins import stand_ins
from tests.drop_ins.originals import assert_matches

C = 4
SHAPE = (4, C, 24, 20)


class PairConv(nn.Module):
    def __init__(self):
        super().__init__()
        self.re, self.im = (nn.Conv2d(C, C, 3, padding=1, bias=False) for _ in range(2))

    def forward(self, re, im):
        return self.re(re) - self.im(im), self.re(im) + self.im(re)


class PairLeakyReLU(nn.LeakyReLU):
    def forward(self, re, im):
        return tuple(F.leaky_relu(x, self.negative_slope, self.inplace) for x in (re, im))


class OnEachPart(nn.Module):
    def __init__(self, build):
        super().__init__()
        self.re_module, self.im_module = build(), build()

    def forward(self, z):
        return torch.complex(self.re_module(z.real), self.im_module(z.imag))


class PairNetwork(nn.Module):
    def __init__(self, norm, activation):
        super().__init__()
        self.blocks = nn.ModuleList(
            nn.ModuleList([PairConv(), norm(), activation()]) for _ in range(3)
        )
        self.last = PairConv()

    def forward(self, x):
        pair = x.chunk(2, 1)
        for conv, norm, activation in self.blocks:
            pair = self.activate(activation, norm(*conv(*pair)))
        return torch.cat(self.last(*pair), 1)

    def activate(self, activation, pair):
        return activation(*pair)


class PartByPart(PairNetwork):
    def activate(self, activation, pair):
        return activation(pair[0]), activation(pair[1])


def _chain(conv, norm, activation):
    blocks = [nn.Sequential(conv(), norm(), activation()) for _ in range(3)]
    return nn.Sequential(*blocks, conv())


def real_conv():
    return nn.Conv2d(2 * C, 2 * C, 3, padding=1, bias=False)


def complex_conv():
    return nn.Conv2d(C, C, 3, padding=1, bias=False, dtype=torch.complex64)


def native():
    return cn.ComplexBatchNorm2d(C, layout="halves")


def _shared(norm):
    activation = nn.LeakyReLU(0.2)
    return _chain(real_conv, norm, lambda: activation)


# How to build each network from a norm, and its own norm.
STYLES = {
    "sequential": (lambda norm: _chain(real_conv, norm, nn.PReLU), lambda: stand_ins.Dccrn(2 * C)),
    "activation in a sequential": (
        lambda norm: _chain(real_conv, norm, lambda: nn.Sequential(nn.LeakyReLU(inplace=True))),
        native,
    ),
    "pair in place": (
        lambda norm: PairNetwork(norm, lambda: PairLeakyReLU(0.1, inplace=True)),
        lambda: stand_ins.SeDcunet(C),
    ),
    "part by part": (
        lambda norm: PartByPart(norm, lambda: nn.PReLU(C)),
        lambda: stand_ins.SeDcunet(C),
    ),
    "child for each part": (
        lambda norm: _chain(complex_conv, norm, lambda: OnEachPart(nn.LeakyReLU)),
        lambda: stand_ins.Asteroid(C),
    ),
    "PReLU for each part": (
        lambda norm: _chain(complex_conv, norm, lambda: OnEachPart(nn.PReLU)),
        lambda: stand_ins.Asteroid(C),
    ),
    "PReLU for each real channel": (
        lambda norm: _chain(real_conv, norm, lambda: nn.PReLU(2 * C)),
        lambda: stand_ins.Dccrn(2 * C),
    ),
    "shared": (_shared, native),
}


def network(style):
    build, norm = STYLES[style]
    model = build(norm)
    with torch.no_grad():
        for name, parameter in model.named_parameters():
            parameter.mul_(1 + 0.2 * torch.rand(parameter.shape))
            parameter.mul_(0.5 if name.endswith("Wri") else 1)
    return model


def sample(style="shared", shape=SHAPE):
    z = torch.randn(shape, dtype=torch.complex64)
    return z if style.endswith("each part") else torch.cat([z.real, z.imag], 1)


def results(model, x, run=None):
    """Of a training step and an eval step, on a copy of the state."""
    before, found = copy.deepcopy(model.state_dict()), {}
    for training in (True, False):
        model.train(training).zero_grad()
        leaf = x.clone().requires_grad_()
        y = (run or model)(leaf)
        y.backward(torch.randn(y.shape, dtype=y.dtype, generator=torch.Generator().manual_seed(1)))
        for module in model.modules():  # the stand-ins leave the graph on them
            for name, buffer in module.named_buffers(recurse=False):
                setattr(module, name, buffer.detach())
        step = {"output": y, "input": leaf.grad, **model.state_dict()}
        step |= {f"grad/{k}": p.grad for k, p in model.named_parameters() if p.grad is not None}
        found |= {f"{training}/{key}": value.detach().clone() for key, value in step.items()}
    model.train().load_state_dict(before)
    return found


def assert_same_results(model, truth, x, run=None):
    """Three layers in a row lose a digit more than one does."""
    assert_matches(results(model, x, run), results(truth, x), tolerance=3e-4)


def converted_pair(style="shared"):
    truth = network(style)
    return cn.convert(copy.deepcopy(truth), example=(sample(style),)), truth

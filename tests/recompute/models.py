"""A small network whose middle a test chooses, to compare with and without recomputing."""

import copy

import torch
import torch.nn.functional as F
from torch import nn

import complexnorm as cn


def conv():
    return nn.Conv2d(8, 8, 1, bias=False)


def norm(**options):
    return cn.ComplexBatchNorm2d(4, layout="halves", **options)


def batch():
    return torch.randn(3, 8, 6, 7)


class Net(nn.Module):
    """conv, norm, `middle`, conv, norm, conv. A call may bring another middle."""

    def __init__(self, middle=F.relu, first_norm=None):
        super().__init__()
        self.a, self.b, self.c = conv(), conv(), conv()
        self.norm, self.next_norm, self.middle = first_norm or norm(), norm(), middle

    def forward(self, x, middle=None):
        return self.c(self.next_norm(self.b((middle or self.middle)(self.norm(self.a(x))))))


def loss_of(y):
    y = torch.view_as_real(y) if y.is_complex() else y
    weights = torch.randn(y.shape, generator=torch.Generator().manual_seed(1))
    return (y * weights.to(y.device)).sum()


def gradients(model, y):
    """The output, and the parameters' gradients."""
    loss_of(y).backward()
    return [y.detach(), *(p.grad for p in model.parameters() if p.grad is not None)]


def assert_equal(found, expected):
    torch.testing.assert_close(found, expected, rtol=0, atol=0, equal_nan=True)


def assert_same_bits(model, x, run=None):
    """`run(model, x)` gives the same with `x` as the example as it does without recomputing."""
    run = run or (lambda model, x: gradients(model, model(x)))
    converted = cn.convert(copy.deepcopy(model), example=(x,))
    kept = cn.convert(copy.deepcopy(converted), recompute=False)
    results = []
    for each in (converted, kept):
        torch.manual_seed(1)
        results.append(run(each, x))
    assert_equal(*results)
    return converted

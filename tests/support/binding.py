"""Calls the private ops below the layers, for tests that run one phase."""

import torch

from complexnorm._backends import ops
from complexnorm._core.call import WHITEN, Call, Form, Spec, State, present

from .forms import parts_of

LAYOUTS = {"complex": 0, "pair": 0, "last": 1, "halves": 2}
raw = torch.ops.complexnorm


def call(x, form="complex", weight=None, bias=None, slope=None, **settings):
    state = State(present(weight), present(bias), slope=present(slope))
    return Call(parts_of(x), Form(LAYOUTS[form], 1), Spec(1e-5, WHITEN, **settings), state)


def moments(x, form="complex"):
    return raw._moments(*ops.operands_of(call(x, form)))


def forward(call, gathered=None):
    *output, statistics = raw._forward(*ops.operands_of(call), gathered)
    return output, statistics


def backward(call, statistics, grad_output, *wanted, all_sums=None):
    needs = [name in wanted for name in ("input", "weight", "bias", "slope", "sums")]
    operands = ops.operands_of(call)
    return raw._backward(*operands, statistics, parts_of(grad_output), needs, False, all_sums)

"""Calls the binding below the layers, for tests that choose where outputs lie or run one phase."""

import torch

from complexnorm._core.call import BackwardCall, Call, Settings, channels_of, present
from complexnorm._kernels import loader

from .forms import parts_of

LAYOUTS = {"complex": 0, "pair": 0, "last": 1, "halves": 2}


def call(x, form="complex", weight=None, bias=None, negative_slope=None):
    settings = Settings(LAYOUTS[form], 1, True, 1e-5, negative_slope=negative_slope)
    result = Call(parts_of(x), settings, weight=present(weight), bias=present(bias))
    result.statistics = _table(result, 11)
    return result


def _table(call, width):
    shape = channels_of(call.input, call.settings), width
    return call.input[0].new_empty(shape, dtype=torch.float64)


def _binary(call):
    return loader.binary_for(call.input[0])


def moments(x, form="complex"):
    forward_call = call(x, form)
    _binary(forward_call).reduce_moments(forward_call, result := _table(forward_call, 6))
    return result


def forward(call, output, gathered=None):
    _binary(call).forward(call, output, gathered)


def backward(call, grad_output, gradients, own_sums=None, all_sums=None):
    backward_call = BackwardCall(
        grad_output=parts_of(grad_output),
        settings=call.settings,
        needs=(True,) * 4,
        statistics=call.statistics,
        weight=call.weight,
        bias=call.bias,
        slope=call.slope,
        saved=call.input,
    )
    _binary(call).backward(backward_call, gradients, own_sums, all_sums)

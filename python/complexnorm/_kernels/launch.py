"""Allocates the results of a call, and runs the kernels on it without torch's dispatcher.

Allocating here keeps running out of memory a torch.OutOfMemoryError, whose type would not survive
the stable ABI. The binding does not see lazy conjugation, so callers must rule it out.
"""

from dataclasses import replace
from typing import NoReturn

import torch
from torch import Tensor, empty_like

from .._core import collectives
from .._core.call import (
    AFFINE_GRADIENTS_WIDTH,
    COMPLEX_OR_PAIR,
    MOMENTS_WIDTH,
    BackwardCall,
    Call,
    Gradients,
    UpdateCall,
    channels_of,
    statistics_shape,
)
from .._core.packing import Tensors
from .loader import binary_for


def forward(call: Call, keep_statistics: bool = True) -> Tensors:
    """Sets `call.statistics`, unless neither the caller nor the update has a use for them."""
    settings, input = call.settings, call.input
    x = input[0]
    binary = binary_for(x) or _refuse(x)
    if keep_statistics or (call.update is not None and call.update.momentum is None):
        call.statistics = _table(x, *statistics_shape(input, settings))
    if settings.inplace:
        output = input
    else:
        output = (empty_like(x),) if len(input) == 1 else (empty_like(x), empty_like(input[1]))
    gathered = None
    if settings.process_group is not None:
        moments = _table(x, channels_of(input, settings), MOMENTS_WIDTH)
        binary.reduce_moments(call, moments)
        gathered = collectives.gather(moments, settings.process_group).flatten(0, 1)
    binary.forward(call, output, gathered)
    return output


def replay(call: Call) -> Tensors:
    """Compute a forward's output again, from the `call.statistics` that it left."""
    binary = binary_for(call.input[0]) or _refuse(call.input[0])
    output = tuple(map(empty_like, call.input))
    binary.replay(call, output)
    return output


def backward(call: BackwardCall) -> Gradients:
    binary = binary_for(call.statistics) or _refuse(call.statistics)
    gradients = empty_gradients(call)
    group = call.settings.process_group
    if group is None:
        binary.backward(call, gradients, None, None)
        return gradients
    sums = _table(call.statistics, call.statistics.shape[0], AFFINE_GRADIENTS_WIDTH)
    of_parameters = Gradients(weight=gradients.weight, bias=gradients.bias, slope=gradients.slope)
    binary.backward(call, of_parameters, sums, None)
    collectives.add_up(sums, group)
    if gradients.input:
        binary.backward(call, Gradients(input=gradients.input), None, sums)
    return gradients


def empty_gradients(call: BackwardCall) -> Gradients:
    needs_input, needs_weight, needs_bias, needs_slope = call.needs
    gradients = Gradients()
    if needs_input:
        gradients.input = tuple(map(empty_like, call.saved or call.grad_output))
    if needs_weight:
        gradients.weight = tuple(map(empty_like, call.weight))
    if needs_bias:
        gradients.bias = tuple(map(empty_like, call.bias))
    if needs_slope:
        gradients.slope = tuple(map(empty_like, call.slope))
    return gradients


def update_running_statistics(call: UpdateCall) -> None:
    binary = binary_for(call.statistics) or _refuse(call.statistics)
    binary.update_running_statistics(call)


def test_invertibility(call: Call) -> Tensor:
    """A flag on the device: whether backward could recover the whitened samples from the output."""
    x = call.input[0]
    flag = torch.empty((), dtype=torch.bool, device=x.device)
    binary = binary_for(flag) or _refuse(flag)
    # Only the input's dtype and channels count, and it may be a subclass without memory.
    shape = 0, channels_of(call.input, call.settings)
    empty = torch.empty(shape, dtype=x.dtype.to_real(), device=x.device)
    settings = replace(call.settings, layout=COMPLEX_OR_PAIR, channel_dim=1)
    binary.test_invertibility(replace(call, input=(empty, empty), settings=settings), flag)
    return flag


def _refuse(tensor: Tensor) -> NoReturn:
    """Only a graph that was traced on another device, or with other binaries, gets here."""
    raise RuntimeError(f"complexnorm has no kernels for {tensor.device}")


def _table(like: Tensor, sets: int, width: int) -> Tensor:
    return torch.empty(sets, width, dtype=torch.float64, device=like.device)

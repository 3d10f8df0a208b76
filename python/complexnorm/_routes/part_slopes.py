"""A PReLU with a slope for each part, where the kernels take one for both.

It runs in plain PyTorch around them, within their autograd node. That gains no time, but backward
can still work from the output alone.
"""

from collections.abc import Callable, Iterator
from dataclasses import replace

import torch
from torch import Tensor

from .._core.call import BackwardCall, Call, Gradients, Settings
from .._core.packing import Tensors
from .._kernels import launch
from .._reference.forms import along_channels, join_parts, split_parts


def forward(call: Call) -> Tensors:
    linear = replace(call, slope=())
    output = launch.forward(linear)
    call.statistics = linear.statistics
    for part, factor in _factors(output, call.slope, call.settings):
        part.mul_(factor)
    return output


def backward(call: BackwardCall, linear_backward: Callable[[BackwardCall], Gradients]) -> Gradients:
    """The slopes are positive, so the output has the signs that the activation saw."""
    settings, befores, grads, slope_grads = call.settings, [], [], []
    parts = _factors(call.saved, call.slope, settings)
    for (y, factor), grad in zip(parts, split_parts(call.grad_output, settings), strict=True):
        before = y / factor
        befores.append(before.to(y.dtype))
        grads.append((grad * factor).to(y.dtype))
        if call.needs[3]:  # for each channel: autograd sums it where the channels share a slope
            axes = [axis for axis in range(y.ndim) if axis != settings.channel_dim]
            slope_grads.append((grad * before.clamp(max=0)).sum(axes))
    gradients = linear_backward(
        replace(
            call,
            grad_output=join_parts((grads[0], grads[1]), call.saved, settings),
            saved=join_parts((befores[0], befores[1]), call.saved, settings),
            slope=(),
            needs=(*call.needs[:3], False),
        )
    )
    return replace(gradients, slope=tuple(slope_grads))


def _factors(
    output: Tensors, slopes: Tensors, settings: Settings
) -> Iterator[tuple[Tensor, Tensor]]:
    """Each part, and what the activation multiplies it by, in at least float32."""
    for part, slope in zip(split_parts(output, settings), slopes, strict=True):
        real = torch.promote_types(part.dtype, torch.float32)
        yield part, torch.where(part > 0, 1, along_channels(slope.to(real), part, settings))

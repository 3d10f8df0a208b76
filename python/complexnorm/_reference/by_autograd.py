"""A backward that can be differentiated again or batched: it repeats the forward under autograd."""

import torch
from torch import Tensor

from .._core.call import BackwardCall, Call, Gradients
from .layer import forward


def backward(call: BackwardCall) -> Gradients:
    create_graph = torch.is_grad_enabled()
    with torch.enable_grad():
        # Where no input was saved, the gradients do not depend on it.
        samples = call.saved or tuple(
            torch.zeros(g.shape, dtype=g.dtype, device=g.device) for g in call.grad_output
        )
        arguments = [
            tuple(map(_isolated, tensors))
            for tensors in (samples, call.weight, call.bias, call.slope)
        ]
        input, weight, bias, slope = arguments
        repeat = Call(
            input, call.settings, weight=weight, bias=bias, slope=slope, statistics=call.statistics
        )
        output = forward(repeat).output

    wanted = [tensors if need else () for tensors, need in zip(arguments, call.needs, strict=True)]
    found = iter(
        torch.autograd.grad(output, sum(wanted, ()), call.grad_output, create_graph=create_graph)
    )
    input, weight, bias, slope = (tuple(next(found) for _ in tensors) for tensors in wanted)
    return Gradients(input=input, weight=weight, bias=bias, slope=slope)


def _isolated(tensor: Tensor) -> Tensor:
    """Stops differentiation here, even if one argument was computed from another."""
    return tensor.view_as(tensor) if tensor.requires_grad else tensor.detach().requires_grad_()

"""A backward that can be differentiated again or batched: it repeats the forward under autograd."""

import torch
from torch import Tensor

from .._core.call import Backward, Call, State
from .layer import forward


def backward(backward: Backward) -> list[Tensor]:
    call, statistics, grad_output, needs, _ = backward
    create_graph = torch.is_grad_enabled()
    with torch.enable_grad():
        # Where no input was saved, the gradients do not depend on it.
        samples = call.input or [
            torch.zeros(g.shape, dtype=g.dtype, device=g.device) for g in grad_output
        ]
        arguments = [tuple(map(_isolated, each)) for each in (samples, *call.differentiable()[1:])]
        input, weight, bias, slope = arguments
        repeat = Call(input, call.form, call.spec, State(weight, bias, slope=slope))
        result, _ = forward(repeat.unpacked(), statistics)
    wanted = [t for each, need in zip(arguments, needs, strict=True) if need for t in each]
    return list(torch.autograd.grad(result.output, wanted, grad_output, create_graph=create_graph))


def _isolated(tensor: Tensor) -> Tensor:
    """Stops differentiation here, even if one argument was computed from another."""
    if tensor.requires_grad:
        return tensor.view_as(tensor)
    return tensor.detach() + torch.zeros((), requires_grad=True)  # vmap forbids requires_grad_()

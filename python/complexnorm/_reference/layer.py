"""Forward and backward, for calls whose state is in native shapes."""

import torch
from torch import Tensor

from .._core.call import BackwardCall, Call, Gradients
from .._core.collectives import DifferentiableGather
from .._core.packing import Tensors
from .apply import apply
from .forms import join_parts, split_parts
from .statistics import (
    Statistics,
    batch_statistics,
    identity,
    merge,
    moments_of,
    running_statistics,
)


def forward(call: Call) -> tuple[Tensors, Statistics]:
    settings = call.settings
    re, im = split_parts(call.input, settings)
    if settings.batch_statistics:
        moments = moments_of(re, im, settings.channel_dim)
        if settings.process_group is not None:
            anchors = call.weight + call.bias + call.slope
            moments = merge(DifferentiableGather.apply(moments, settings.process_group, *anchors))
        statistics = batch_statistics(moments, settings)
    else:
        statistics = running_statistics(call.running_mean[0], call.running_cov[0], settings)
    samples, mean, covariance, whitening = statistics
    applied = Statistics(
        samples,
        mean if settings.centre else torch.zeros_like(mean),
        covariance,
        whitening if settings.scale else identity(whitening).expand_as(whitening),
    )
    return join_parts(apply(re, im, applied, call), call.input, settings), statistics


def backward(call: BackwardCall) -> Gradients:
    """For a forward that ran on the kernels. The result can be differentiated again."""
    create_graph, settings = torch.is_grad_enabled(), call.settings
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
        repeat = Call(input=input, settings=settings, weight=weight, bias=bias, slope=slope)
        if settings.batch_statistics:
            output, _ = forward(repeat)
        else:
            saved = Statistics.from_table(call.statistics)
            output = join_parts(
                apply(*split_parts(input, settings), saved, repeat), input, settings
            )

    wanted = [tensors if need else () for tensors, need in zip(arguments, call.needs, strict=True)]
    found = iter(
        torch.autograd.grad(output, sum(wanted, ()), call.grad_output, create_graph=create_graph)
    )
    input, weight, bias, slope = (tuple(next(found) for _ in tensors) for tensors in wanted)
    return Gradients(input=input, weight=weight, bias=bias, slope=slope)


def _isolated(tensor: Tensor) -> Tensor:
    """Stops differentiation here, even if one argument was computed from another."""
    return tensor.view_as(tensor) if tensor.requires_grad else tensor.detach().requires_grad_()

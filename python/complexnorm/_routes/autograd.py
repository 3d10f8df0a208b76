"""The autograd Function behind every forward whose backward is in closed form."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from .._core.call import BackwardCall, Call, Gradients, backward_reads_samples, unpacked
from .._core.packing import Packings, Tensors, pack_gradient
from .._core.torch_private import Watch, bare_apply, under_saved_tensor_hooks, watch_for_writes
from .._kernels import launch, ops
from .._reference import by_autograd
from . import inplace
from .choice import Route, backward_route

Forward = Callable[[Call], Tensors]  # it also sets call.statistics
Backward = Callable[[BackwardCall], Gradients]
Backwards = dict[Route, Backward]


def records_graph(call: Call) -> bool:
    if torch.is_grad_enabled():
        for tensor in call.input + call.weight + call.bias + call.slope:
            if tensor.requires_grad:
                return True
    return False


def backwards(
    direct: Backward = launch.backward, visible: Backward = ops.normalize_backward
) -> Backwards:
    """What to run on each route that a backward may take."""
    return {"direct": direct, "visible": visible, "plain": _plain_backward}


def differentiable(call: Call, forward: Forward, on_routes: Backwards | None = None) -> Tensors:
    """Run `forward` as one node of autograd's graph."""
    watches: list[Watch] = []
    tensors = call.input + call.weight + call.bias + call.slope
    output = _apply(*tensors, (call, forward, on_routes or _ON_KERNELS, watches))
    # Autograd notices a write to a saved tensor by itself, except under saved-tensor hooks.
    if call.settings.inplace and under_saved_tensor_hooks():
        watches.extend(map(watch_for_writes, output))
    return output


class _Normalize(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, *arguments: Any) -> Tensors:
        call: Call
        call, forward, on_routes, watches = arguments[-1]
        # Where the tensors of the weight, the bias and the slope start, and where they end.
        w = len(call.input)
        b = w + len(call.weight)
        s = b + len(call.bias)
        end = len(arguments) - 1
        flags = ctx.needs_input_grad
        needs = (True in flags[:w], True in flags[w:b], True in flags[b:s], True in flags[s:])

        saved = call.input if backward_reads_samples(call, needs) else ()
        saved_is_output = False
        if call.settings.inplace:
            ctx.mark_dirty(*call.input)
            saved_is_output = bool(saved) and inplace.can_work_from_output(call)
            if not saved_is_output:
                saved = tuple(part.clone() for part in saved)
        output: Tensors = forward(call)

        ctx.save_for_backward(*saved, *arguments[w:end], call.statistics)
        # No tensors here: in place they would form a cycle, and running statistics move on.
        sizes = w, b - w, s - b, end - s
        ctx.plan = call.settings, call.packings, needs, sizes, saved_is_output
        ctx.on_routes, ctx.watches = on_routes, watches
        return output

    @staticmethod
    def backward(ctx: Any, *grad_output: Tensor) -> tuple[Tensor | None, ...]:
        tensors = ctx.saved_tensors
        if ctx.watches:
            inplace.check_unchanged(ctx.watches)
        settings, packings, needs, (parts, weights, biases, slopes), saved_is_output = ctx.plan
        s = len(tensors) - 1 - slopes
        b = s - biases
        w = b - weights
        call = BackwardCall(
            grad_output=grad_output,
            settings=settings,
            needs=needs,
            saved=tensors[:w],
            weight=tensors[w:b],
            bias=tensors[b:s],
            slope=tensors[s:-1],
            statistics=tensors[-1],
            saved_is_output=saved_is_output,
            packings=packings,
        )
        route = backward_route(call)
        backward = ctx.on_routes[route]
        if route != "direct" and packings is not None:
            backward = partial(_in_native_shapes, backward)
        gradients = backward(call)
        return (
            *(gradients.input or (None,) * parts),
            *(gradients.weight or (None,) * weights),
            *(gradients.bias or (None,) * biases),
            *(gradients.slope or (None,) * slopes),
            None,
        )


_apply: Callable[..., Tensors] = bare_apply(_Normalize)


def _plain_backward(call: BackwardCall) -> Gradients:
    settings = call.settings
    if settings.process_group is not None or (settings.inplace and call.saved):
        layer = "an in-place" if settings.process_group is None else "a synchronised"
        raise RuntimeError(
            f"complexnorm cannot batch gradients or take higher derivatives of {layer} layer"
        )
    return by_autograd.backward(call)


_ON_KERNELS = backwards()


def _in_native_shapes(backward: Backward, call: BackwardCall) -> Gradients:
    """For a direct forward, which took a drop-in's parameters as they are stored."""
    packings = call.packings or Packings()
    weight, bias = unpacked(call.weight, packings.weight), unpacked(call.bias, packings.bias)
    gradients = backward(replace(call, weight=weight, bias=bias, packings=None))
    if gradients.weight:
        gradients.weight = pack_gradient(gradients.weight[0], packings.weight, call.weight)
    if gradients.bias:
        gradients.bias = pack_gradient(gradients.bias[0], packings.bias, call.bias)
    return gradients

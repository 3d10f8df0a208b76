"""Enters a forward that has run into autograd's graph, as one node."""

from collections.abc import Callable
from itertools import islice
from typing import Any

import torch
from torch import Tensor

from .._backends import loader, ops
from .._backends.reference.layer import backward_by_autograd
from .._core.call import Backward, Call, Result, State, backward_reads_samples
from .._core.checks import check_memory
from .._core.packing import Tensors
from .._core.torch_private import (
    Watch,
    has_tangent,
    is_batched_gradient,
    is_watched,
    under_func_transform,
    under_saved_tensor_hooks,
    watch_for_writes,
)
from . import inplace

ClosedForm = Callable[[Backward], list[Tensor]]


def record(call: Call, result: Result, closed_form: ClosedForm, copy: Tensors = ()) -> Result:
    """Give the output a node, if it needs one. `copy` is one of an input that was overwritten."""
    if not any(needs := call.needs()):
        return result
    saved = (copy or call.input) if backward_reads_samples(call) else ()
    from_output = call.spec.inplace and not copy and len(saved) > 0
    weight, bias, *_, slope = call.state
    # Mostly backward needs only the bias's shape. As with torch's layers, it may then be written to
    # in the meantime, so an alias with a version of its own is saved.
    reads_bias = from_output or slope or call.spec.negative_slope is not None
    kept_bias = bias if reads_bias or is_watched(bias) else tuple([b.data for b in bias])
    kept = Call(saved, call.form, call.spec, State(weight, kept_bias, slope=slope))
    backward = Backward(kept, result.statistics, (), needs, from_output)
    watches: list[Watch] = []
    node = result.output, backward, closed_form, watches
    output = _Normalize.apply(*call.input, *weight, *bias, *slope, node)
    # Autograd notices a write to a saved tensor by itself, except under saved-tensor hooks.
    if call.spec.inplace and under_saved_tensor_hooks():
        watches.extend(map(watch_for_writes, output))
    return Result(output, result.statistics)


class _Normalize(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, *arguments: Any) -> Tensors:
        output, backward, ctx.closed_form, ctx.watches = arguments[-1]
        call, statistics, _, ctx.needs, ctx.from_output = backward
        if call.spec.inplace:
            ctx.mark_dirty(*output)
        # The node holds tensors only as saved ones. Any other would form a cycle in place.
        ctx.save_for_backward(*sum(call.differentiable(), ()), statistics)
        # These hold the count over all ranks, which saved-tensor hooks must not round.
        ctx.synchronised_statistics = None if call.spec.process_group is None else statistics
        ctx.form, ctx.spec, ctx.counts = call.form, call.spec, list(map(len, call.differentiable()))
        return output  # type: ignore[no-any-return]

    @staticmethod
    def backward(ctx: Any, *arguments: Tensor) -> tuple[Tensor | None, ...]:
        saved = iter(ctx.saved_tensors)
        inplace.check_unchanged(ctx.watches)
        input, weight, bias, slope = [tuple(islice(saved, count)) for count in ctx.counts]
        call = Call(input, ctx.form, ctx.spec, State(weight, bias, slope=slope))
        statistics = next(saved) if ctx.spec.process_group is None else ctx.synchronised_statistics
        backward = Backward(call, statistics, arguments, ctx.needs, ctx.from_output)
        gradients = iter(_gradients(backward, ctx.closed_form))
        slots = zip(ctx.needs, (arguments, weight, bias, slope), strict=True)
        return *[next(gradients) if need else None for need, each in slots for _ in each], None


def _backward_for_fast_path(
    operands: tuple[Any, ...],
    statistics: Tensor,
    grad_output: list[Tensor],
    needs: list[bool],
    from_output: bool,
) -> list[Tensor]:
    """Run a backward that csrc/autograd/function.h has handed back."""
    call = ops.call_of(*operands)
    call = call._replace(spec=call.spec._replace(inplace=from_output))
    return _gradients(
        Backward(call, statistics, tuple(grad_output), needs, from_output), ops.backward
    )


loader.python_backward["normalize"] = _backward_for_fast_path


def _gradients(backward: Backward, closed_form: ClosedForm) -> list[Tensor]:
    (input, _, spec, state), g = backward.call, backward.grad_output
    check_memory("each saved tensor", sum(state, input))
    is_batched = not torch.compiler.is_compiling() and any(map(is_batched_gradient, g))
    is_dual = has_tangent(sum(state, input + g))
    if not (torch.is_grad_enabled() or is_batched or is_dual or under_func_transform()):
        return closed_form(backward)
    if spec.process_group is not None or (spec.inplace and input):
        layer = "an in-place" if spec.process_group is None else "a synchronised"
        raise RuntimeError(
            f"complexnorm cannot batch gradients or take higher derivatives of {layer} layer"
        )
    return backward_by_autograd(backward)

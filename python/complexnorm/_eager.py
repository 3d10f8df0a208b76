"""The eager route: an autograd Function over the ops that write into their arguments."""

import warnings
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from . import _collectives, _reference
from ._call import (
    AFFINE_GRADIENTS_WIDTH,
    MOMENTS_WIDTH,
    STATISTICS_WIDTH,
    Call,
    Parameters,
    Parts,
    Running,
    backward_reads_activation,
)
from ._torch_private import FakeTensor, Watch, bare_apply, watch_for_writes

_ops = torch.ops.complexnorm
_warned_of_copy = False


def records_graph(call: Call) -> bool:
    if not torch.is_grad_enabled():
        return False
    for tensor in call.batch.parts + call.parameters[:3]:
        if tensor is not None and tensor.requires_grad:
            return True
    return False


def run(call: Call) -> Parts:
    if not records_graph(call):
        outputs, _ = _forward(call)
        if call.inplace:
            torch.autograd.graph.increment_version(outputs)
        return outputs

    parts, (weight, bias, slope, _) = call.batch.parts, call.parameters
    # Autograd watches saved tensors too, but not under saved-tensor hooks, as in checkpointing.
    watches: list[Watch] = []
    outputs = _apply(
        parts[0], parts[1] if len(parts) == 2 else None, weight, bias, slope, (call, watches)
    )
    if call.inplace:
        watches.extend(map(watch_for_writes, outputs))
    return outputs


def _empty_like(parts: Parts) -> Parts:
    return tuple(map(torch.empty_like, parts))


def _running_arguments(running: Running | None) -> tuple[object, ...]:
    if running is None:
        return None, None, None, None, 0.0, 0, 0.0
    mean, cov, momentum, counter, correction, eps = running
    if isinstance(momentum, Tensor):
        return mean, cov, counter, momentum, 0.0, correction, eps
    return mean, cov, counter, None, momentum or 0.0, correction, eps


def _forward(call: Call) -> tuple[Parts, Tensor]:
    batch, parameters, mode, running, eps, inplace, group = call
    statistics = batch.parts[0].new_empty((batch.channels, STATISTICS_WIDTH), dtype=torch.float64)
    outputs = batch.parts if inplace else _empty_like(batch.parts)
    gathered = None
    if group is not None:
        moments = statistics.new_empty((batch.channels, MOMENTS_WIDTH))
        _ops._moments.default(batch.parts, moments, batch.layout, batch.channel_dim)
        gathered = _collectives.gather(moments, group).flatten(0, 1)
    _ops._forward.default(
        batch.parts,
        outputs,
        statistics,
        *parameters,
        *_running_arguments(running),
        gathered,
        eps,
        *mode,
    )
    return outputs, statistics


def _can_read_values(x: Tensor) -> bool:
    if isinstance(x, FakeTensor):
        return False
    if not x.is_cuda:
        return True
    with torch.cuda.device(x.device):
        return not torch.cuda.is_current_stream_capturing()


def _can_work_from_output(call: Call) -> bool:
    global _warned_of_copy
    batch = call.batch
    if not _can_read_values(batch.parts[0]):
        return True  # the kernel gives an unsafe channel NaN gradients
    flag = batch.parts[0].new_empty((), dtype=torch.bool)
    _ops._invertible.default(batch.parts, flag, *call.parameters, batch.layout, batch.channel_dim)
    if flag.item():
        return True
    if not _warned_of_copy:
        _warned_of_copy = True
        warnings.warn(
            "complexnorm: an in-place layer's weight or slope cannot be inverted accurately (it is "
            "zero, nearly singular, small beside the bias, or a slope is not positive). While that "
            "lasts the layer keeps a copy of its input: results are right, but no memory is saved.",
            stacklevel=2,
        )
    return False


class _BatchNorm(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        first: Tensor,
        second: Tensor | None,
        weight: Tensor | None,
        bias: Tensor | None,
        slope: Tensor | None,
        arguments: tuple[Call, list[Watch]],
    ) -> Parts:
        call, watches = arguments
        needs = ctx.needs_input_grad
        needs = (needs[0] or needs[1], needs[2], needs[3], needs[4])
        saved: Parts = ()
        from_output = False
        if backward_reads_activation(call.mode, call.parameters, needs, call.group is not None):
            saved = call.batch.parts
            from_output = call.inplace and _can_work_from_output(call)
            if call.inplace and not from_output:
                saved = tuple(part.clone() for part in saved)

        outputs, statistics = _forward(call)
        if call.inplace:
            ctx.mark_dirty(*outputs)
        ctx.save_for_backward(statistics, weight, bias, slope, *saved)
        # No tensors here: in place they would form a cycle, and running statistics move on.
        ctx.settings = (
            call.mode,
            call.parameters.negative_slope,
            call.eps,
            call.group,
            call.inplace,
            from_output,
            needs,
            watches,
        )
        return outputs

    @staticmethod
    def backward(ctx: Any, *grad_outputs: Tensor) -> tuple[Tensor | None, ...]:
        statistics, weight, bias, slope, *saved = ctx.saved_tensors
        mode, negative_slope, eps, group, inplace, from_output, needs, watches = ctx.settings
        if from_output and any(was_written() for was_written in watches):
            raise RuntimeError(
                "complexnorm: an in-place layer's output, which its backward works from, has been "
                "modified by an inplace operation"
            )
        parameters = Parameters(weight, bias, slope, negative_slope)
        if _reference.must_run_backward(grad_outputs[0]):
            if group is not None or (inplace and saved):
                layer = "an in-place" if group is None else "a synchronised"
                raise RuntimeError(
                    f"complexnorm cannot batch gradients or take higher derivatives of {layer} "
                    "layer"
                )
            gradients = _reference.backward(
                grad_outputs, saved, statistics, parameters, mode, eps, needs
            )
            return (*gradients, None)

        grad_inputs = _empty_like(saved or grad_outputs) if needs[0] else ()
        grad_weight = torch.empty_like(weight) if needs[1] else None
        grad_bias = torch.empty_like(bias) if needs[2] else None
        # Per channel. Autograd sums it where the channels share a slope.
        grad_slope = statistics.new_empty(len(statistics)) if needs[3] else None

        given = (grad_outputs, saved, from_output, statistics, *parameters)
        grad_parameters = (grad_weight, grad_bias, grad_slope)
        if group is None:
            _ops._backward.default(*given, None, grad_inputs, *grad_parameters, None, *mode)
        else:
            sums = statistics.new_empty((len(statistics), AFFINE_GRADIENTS_WIDTH))
            _ops._backward.default(*given, None, (), *grad_parameters, sums, *mode)
            _collectives.add_up(sums, group)
            if grad_inputs:
                _ops._backward.default(*given, sums, grad_inputs, None, None, None, None, *mode)
        first, second = (*grad_inputs, None, None)[:2]
        return first, second, *grad_parameters, None


_apply: Callable[..., Parts] = bare_apply(_BatchNorm)

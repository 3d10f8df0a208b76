"""The route for torch.compile and torch.export: the functional ops, made traceable."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from . import _reference
from ._call import (
    HALVES,
    LAST,
    STATISTICS_WIDTH,
    Call,
    Mode,
    Parameters,
    Parts,
    backward_reads_activation,
)
from ._torch_private import below_autograd, under_forward_ad, under_func_transform

_library = torch.library.Library("complexnorm", "IMPL")


def run(call: Call) -> Parts:
    running, mode = call.running, call.mode
    constants = (None, None) if running is None or mode.batch_statistics else running[:2]
    outputs, statistics = torch.ops.complexnorm.batch_norm(
        list(call.batch.parts), *call.parameters, *constants, call.eps, *mode[1:]
    )
    if mode.batch_statistics and running is not None:
        _reference.update_running(running, _reference.unpack(statistics))
    return tuple(outputs)


def register() -> None:
    """Teach torch the shapes and derivatives of the ops. Call it once they are declared."""
    torch.library.register_fake("complexnorm::batch_norm", _fake_forward, lib=_library)
    torch.library.register_fake("complexnorm::batch_norm_backward", _fake_backward, lib=_library)
    _library.impl("batch_norm", _autograd_kernel, "Autograd")
    _library.impl("batch_norm_backward", _backward_autograd_kernel, "Autograd")
    for name in ("_moments", "_forward", "_backward", "_invertible"):
        _library.impl(name, torch.library.fallthrough_kernel, "Autograd")


def _channels(part: Tensor, layout: int, channel_dim: int) -> int:
    size = (part.shape[:-1] if layout == LAST else part.shape)[channel_dim]
    return size // 2 if layout == HALVES else size


def _fake_forward(input: Sequence[Tensor], *rest: Any) -> tuple[list[Tensor], Tensor]:
    shape = (_channels(input[0], *rest[-2:]), STATISTICS_WIDTH)
    return [torch.empty_like(part) for part in input], input[0].new_empty(
        shape, dtype=torch.float64
    )


def _fake_backward(
    grad_output: Sequence[Tensor],
    input: Sequence[Tensor],
    statistics: Tensor,
    weight: Tensor,
    bias: Tensor,
    slope: Tensor | None,
    negative_slope: float | None,
    output_mask: Sequence[bool],
    *mode: Any,
) -> tuple[list[Tensor], Tensor | None, Tensor | None, Tensor | None]:
    return (
        [torch.empty_like(part) for part in input or grad_output] if output_mask[0] else [],
        torch.empty_like(weight) if output_mask[1] else None,
        torch.empty_like(bias) if output_mask[2] else None,
        statistics.new_empty(statistics.shape[0]) if output_mask[3] else None,
    )


def _autograd_kernel(input: Sequence[Tensor], *rest: Any) -> tuple[list[Tensor], Tensor]:
    # torch.library.register_autograd would give zero tangents here, without a word.
    if under_forward_ad() or under_func_transform():
        raise RuntimeError(
            "torch.ops.complexnorm.batch_norm supports neither forward AD nor torch.func. Use "
            "complexnorm's modules or complexnorm.ops.complex_batch_norm, which do."
        )
    if len(input) not in (1, 2):
        raise ValueError(f"complexnorm: input must hold one or two tensors, got {len(input)}")
    first, second = (*input, None)[:2]
    *outputs, statistics = _BatchNorm.apply(first, second, *rest[:3], rest[3:])
    return outputs, statistics


def _backward_autograd_kernel(
    grad_output: Sequence[Tensor], input: Sequence[Tensor], *rest: Any
) -> Any:
    # Left to torch, a derivative of this op would be dropped with no more than a warning.
    tensors = (x for x in (*grad_output, *input, *rest) if isinstance(x, Tensor))
    needs_gradient = torch.is_grad_enabled() and any(x.requires_grad for x in tensors)
    if needs_gradient or under_forward_ad() or under_func_transform():
        raise RuntimeError(
            "torch.ops.complexnorm.batch_norm_backward is not differentiable. Call it under "
            "torch.no_grad(), or differentiate batch_norm twice."
        )
    with below_autograd():
        return torch.ops.complexnorm.batch_norm_backward(grad_output, input, *rest)


class _BatchNorm(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        first: Tensor,
        second: Tensor | None,
        weight: Tensor | None,
        bias: Tensor | None,
        slope: Tensor | None,
        rest: tuple[Any, ...],
    ) -> Parts:
        parts = [first] if second is None else [first, second]
        with below_autograd():
            outputs, statistics = torch.ops.complexnorm.batch_norm(
                parts, weight, bias, slope, *rest
            )
        negative_slope, running_mean, _, eps, *form = rest
        mode = Mode(running_mean is None, *form)
        needs = ctx.needs_input_grad
        needs = (needs[0] or needs[1], *needs[2:5])
        parameters = Parameters(weight, bias, slope, negative_slope)
        saved = parts if backward_reads_activation(mode, parameters, needs) else []
        ctx.save_for_backward(statistics, weight, bias, slope, *saved)
        ctx.settings = (mode, negative_slope, eps, needs)
        ctx.mark_non_differentiable(statistics)
        return (*outputs, statistics)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        statistics, weight, bias, slope, *saved = ctx.saved_tensors
        mode, negative_slope, eps, needs = ctx.settings
        parameters, grad_outputs = Parameters(weight, bias, slope, negative_slope), gradients[:-1]
        if _reference.must_run_backward(grad_outputs[0]):
            exact = _reference.backward(
                grad_outputs, saved, statistics, parameters, mode, eps, needs
            )
            return (*exact, None)
        grad_inputs, *grad_parameters = torch.ops.complexnorm.batch_norm_backward(
            grad_outputs, saved, statistics, *parameters, needs, *mode
        )
        first, second = (*grad_inputs, None, None)[:2]
        return first, second, *grad_parameters, None

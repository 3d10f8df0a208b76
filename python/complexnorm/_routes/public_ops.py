"""Gives shapes and derivatives to the two ops that exported programs hold.

Their schemas are in csrc/binding/schemas.cpp, and their kernels in the binaries.
"""

from typing import Any

import torch
from torch import Tensor

from .._core.call import LAST, SPLIT, WHITEN, Backward, Call, Form, Result, Spec, State, present
from .._core.containers import tensors_in
from .._core.torch_private import below_autograd, has_tangent, under_func_transform
from .._kernels import loader, ops
from .autograd import record

_ops = torch.ops.complexnorm


def forward(call: Call) -> Result:
    """Run a call whose state is in native shapes."""
    running = [each[0] if each else None for each in call.state[2:4]]
    eps = float(call.spec.eps)
    output, statistics = _ops.batch_norm.default(
        list(call.input), *_parameters(call), *running, eps, *_settings(call)
    )
    return Result(tuple(output), statistics)


def _backward(backward: Backward) -> list[Tensor]:
    call, statistics, grad_output, needs, _ = backward
    samples, from_batch = (list(grad_output), list(call.input)), call.spec.batch_statistics
    gradients = _ops.batch_norm_backward.default(
        *samples, statistics, *_parameters(call), needs, from_batch, *_settings(call)
    )
    return tensors_in(gradients)


def _parameters(call: Call) -> list[Any]:
    slope = call.spec.negative_slope
    tensors = [each[0] if each else None for each in call.differentiable()[1:]]
    return [*tensors, None if slope is None else float(slope)]


def _settings(call: Call) -> tuple[bool, int, int, int]:
    return call.spec.statistic == WHITEN, call.spec.correction, *call.form[:2]


def _call_of(input: list[Tensor], *arguments: Any) -> Call:
    """Read the arguments of `batch_norm`, as far as they shape its results."""
    weight, bias, slope, negative_slope, mean, cov, eps, whiten, correction, layout, axis = (
        arguments
    )
    ndim = input[0].ndim - (layout == LAST) if input else 0
    if not -ndim <= axis < ndim:
        raise ValueError(f"complexnorm: channel_dim must be one of input's {ndim} axes, got {axis}")
    spec = Spec(eps, WHITEN if whiten else SPLIT, batch_statistics=mean is None)
    spec = spec._replace(correction=correction, negative_slope=negative_slope)
    state = State(*map(present, (weight, bias, mean, cov, None, slope)))
    return Call(tuple(input), Form(layout, axis % ndim), spec, state)


def refuse_transforms(arguments: tuple[Any, ...]) -> None:
    """Raise where torch.library.register_autograd would give zero tangents without a word."""
    if under_func_transform() or has_tangent(tensors_in(arguments)):
        raise RuntimeError(
            "The ops in torch.ops.complexnorm support neither forward AD nor torch.func. Use "
            "complexnorm's modules or the functions in complexnorm.ops, which do."
        )


def _forward_with_autograd(*arguments: Any) -> tuple[list[Tensor], Tensor]:
    refuse_transforms(arguments)
    with below_autograd():
        output, statistics = _ops.batch_norm.default(*arguments)
    result = record(_call_of(*arguments), Result(tuple(output), statistics), _backward)
    return list(result.output), statistics


def _backward_without_autograd(*arguments: Any) -> Any:
    refuse_transforms(arguments)
    # Left to torch, a derivative of this op would be dropped with no more than a warning.
    if torch.is_grad_enabled() and any(tensor.requires_grad for tensor in tensors_in(arguments)):
        raise RuntimeError(
            "torch.ops.complexnorm.batch_norm_backward is not differentiable. Call it under "
            "torch.no_grad(), or differentiate the forward op twice."
        )
    with below_autograd():
        return _ops.batch_norm_backward.default(*arguments)


def _fake_forward(*arguments: Any) -> tuple[list[Tensor], Tensor]:
    *output, statistics = ops.empty_results(_call_of(*arguments))
    return output, statistics


def _fake_backward(*arguments: Any) -> tuple[Any, ...]:
    grad_output, input, statistics, weight, bias, _, _, needs = arguments[:8]
    return (
        list(map(torch.empty_like, input or grad_output)) if needs[0] else [],
        torch.empty_like(weight) if needs[1] else None,
        torch.empty_like(bias) if needs[2] else None,
        statistics.new_empty(statistics.shape[0]) if needs[3] else None,  # even for a shared slope
    )


def _register() -> None:
    for name, fake, with_autograd in (
        ("batch_norm", _fake_forward, _forward_with_autograd),
        ("batch_norm_backward", _fake_backward, _backward_without_autograd),
    ):
        ops.library.impl(name, with_autograd, "Autograd")
        torch.library.register_fake(f"complexnorm::{name}", fake, lib=ops.library)


loader.on_ops_declared.append(_register)

"""Gives the ops their implementations, their shapes and their derivatives."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from .._core.call import Call, statistics_shape
from .._core.packing import Tensors
from .._core.torch_private import (
    argument_names,
    below_autograd,
    is_recomputing,
    under_forward_ad,
    under_func_transform,
)
from .._kernels import launch, loader, ops
from .._kernels.ops import Arguments, library
from .._reference import running as reference_running
from .autograd import Backward, Forward, backwards, differentiable


def register() -> None:
    _register("_normalize", _fake_normalize, _normalize_autograd, _normalize)
    _register_backward("_normalize_backward", _fake_normalize_backward, _normalize_backward)
    update = "_update_running_statistics"
    _register(update, fake=lambda arguments: None, kernel=_update_running_statistics)
    # It has no derivative, and torch's handlers of lazy tensors cannot write to a list of them.
    for key in ("Autograd", "Conjugate", "Negative"):
        library.impl(update, torch.library.fallthrough_kernel, key)
    loader.on_ops_declared.append(_register_public_ops)


def _register_public_ops() -> None:
    """Their schemas and kernels are in the binaries."""
    _register("batch_norm", _fake_batch_norm, _batch_norm_autograd)
    _register_backward("batch_norm_backward", _fake_batch_norm_backward)


Handler = Callable[[Arguments], Any]


def _register(
    name: str, fake: Handler, autograd: Handler | None = None, kernel: Handler | None = None
) -> None:
    names = argument_names(getattr(torch.ops.complexnorm, name).default)

    def by_name(handler: Handler) -> Callable[..., Any]:
        return lambda *values: handler(dict(zip(names, values, strict=True)))

    if kernel:
        library.impl(name, by_name(kernel), "CompositeExplicitAutograd")
    if autograd:
        library.impl(name, by_name(autograd), "Autograd")
    torch.library.register_fake(f"complexnorm::{name}", by_name(fake), lib=library)


def _register_backward(name: str, fake: Handler, kernel: Handler | None = None) -> None:
    _register(name, fake, partial(_refuse_derivative, name), kernel)


def _normalize(arguments: Arguments) -> Tensors:
    call = ops.call_of(arguments)
    output = launch.forward(call)
    return ops.results_of_normalize(output, _statistics_of(call))


def _normalize_backward(arguments: Arguments) -> Tensors:
    call = ops.backward_call_of(arguments)
    return ops.results_of_normalize_backward(launch.backward(call), call.statistics)


def _update_running_statistics(arguments: Arguments) -> None:
    if is_recomputing():  # asked here, when the op runs, so that it holds for compiled code too
        return
    call = ops.update_call_of(arguments)
    binary = loader.binary_for(call.running_mean[0])
    others = call.update.counters + call.update.momentum_tensor
    if binary is not None and binary.are_plain(call.running_mean, call.running_cov, others):
        launch.update_running_statistics(call)
    else:
        reference_running.update_running_statistics(call)


def _fake_forward(arguments: Arguments) -> tuple[Tensors, Tensor]:
    call = ops.call_of(arguments)
    shape = statistics_shape(call.input, call.settings)
    statistics = call.input[0].new_empty(shape, dtype=torch.float64)
    return tuple(map(torch.empty_like, call.input)), statistics


def _fake_normalize(arguments: Arguments) -> Tensors:
    return ops.results_of_normalize(*_fake_forward(arguments))


def _fake_batch_norm(arguments: Arguments) -> tuple[list[Tensor], Tensor]:
    output, statistics = _fake_forward(arguments)
    return list(output), statistics


def _fake_normalize_backward(arguments: Arguments) -> Tensors:
    call = ops.backward_call_of(arguments)
    return ops.results_of_normalize_backward(launch.empty_gradients(call), call.statistics)


def _fake_batch_norm_backward(arguments: Arguments) -> tuple[Any, ...]:
    call = ops.backward_call_of(arguments)
    gradients = launch.empty_gradients(call)
    if gradients.slope:  # this op gives it in float64 for each channel, even for a shared slope
        gradients.slope = (call.statistics.new_empty(call.statistics.shape[0]),)
    return ops.results_of_batch_norm_backward(gradients)


def _normalize_autograd(arguments: Arguments) -> Tensors:
    results = _with_autograd(arguments, ops.normalize, ops.normalize_backward)
    return ops.results_of_normalize(*results)


def _batch_norm_autograd(arguments: Arguments) -> tuple[list[Tensor], Tensor]:
    output, statistics = _with_autograd(arguments, ops.batch_norm, ops.batch_norm_backward)
    return list(output), statistics


def _with_autograd(
    arguments: Arguments, op: Forward, backward_op: Backward
) -> tuple[Tensors, Tensor]:
    # torch.library.register_autograd would give zero tangents here, without a word.
    if under_forward_ad() or under_func_transform():
        raise RuntimeError(
            "The ops in torch.ops.complexnorm support neither forward AD nor torch.func. Use "
            "complexnorm's modules or the functions in complexnorm.ops, which do."
        )
    call = ops.call_of(arguments)

    def forward(call: Call) -> Tensors:
        with below_autograd():
            return op(call)

    return differentiable(call, forward, backwards(visible=backward_op)), _statistics_of(call)


def _refuse_derivative(name: str, arguments: Arguments) -> Any:
    # Left to torch, a derivative of a backward op would be dropped with no more than a warning.
    values = (*arguments["grad_output"], *arguments["input"], *arguments.values())
    needs_gradient = any(isinstance(x, Tensor) and x.requires_grad for x in values)
    if (needs_gradient and torch.is_grad_enabled()) or under_forward_ad() or under_func_transform():
        raise RuntimeError(
            f"torch.ops.complexnorm.{name} is not differentiable. Call it under torch.no_grad(), "
            "or differentiate the forward op twice."
        )
    with below_autograd():
        return getattr(torch.ops.complexnorm, name).default(**arguments)


def _statistics_of(call: Call) -> Tensor:
    assert call.statistics is not None
    return call.statistics

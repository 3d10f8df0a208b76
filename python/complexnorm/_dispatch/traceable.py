"""The ops that have autograd, which are what compilers, modes and tensor subclasses get to see.

Exported programs hold the two public ones. Their schemas are in csrc/binding/schemas.cpp.
"""

from typing import Any

import torch
from torch import Tensor

from .._backends import loader, ops
from .._backends.reference import running
from .._core.call import (
    LAST,
    SPLIT,
    WHITEN,
    Backward,
    Call,
    Form,
    Result,
    Spec,
    State,
    Update,
    present,
)
from .._core.checks import tensors_in
from .._core.packing import Packings
from .._core.torch_private import (
    below_autograd,
    has_tangent,
    is_exporting,
    is_repeat,
    process_group_named,
    under_func_transform,
    under_torch_compile,
)
from .autograd import record


def forward(call: Call) -> Result:
    if is_exporting():
        return _forward_for_export(call.unpacked())
    group = call.spec.process_group
    name = None if group is None else group.group_name
    *output, statistics = _NORMALIZE(*ops.operands_of(call), name)
    return Result(tuple(output), statistics)


def _call_of(*arguments: Any) -> Call:
    call, (group,) = ops.split_operands(arguments)
    spec = call.spec._replace(process_group=group and process_group_named(group))
    return call._replace(spec=spec)


def _normalize(*arguments: Any) -> list[Tensor]:
    output, statistics = ops.forward(_call_of(*arguments))
    return [*output, statistics]


def _normalize_with_autograd(*arguments: Any) -> list[Tensor]:
    refuse_transforms(arguments)
    # torch.compile keeps its own record of the backward, so its graph can do with the inner op.
    # Any other tracer's graph may be differentiated later, and has to hold this one.
    with below_autograd():
        *output, statistics = (_normalize if under_torch_compile() else _NORMALIZE)(*arguments)
    result = record(_call_of(*arguments), Result(tuple(output), statistics), ops.backward)
    return [*result.output, statistics]


def _update_by_reference(statistics: Tensor, *arguments: Any) -> None:
    if is_repeat():  # asked here, when the op runs, so that it holds for compiled code too
        return
    mean, cov, counters, mean_packing, cov_packing, momentum, tensor, correction, eps = arguments
    update = Update(momentum if tensor is None else tensor, correction, eps)
    packings = Packings(running_mean=mean_packing, running_cov=cov_packing)
    running.update(update, packings, State((), (), mean, cov, counters), statistics)


# With a group's name, the op includes its collective.
ops.library.define(f"_normalize({ops.OPERANDS}, str? group_name) -> Tensor[]")
ops.library.impl("_normalize", _normalize, "CompositeExplicitAutograd")
ops.library.impl("_normalize", _normalize_with_autograd, "Autograd")
torch.library.register_fake("complexnorm::_normalize", ops.fake_forward, lib=ops.library)
_NORMALIZE = torch.ops.complexnorm._normalize.default

UPDATE_BY_REFERENCE = ops.define("_update_by_reference", ops.UPDATE_SCHEMA, lambda *_: None)
ops.library.impl("_update_by_reference", _update_by_reference, "CompositeExplicitAutograd")
for _key in ("Conjugate", "Negative"):  # torch's handlers of those cannot write to a list
    ops.library.impl("_update_by_reference", torch.library.fallthrough_kernel, _key)


_ops = torch.ops.complexnorm


def _forward_for_export(call: Call) -> Result:
    """Run a call whose state is in native shapes."""
    running = [
        each[0] if each else None for each in (call.state.running_mean, call.state.running_cov)
    ]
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
    tensors = [
        each[0] if each else None for each in (call.state.weight, call.state.bias, call.state.slope)
    ]
    return [*tensors, None if slope is None else float(slope)]


def _settings(call: Call) -> tuple[bool, int, int, int]:
    return (
        call.spec.statistic == WHITEN,
        call.spec.correction,
        call.form.layout,
        call.form.channel_dim,
    )


def _call_of_public_op(
    input: list[Tensor],
    weight: Tensor | None,
    bias: Tensor | None,
    slope: Tensor | None,
    negative_slope: float | None,
    mean: Tensor | None,
    cov: Tensor | None,
    eps: float,
    whiten: bool,
    correction: int,
    layout: int,
    axis: int,
) -> Call:
    """Read the arguments of `batch_norm`, as far as they shape its results."""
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
    result = record(_call_of_public_op(*arguments), Result(tuple(output), statistics), _backward)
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
    *output, statistics = ops.empty_results(_call_of_public_op(*arguments))
    return output, statistics


def _fake_backward(*arguments: Any) -> tuple[Any, ...]:
    grad_output, input, statistics, weight, bias, _slope, _negative_slope, needs, *_ = arguments
    needs_input, needs_weight, needs_bias, needs_slope = needs
    return (
        list(map(torch.empty_like, input or grad_output)) if needs_input else [],
        torch.empty_like(weight) if needs_weight else None,
        torch.empty_like(bias) if needs_bias else None,
        statistics.new_empty(statistics.shape[0]) if needs_slope else None,  # even if shared
    )


def _register() -> None:
    for name, fake, with_autograd in (
        ("batch_norm", _fake_forward, _forward_with_autograd),
        ("batch_norm_backward", _fake_backward, _backward_without_autograd),
    ):
        ops.library.impl(name, with_autograd, "Autograd")
        torch.library.register_fake(f"complexnorm::{name}", fake, lib=ops.library)


loader.on_ops_declared.append(_register)

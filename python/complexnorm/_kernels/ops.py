"""The torch ops that stand for the kernels, and the translation between them and our calls.

Only the schemas know the order of the ops' arguments: those of the private ops here, and those of
the public ones in csrc/binding/schemas.cpp. Everything else passes names.

Private ops are never stored, so they may change in any release. They return only tensors, as
Inductor's C++ wrapper demands, with an empty one for a result that is absent.
"""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from .._core.call import (
    BATCH,
    LAST,
    SPLIT,
    WHITEN,
    BackwardCall,
    Call,
    Gradients,
    Settings,
    Update,
    UpdateCall,
    optional,
    present,
)
from .._core.packing import COMPLEX, NATIVE, Packings, Tensors, unpack
from .._core.torch_private import process_group_named

Arguments = Mapping[str, Any]

library = torch.library.Library("complexnorm", "FRAGMENT")

# With a group's name, the op includes its collective.
_SHARED = (
    "Tensor? weight, Tensor? bias, Tensor? slope, float? negative_slope, bool batch_statistics, "
    "float eps, int statistic, int pooling, int set_channels, int correction, int layout, "
    "int channel_dim, str? group_name"
)
library.define(
    f"_normalize(Tensor[] input, Tensor? running_mean, Tensor? running_cov, {_SHARED}) "
    "-> (Tensor output, Tensor second_output, Tensor statistics)"
)
library.define(
    "_normalize_backward(Tensor[] grad_output, Tensor[] input, bool input_is_output, "
    f"Tensor statistics, bool[] output_mask, {_SHARED}) "
    "-> (Tensor input, Tensor second_input, Tensor weight, Tensor bias, Tensor slope)"
)
library.define(
    "_update_running_statistics(Tensor statistics, Tensor(a!)[] running_mean, "
    "Tensor(b!)[] running_cov, Tensor(c!)[] counters, int mean_packing, int cov_packing, "
    "float? momentum, Tensor? momentum_tensor, int correction, float eps) -> ()"
)

_ops = torch.ops.complexnorm


def normalize(call: Call) -> Tensors:
    """Takes state in native shapes, and sets `call.statistics`. So does `batch_norm`."""
    first, second, call.statistics = _ops._normalize.default(
        **_forward_arguments(call),
        **_private_arguments(call.settings),
        batch_statistics=call.settings.batch_statistics,
    )
    return (first, second)[: len(call.input)]


def batch_norm(call: Call) -> Tensors:
    output, call.statistics = _ops.batch_norm.default(
        **_forward_arguments(call), whiten=call.settings.statistic == WHITEN
    )
    return tuple(output)


def normalize_backward(call: BackwardCall) -> Gradients:
    first, second, weight, bias, slope = _ops._normalize_backward.default(
        **_backward_arguments(call),
        **_private_arguments(call.settings),
        input_is_output=call.saved_is_output,
        eps=float(call.settings.eps),
    )
    needs_input, needs_weight, needs_bias, needs_slope = call.needs
    return Gradients(
        input=(first, second)[: len(call.grad_output)] if needs_input else (),
        weight=(weight,) if needs_weight else (),
        bias=(bias,) if needs_bias else (),
        slope=(slope,) if needs_slope else (),
    )


def batch_norm_backward(call: BackwardCall) -> Gradients:
    input, weight, bias, slope = _ops.batch_norm_backward.default(
        **_backward_arguments(call), whiten=call.settings.statistic == WHITEN
    )
    return Gradients(
        input=tuple(input), weight=present(weight), bias=present(bias), slope=present(slope)
    )


def update_running_statistics(call: UpdateCall) -> None:
    update, packings = call.update, call.packings or Packings()
    # Inductor cannot compile an op that writes to a complex tensor, or to a view of one.
    by_copy = packings.running_mean == COMPLEX and torch.compiler.is_compiling()
    mean = (unpack(call.running_mean, COMPLEX).clone(),) if by_copy else call.running_mean
    _ops._update_running_statistics.default(
        statistics=call.statistics,
        running_mean=list(mean),
        running_cov=list(call.running_cov),
        counters=list(update.counters),
        mean_packing=NATIVE if by_copy else packings.running_mean,
        cov_packing=packings.running_cov,
        momentum=update.momentum,
        momentum_tensor=optional(update.momentum_tensor),
        correction=update.correction,
        eps=float(update.eps),
    )
    if by_copy:
        call.running_mean[0].copy_(torch.view_as_complex(mean[0]))


def has_public_op(settings: Settings) -> bool:
    return (
        settings.pooling == BATCH
        and settings.statistic in (WHITEN, SPLIT)
        and settings.process_group is None
    )


def _private_arguments(settings: Settings) -> dict[str, Any]:
    group = settings.process_group
    return {
        "statistic": settings.statistic,
        "pooling": settings.pooling,
        "set_channels": settings.set_channels,
        "group_name": None if group is None else group.group_name,
    }


def _shared_arguments(call: Call | BackwardCall) -> dict[str, Any]:
    settings = call.settings
    slope = settings.negative_slope
    return {
        "weight": optional(call.weight),
        "bias": optional(call.bias),
        "slope": optional(call.slope),
        "negative_slope": None if slope is None else float(slope),
        "correction": settings.correction,
        "layout": settings.layout,
        "channel_dim": settings.channel_dim,
    }


def _forward_arguments(call: Call) -> dict[str, Any]:
    return {
        **_shared_arguments(call),
        "input": list(call.input),
        "running_mean": optional(call.running_mean),
        "running_cov": optional(call.running_cov),
        "eps": float(call.settings.eps),
    }


def _backward_arguments(call: BackwardCall) -> dict[str, Any]:
    return {
        **_shared_arguments(call),
        "grad_output": list(call.grad_output),
        "input": list(call.saved),
        "statistics": call.statistics,
        "output_mask": list(call.needs),
        "batch_statistics": call.settings.batch_statistics,
    }


# The way back, for the ops' implementations.


def call_of(arguments: Arguments) -> Call:
    return Call(
        **_shared_fields(arguments),
        input=_checked_samples("input", arguments),
        running_mean=present(arguments["running_mean"]),
        running_cov=present(arguments["running_cov"]),
    )


def backward_call_of(arguments: Arguments) -> BackwardCall:
    needs = tuple(arguments["output_mask"])
    if len(needs) != 4:
        raise ValueError(f"complexnorm: output_mask must have 4 entries, got {len(needs)}")
    return BackwardCall(
        **_shared_fields(arguments),
        grad_output=_checked_samples("grad_output", arguments),
        saved=tuple(arguments["input"]),
        saved_is_output=arguments.get("input_is_output", False),
        statistics=arguments["statistics"],
        needs=needs,
    )


def update_call_of(arguments: Arguments) -> UpdateCall:
    return UpdateCall(
        statistics=arguments["statistics"],
        running_mean=tuple(arguments["running_mean"]),
        running_cov=tuple(arguments["running_cov"]),
        packings=Packings(
            running_mean=arguments["mean_packing"], running_cov=arguments["cov_packing"]
        ),
        update=Update(
            momentum=arguments["momentum"],
            momentum_tensor=present(arguments["momentum_tensor"]),
            counters=tuple(arguments["counters"]),
            correction=arguments["correction"],
            eps=arguments["eps"],
        ),
    )


def _checked_samples(name: str, arguments: Arguments) -> Tensors:
    """Checks enough to allocate the results. The binding checks the rest."""
    tensors, axis = tuple(arguments[name]), arguments["channel_dim"]
    if len(tensors) not in (1, 2):
        raise ValueError(f"complexnorm: {name} must hold one or two tensors, got {len(tensors)}")
    ndim = tensors[0].ndim - (arguments["layout"] == LAST)
    if not -ndim <= axis < ndim:
        raise ValueError(
            f"complexnorm: channel_dim must be one of {name}'s {ndim} axes, got {axis}"
        )
    return tensors


def _shared_fields(arguments: Arguments) -> dict[str, Any]:
    """The public ops lack some of these arguments."""
    group_name = arguments.get("group_name")
    settings = Settings(
        layout=arguments["layout"],
        channel_dim=arguments["channel_dim"],
        batch_statistics=arguments.get("batch_statistics", arguments.get("running_mean") is None),
        eps=arguments.get("eps", 0.0),
        statistic=arguments.get("statistic", WHITEN if arguments.get("whiten") else SPLIT),
        pooling=arguments.get("pooling", BATCH),
        set_channels=arguments.get("set_channels", 1),
        correction=arguments["correction"],
        negative_slope=arguments["negative_slope"],
        process_group=None if group_name is None else process_group_named(group_name),
    )
    learned = {name: present(arguments[name]) for name in ("weight", "bias", "slope")}
    return {"settings": settings, **learned}


def results_of_normalize(output: Tensors, statistics: Tensor) -> Tensors:
    return output[0], _or_empty(output[1:], statistics), statistics


def results_of_normalize_backward(gradients: Gradients, statistics: Tensor) -> Tensors:
    results = (
        gradients.input,
        gradients.input[1:],
        gradients.weight,
        gradients.bias,
        gradients.slope,
    )
    return tuple(_or_empty(tensors, statistics) for tensors in results)


def results_of_batch_norm_backward(gradients: Gradients) -> tuple[Any, ...]:
    parameters = map(optional, (gradients.weight, gradients.bias, gradients.slope))
    return list(gradients.input), *parameters


def _or_empty(tensors: Tensors, like: Tensor) -> Tensor:
    return tensors[0] if tensors else like.new_empty(0)

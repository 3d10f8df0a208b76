"""The one function behind every layer: it finishes checking a call, and runs it on its route."""

import torch
from torch import Tensor
from torch.compiler import is_compiling, is_exporting

from .._core.call import BATCH, COMPLEX_OR_PAIR, Call, Update, UpdateCall, channels_of
from .._core.checks import Input, as_input, check_momentum, check_tensors
from .._core.packing import Tensors
from .._core.torch_private import (
    below_autograd,
    is_fake,
    is_jit_tracing,
    is_recomputing,
    under_func_transform,
    under_make_fx,
    under_mode,
    view_base,
)
from .._kernels import launch, loader, ops
from .._reference import running as reference_running
from . import inplace, plain
from .autograd import Forward, differentiable, records_graph
from .choice import forward_route


def normalize(call: Call) -> Input:
    """The input has been through `check_form` and `check_channels`, and eps through `check_eps`."""
    settings = call.settings
    if settings.batch_statistics and settings.pooling == BATCH:
        if settings.process_group is not None and is_compiling() and not is_exporting():
            # The compiler could reorder or drop collectives differently on each rank.
            return torch.compiler.disable(normalize)(call)  # type: ignore[no-any-return]
        _check_batch(call)
    route = forward_route(call)
    if route != "direct":
        check_tensors(call)
    for buffer in call.running_mean + call.running_cov:
        if buffer.requires_grad:
            raise ValueError("running_mean and running_cov get no gradient, but one requires it")
    if settings.inplace:
        if settings.negative_slope == 0:
            raise ValueError(inplace.PLAIN_RELU)
        if not is_compiling():
            inplace.check_writable(call, records_graph(call))

    if route == "direct":
        output = _direct(call)
    elif not settings.inplace:
        output = _visible(call) if route == "visible" else _plain(call)
    elif route == "visible" and _can_save_output(call):
        output = differentiable(call, _visible_in_place)
    else:
        output = _visible_in_place(call) if route == "visible" else _overwrite(call, _plain)
    return as_input(output)


def run_in_steps(call: Call, out_of_place: Forward) -> Input:
    """For a layer that needs more than one call. In place, the input gets the last result."""
    if call.settings.inplace:
        if not is_compiling():
            inplace.check_writable(call, records_graph(call))
        call.settings.inplace = False
        output = _overwrite(call, out_of_place)
    else:
        output = out_of_place(call)
    return as_input(output)


def _check_batch(call: Call) -> None:
    """Refuse what batch statistics cannot serve, and drop the update for an empty batch."""
    settings, x, update = call.settings, call.input[0], call.update
    if settings.process_group is None:
        numel = x.numel()
        of_one_value_each = channels_of(call.input, settings) * (
            1 if settings.layout == COMPLEX_OR_PAIR else 2
        )
        if numel == 0:
            call.update = None
        elif numel == of_one_value_each:
            raise ValueError(
                "Expected more than 1 value per channel when training, got input of shape "
                f"{tuple(x.shape)}"
            )
    if update is None:
        return
    if under_func_transform():
        raise RuntimeError(
            "complexnorm cannot update running statistics under torch.func transforms. Call "
            ".eval(), or build the layer with track_running_stats=False."
        )
    momentum = update.momentum
    if not (isinstance(momentum, float) and 0 <= momentum <= 1):
        _check_unusual_momentum(update, x.device)


def _check_unusual_momentum(update: Update, device: torch.device) -> None:
    """Leave the user's momentum as a float, as a tensor on `device`, or as None."""
    momentum: float | Tensor | None = update.momentum
    if momentum is None and update.counters:
        return
    check_momentum(momentum)
    if isinstance(momentum, Tensor):
        # A blocking copy from the host would wait for the device at every step.
        update.momentum_tensor = (momentum.detach().to(device, non_blocking=momentum.is_cpu),)
        update.momentum = None
    elif momentum is not None:
        update.momentum = float(momentum)


def _direct(call: Call) -> Tensors:
    if call.update is not None and is_recomputing():
        call.update = None
    try:
        if records_graph(call):
            return differentiable(call, launch.forward)
        output = launch.forward(call, keep_statistics=False)
    except ValueError:
        check_tensors(call)  # so that one mistake has one message on every route
        raise
    if call.settings.inplace:
        torch.autograd.graph.increment_version(output)
    return output


def _visible(call: Call) -> Tensors:
    native = call.unpacked()
    output = ops.batch_norm(native) if is_exporting() else ops.normalize(native)
    call.statistics = native.statistics
    if call.update is not None and call.statistics is not None:
        _update(call, call.update, call.statistics)
    return output


def _plain(call: Call) -> Tensors:
    output, moments = plain.forward(call)
    if call.update is not None and moments is not None:
        count = None if isinstance(moments.samples, Tensor) else moments.samples
        _update(call, call.update, moments.to_table(), count)
    return output


def _update(call: Call, update: Update, statistics: Tensor, count: int | None = None) -> None:
    """Watchers see one op, so that a forward and its checkpoint replay look the same."""
    update_call = UpdateCall(
        statistics=statistics,
        running_mean=call.running_mean,
        running_cov=call.running_cov,
        update=update,
        packings=call.packings,
    )
    if is_exporting() or (not is_compiling() and is_jit_tracing()):  # a stored graph
        reference_running.update_running_statistics(update_call)
    elif count is not None and not (is_compiling() or under_mode()):
        if not is_recomputing():
            with below_autograd():
                reference_running.update_running_statistics(update_call, count)
    else:
        ops.update_running_statistics(update_call)


def _overwrite(call: Call, out_of_place: Forward) -> Tensors:
    """In place, by ops that are each right on their own, whoever replays or differentiates them."""
    originals = call.input
    call.input = tuple(part.clone() for part in originals)
    for part, result in zip(originals, out_of_place(call), strict=True):
        part.copy_(result)
    return originals


def _visible_in_place(call: Call) -> Tensors:
    return _overwrite(call, _visible)


def _can_save_output(call: Call) -> bool:
    """That takes a test of the parameters' values, which a tracer would turn into a constant."""
    if is_compiling() or under_make_fx() or not records_graph(call):
        return False
    if len(call.input) == 2 and any(view_base(part) is not None for part in call.input):
        return False  # an autograd Function can overwrite a view only if it is its one output
    binary = loader.binary_for(call.input[0])
    parameters = call.weight, call.bias, call.slope
    return binary is not None and not is_fake(call.input[0]) and binary.are_plain(*parameters)

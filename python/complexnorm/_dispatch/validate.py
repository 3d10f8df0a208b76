"""Checks a whole call before anything changes, and brings it into the shape that routes expect."""

from collections.abc import Callable

import torch
from torch import Tensor

from .._core.call import BATCH, GROUP, Call, Form, Spec, State, channels_of, count_samples
from .._core.checks import REAL_DTYPES, check_batch_axis, check_momentum, describe, is_distributed
from .._core.forms import Input, check_input
from .._core.packing import NATIVE, Packing, Tensors
from .._core.torch_private import under_func_transform


def checked_call(input: Input, form: Form, spec: Spec, state: State) -> Call:
    is_native_batch_norm = spec.pooling == BATCH and spec.packings == NATIVE
    parts, found = check_input(input, form, "num_features" if is_native_batch_norm else "")
    check_is_local(parts, can_sync=spec.pooling == BATCH)
    if form.row is not None and len(form.row) > 1:
        state = flatten_rows(state, spec, form.row)
    call = Call(parts, found, spec, state)
    _check_state(call)
    if spec.pooling == GROUP:
        check_batch_axis(found.channel_dim)
    return _checked_batch(call) if spec.pooling == BATCH and spec.batch_statistics else call


def check_is_local(input: Tensors, can_sync: bool = False) -> None:
    if is_distributed(input[0]) or is_distributed(input[-1]):
        cure = "Call the layer on input.to_local()"
        if can_sync:
            cure += ", and for a share of the batch use complexnorm.convert_sync_batchnorm(model)"
        raise TypeError(f"input must be an ordinary tensor, got a DTensor. {cure}.")


def flatten_rows(state: State, spec: Spec, row: tuple[int, ...]) -> State:
    """Flatten the parameters' axes of `row`: the first ones, or in a drop-in the last."""
    if spec.packings != NATIVE:
        return _map_parameters(lambda tensor: tensor.flatten(-len(row)), state)
    check_shape("weight", state.weight, [(*row, 2, 2), (*row, 2), row], "normalized_shape")
    check_shape("bias", state.bias, [(*row, 2)], "normalized_shape")
    return _map_parameters(lambda tensor: tensor.flatten(0, len(row) - 1), state)


def _map_parameters(function: Callable[[Tensor], Tensor], state: State) -> State:
    return State(tuple(map(function, state.weight)), tuple(map(function, state.bias)))


def check_shape(name: str, tensors: Tensors, shapes: list[tuple[int, ...]], source: str) -> None:
    for tensor in tensors:
        if not isinstance(tensor, Tensor) or tensor.is_nested:
            raise TypeError(f"{name} must be a dense tensor, got {describe(tensor)}")
        if tensor.dtype not in REAL_DTYPES:
            raise TypeError(f"{name} must be a real floating tensor, got {describe(tensor)}")
        if not any(tensor.shape == shape for shape in shapes):
            raise ValueError(
                f"{name} must have shape {' or '.join(map(str, shapes))} to match {source}, got "
                f"{describe(tensor)}"
            )


def check_beside(name: str, tensor: Tensor, device: torch.device) -> None:
    """Check that a kernel could read the tensor beside an input on `device`."""
    if tensor.layout != torch.strided:
        raise TypeError(f"{name} must be a dense tensor, got {describe(tensor)}")
    if is_distributed(tensor):
        raise TypeError(
            f"{name} must be an ordinary tensor, got a DTensor. Leave the layer out of tensor "
            "parallelism, and under FSDP call it within the sharded model's forward."
        )
    if tensor.device != device:
        raise ValueError(f"{name} must be on {device} like the input, got {describe(tensor)}")


def _check_state(call: Call) -> None:
    state, packings = call.state, call.spec.packings
    c, device = channels_of(call.input, call.form), call.input[0].device
    expectations: list[tuple[str, Tensors, int, list[tuple[int, ...]]]] = [
        ("running_mean", state.running_mean, packings.running_mean, [(c, 2)]),
        ("running_cov", state.running_cov, packings.running_cov, [(c, 2, 2)]),
        ("weight", state.weight, packings.weight, [(c, 2, 2), (c, 2), (c,)]),
        ("bias", state.bias, packings.bias, [(c, 2)]),
        ("negative_slope", state.slope, Packing.NATIVE, [(c,), (1,), ()]),
        ("num_batches_tracked", state.counters if call.spec.update else (), Packing.SEPARATE, []),
    ]
    for name, tensors, packing, shapes in expectations:
        if tensors and packing == Packing.NATIVE:  # a drop-in has set its other shapes itself
            check_shape(name, tensors, shapes, "the input's channels")
        for tensor in tensors:
            check_beside(name, tensor, device)
    if any(buffer.requires_grad for buffer in state.running_mean + state.running_cov):
        raise ValueError("running_mean and running_cov get no gradient, but one requires it")


def _checked_batch(call: Call) -> Call:
    """Refuse what batch statistics cannot serve, and drop the update for an empty batch."""
    input, form, spec, state = call
    if spec.process_group is None:
        samples = count_samples(input, form.layout)
        if samples == 0:
            return Call(input, form, spec._replace(update=None), state)
        if samples == channels_of(input, form):
            raise ValueError(
                "Expected more than 1 value per channel when training, got input of shape "
                f"{tuple(input[0].shape)}"
            )
    if spec.update is None:
        return call
    if under_func_transform():
        raise RuntimeError(
            "complexnorm cannot update running statistics under torch.func transforms. Call "
            ".eval(), or build the layer with track_running_stats=False."
        )
    momentum = spec.update.momentum
    if momentum is not None or not state.counters:
        check_momentum(momentum)
    if momentum is None or isinstance(momentum, float):
        return call
    if isinstance(momentum, Tensor):
        # A blocking copy from the host would wait for the device at every step.
        momentum = momentum.detach().to(input[0].device, non_blocking=momentum.is_cpu)
    else:
        momentum = float(momentum)
    return Call(input, form, spec._replace(update=spec.update._replace(momentum=momentum)), state)

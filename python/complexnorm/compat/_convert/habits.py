"""What callers may rely on besides a forward's values: precision, strides, and a spare input."""

import contextlib
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from ..._core.containers import tensors_in
from ..._core.torch_private import is_stored
from ..._layers.base import tensor_of
from .._drop_ins.library_norm import Path, member_at
from .calls import arguments_for, map_parts
from .closed_world import ClosedWorld
from .rules import tensors_of
from .trial import Function, Trial, is_float, twin_of

HALF_DTYPES = (torch.float16, torch.bfloat16)
# Of the input, and of the state.
_PRECISIONS = [
    *((a, b) for a in (torch.float32, torch.float64) for b in (torch.float32, torch.float64)),
    *((low, other) for low in HALF_DTYPES for other in (low, torch.float32)),
    *((torch.float32, low) for low in HALF_DTYPES),
]


@dataclass(frozen=True, slots=True)
class Habits:
    first_tensor: tuple[Path, str] | None  # a parameter or else a buffer, which stands for all
    output_dtypes: dict[Any, torch.dtype]  # by the dtypes of the input and of that tensor
    spares_input: bool  # the forward's backward does without the input, and the rule's does not
    is_contiguous: dict[bool, bool]  # the output, by whether a strided input is channels-last

    def output_dtype(self, module: nn.Module, dtype: torch.dtype) -> torch.dtype | None:
        """Return the dtype that the forward gives for such input, or None if that is unknown."""
        if self.first_tensor is None:
            return self.output_dtypes.get((dtype, None))
        path, name = self.first_tensor
        owner = member_at(module, path)
        state = tensor_of(owner, name)
        # We keep statistics in float32, so only autocast tells that a model is not 16-bit itself.
        is_widened = dtype in HALF_DTYPES and name in owner._buffers
        if is_widened and not torch.is_autocast_enabled(state.device.type):
            return self.output_dtypes.get((dtype, dtype))
        return self.output_dtypes.get((dtype, state.dtype))

    def before_rule(self, args: Any, x: Tensor, dtype: torch.dtype) -> Any:
        """Adapt the arguments, whose first tensor is `x`, for an output of this dtype."""
        if dtype != x.dtype and dtype.itemsize > x.dtype.itemsize:
            return map_parts(lambda part: part.to(dtype), args)
        if self.spares_input and torch.is_grad_enabled() and not is_stored():
            return map_parts(Tensor.clone, args)
        return args

    def after_rule(self, output: Any, x: Tensor, dtype: torch.dtype) -> Any:
        if dtype != x.dtype:
            output = map_parts(lambda part: part.to(dtype), output)
        if not x.is_contiguous() and self.is_contiguous[x.ndim > 2 and x.stride(1) == 1]:
            output = map_parts(Tensor.contiguous, output)
        return output


def habits_of(world: ClosedWorld, trial: Trial, state: nn.Module, by_rule: Function) -> Habits:
    forward, is_complex = partial(trial.forward_in, world), trial.call.signature.is_complex

    def output_for(change_input: Any, change_state: Any = Tensor.clone) -> Tensor | None:
        with contextlib.suppress(Exception):  # what the forward refuses, nobody relies on
            return tensors_in(trial.run(forward, twin_of(state, change_state), change_input))[0]
        return None

    spares_input = any(
        _saves_input(trial, by_rule, state, order, of_input)
        and not _saves_input(trial, forward, state, order, of_input)
        for order in (Tensor.clone, _transposed)
        for of_input in (True, False)
    )
    outputs = {True: output_for(_channels_last), False: output_for(_transposed)}
    is_contiguous = {key: y is not None and y.is_contiguous() for key, y in outputs.items()}

    floats = {place: tensor for place, tensor in tensors_of(state).items() if is_float(tensor)}
    read = [(path, name) for path, reads in world.guard.members.items() for name in reads.tensors]
    read.sort(key=lambda place: place[1] in member_at(state, place[0])._buffers)
    first = next(filter(floats.__contains__, read), None)
    output_dtypes: dict[Any, torch.dtype] = {}
    world.widens = False
    for of_input, of_state in _PRECISIONS:
        if not (is_complex and of_input in HALF_DTYPES):  # torch has few operations for those
            y = output_for(partial(_cast, of_input), partial(_cast, of_state))
            key = (
                _cast(of_input, trial.parts[0]).dtype,
                first and _cast(of_state, floats[first]).dtype,
            )
            precision = of_input if y is None else y.dtype.to_real()
            output_dtypes.setdefault(key, _cast(precision, trial.parts[0]).dtype)
    return Habits(first, output_dtypes, spares_input, is_contiguous)


def _saves_input(
    trial: Trial, function: Function, state: nn.Module, order: Callable[..., Tensor], of_input: bool
) -> bool:
    """Tell whether a backward to the input, or else to the state, needs the input's memory."""
    twin, leaves = trial.differentiable(state)
    for leaf in leaves.values():
        leaf.requires_grad_(not of_input)
    given = [order(x).detach().requires_grad_(of_input).clone() for x in trial.parts]
    saved: list[Tensor] = []
    try:
        with torch.autograd.graph.saved_tensors_hooks(saved.append, lambda packed: packed):
            function(twin, arguments_for(trial.call.signature, given))
    except RuntimeError:  # a `view` refuses these strides, so no caller has them
        return True
    memory = {tensor.untyped_storage().data_ptr() for tensor in saved}
    return all(x.untyped_storage().data_ptr() in memory for x in given)


def _channels_last(x: Tensor) -> Tensor:
    return x.movedim(1, -1).contiguous().movedim(-1, 1)


def _transposed(x: Tensor) -> Tensor:
    return x.transpose(0, -1).contiguous().transpose(0, -1)


def _cast(precision: torch.dtype, t: Tensor) -> Tensor:
    dtype = torch.promote_types(precision, torch.complex64) if t.is_complex() else precision
    return t.to(dtype, copy=True) if is_float(t) else t.clone()

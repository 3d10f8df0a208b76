"""A norm's side of fusion: it applies the activation module that its output goes to.

Each call checks that all is still as `convert` found it, and otherwise runs unfused.
"""

import operator
import weakref
from dataclasses import dataclass, replace
from types import BuiltinFunctionType, FunctionType
from typing import Any

import torch
from torch import Tensor, nn

from .._core.call import Call, channels_of
from .._core.checks import Input
from .._core.packing import Tensors
from .._core.torch_private import call_is_only_forward, view_base
from .._routes.autograd import records_graph
from .._routes.choice import forward_route
from .._routes.invertibility import InvertibilityTests, is_capturing
from .._routes.normalize import normalize
from . import receipts
from .fused_activation import FusedActivation, set_fused

Path = tuple[str, ...]  # the names that lead from a module down to another
# A constant, or the names of the activation's parameters: one, or one for each part.
Slope = float | tuple[str, ...]

_OF_EVERY_MODULE = frozenset(vars(nn.Module()))
_SETTING_TYPES = frozenset({bool, int, float, str, FunctionType, BuiltinFunctionType})


class WeakModule:
    """A weak reference that follows its module into copies and pickles."""

    def __init__(self, module: nn.Module | None) -> None:
        self._reference = None if module is None else weakref.ref(module)

    def __call__(self) -> nn.Module | None:
        return None if self._reference is None else self._reference()

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self(),)


def configuration_of(activation: nn.Module) -> list[object] | None:
    """Its classes and settings, or None if a call of it would run hooks."""
    if not call_is_only_forward(activation):
        return None
    configuration: list[object] = [type(activation).__qualname__]
    for name, value in vars(activation).items():
        if type(value) in _SETTING_TYPES and name not in _OF_EVERY_MODULE:
            configuration.append((name, value))
    for child in activation._modules.values():
        if child is not None:
            if (of_child := configuration_of(child)) is None:
                return None
            configuration.append(of_child)
    return configuration


@dataclass(eq=False)
class Fusion:
    """Pickles hold these fields."""

    ancestor: WeakModule  # the nearest that holds both the norm and the activation
    norm_path: Path
    activation_path: Path
    configuration: list[object] | None
    slope: Slope
    channel_dim: int  # along which a learned one was seen to lie
    tests: InvertibilityTests | None  # if backward should work from the output

    def normalize(self, norm: nn.Module, call: Call) -> Input:
        activation = None if torch.compiler.is_compiling() else self._activation_of(norm)
        fused = None if activation is None else self._with_slope(call, activation)
        if activation is None or fused is None or forward_route(fused) != "direct":
            return normalize(call)
        if any(slope.untyped_storage().nbytes() == 0 for slope in fused.slope):  # FSDP freed it
            return normalize(call)
        fused.saves_output = self._may_save_output(fused)
        if len(fused.slope) == 2 and not fused.saves_output:  # there would be nothing to gain
            return normalize(call)
        output = normalize(fused)
        for part in output if isinstance(output, tuple) else (output,):
            receipts.issue(part, activation)
        return output

    def _may_save_output(self, call: Call) -> bool:
        tests = self.tests
        if (
            not tests
            or call.settings.inplace
            or not records_graph(call)
            or is_capturing(call.input[0])
        ):
            return False
        calls = [replace(call, slope=(slope,)) for slope in call.slope] or [call]
        answers = [tests.is_invertible((id(self), part), each) for part, each in enumerate(calls)]
        return all(answers)

    def find_activation(self) -> nn.Module | None:
        return _descendant(self.ancestor(), self.activation_path)

    def _activation_of(self, norm: nn.Module) -> nn.Module | None:
        ancestor = self.ancestor()
        activation = _descendant(ancestor, self.activation_path, without_hooks=True)
        if (
            isinstance(activation, FusedActivation)
            and _descendant(ancestor, self.norm_path, without_hooks=True) is norm
            and configuration_of(activation) == self.configuration
        ):
            return activation
        return None

    def _with_slope(self, call: Call, activation: nn.Module) -> Call | None:
        settings = call.settings
        # ReLU cannot work in place, and a receipt would cover more than a view.
        if settings.inplace and (
            self.slope == 0 or any(view_base(x) is not None for x in call.input)
        ):
            return None
        if not isinstance(self.slope, tuple):
            return replace(call, settings=replace(settings, negative_slope=self.slope))
        slopes = learned_slopes(activation, self.slope, channels_of(call.input, settings))
        for slope in slopes:
            if slope.device != call.input[0].device:  # it is offloaded until the activation's turn
                return None
            if slope.numel() > 1 and settings.channel_dim != self.channel_dim:
                return None
        return replace(call, slope=slopes)


def learned_slopes(activation: nn.Module, names: tuple[str, ...], channels: int) -> Tensors:
    """Vectors: one for both parts, or one for each."""
    found: list[Tensor] = [operator.attrgetter(name)(activation) for name in names]
    slopes = tuple(slope if slope.ndim == 1 else slope.reshape(-1) for slope in found)
    return slopes[0].chunk(2) if len(slopes) == 1 and len(slopes[0]) == 2 * channels else slopes


def _descendant(
    module: nn.Module | None, path: Path, without_hooks: bool = False
) -> nn.Module | None:
    """A hook on any module along the path could see the tensor between norm and activation."""
    for name in path:
        module = None if module is None else module._modules.get(name)
        if module is None or (without_hooks and not call_is_only_forward(module)):
            return None
    return module


def unfuse(model: nn.Module) -> None:
    for module in model.modules():
        set_fused(module, False)
        if isinstance(vars(module).get("_fusion"), Fusion):
            del module._fusion

"""Follows the output of each norm through a run of the example, to see who reads it."""

import contextlib
import gc
import weakref
from collections import defaultdict
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._python_dispatch import TorchDispatchMode

from .._core.call import Call, Settings
from .._core.checks import Input
from .._core.containers import map_tensors, tensors_in
from .._core.torch_private import version_of
from .._layers.base import ComplexNorm
from .._layers.fusable import FusableNorm
from .._routes.normalize import normalize
from .example import Example, on_spare_state, run_example


@dataclass(eq=False)
class Visit:
    """A call of a module that was handed a norm's output."""

    module: nn.Module
    arguments: tuple[Any, ...]  # with meta tensors
    parts: list[int | None]  # for each tensor among them, its index in the output


@dataclass(eq=False)
class Output:
    """Of one call of a norm."""

    settings: Settings
    training: bool
    device: torch.device
    tensors: list[Tensor]  # on the meta device
    # For each read, the calls under way that were handed the output, the outermost first.
    reads: list[list[Visit]] = field(default_factory=list)
    is_kept: bool = False  # by the model or in its result


def watch(model: nn.Module, example: Example) -> dict[nn.Module, list[Output]]:
    """The outputs of each norm, in training and in eval mode."""
    outputs: dict[nn.Module, list[Output]] = defaultdict(list)
    for training in (True, False):
        with on_spare_state(model, training):
            _Watcher(outputs, training).run(model, example)
    return outputs


@dataclass
class _Followed:
    tensor: "weakref.ref[Tensor]"
    output: Output
    part: int
    version: int | None


class _Watcher(TorchDispatchMode):
    def __init__(self, outputs: dict[nn.Module, list[Output]], training: bool) -> None:
        super().__init__()
        self.outputs, self.training = outputs, training
        self.followed: dict[int, _Followed] = {}
        self.stack: list[tuple[nn.Module, dict[Output, Visit]]] = []

    def run(self, model: nn.Module, example: Example) -> None:
        norms = [module for module in model.modules() if isinstance(module, ComplexNorm)]
        inner = {member for norm in norms for member in norm.modules() if member is not norm}
        with contextlib.ExitStack() as hooks:
            for module in model.modules():
                if module not in inner and not isinstance(module, torch.jit.ScriptModule):
                    # Inside the user's hooks, whose reads are not the module's.
                    hooks.enter_context(
                        module.register_forward_pre_hook(self.enter, with_kwargs=True)
                    )
                    hooks.enter_context(
                        module.register_forward_hook(self.leave, prepend=True, always_call=True)
                    )
                if isinstance(module, FusableNorm):
                    vars(module)["_fusion"] = self
            # The graph then holds aliases, and keeps no output alive.
            with self, torch.autograd.graph.saved_tensors_hooks(Tensor.detach, lambda x: x):
                result = run_example(model, example)
        gc.collect()
        for followed in self.followed.values():
            followed.output.is_kept |= followed.tensor() is not None
        del result

    def normalize(self, norm: nn.Module, call: Call) -> Input:
        """Norms call this in place of a fusion's."""
        result = normalize(call)
        tensors = tensors_in(result)
        output = Output(call.settings, self.training, tensors[0].device, list(map(_meta, tensors)))
        self.outputs[norm].append(output)
        for part, tensor in enumerate(tensors):
            self.follow(tensor, output, part)
        return result

    def follow(self, tensor: Tensor, output: Output, part: int) -> None:
        self.followed[id(tensor)] = _Followed(weakref.ref(tensor), output, part, version_of(tensor))

    def find(self, tensor: Tensor) -> _Followed | None:
        followed = self.followed.get(id(tensor))
        return followed if followed is not None and followed.tensor() is tensor else None

    def enter(self, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        values = (*args, *kwargs.values())
        found = list(map(self.find, tensors_in(values)))
        visits = {}
        for output in {followed.output for followed in found if followed}:
            parts = [f.part if f and f.output is output else None for f in found]
            visits[output] = Visit(module, map_tensors(values, _meta), parts)
        self.stack.append((module, visits))

    def leave(self, module: nn.Module, args: object, result: Any) -> None:
        if not (self.stack and self.stack[-1][0] is module):  # a hook before ours has raised
            return
        _, visits = self.stack.pop()
        # What has been overwritten is that module's result now, and no longer the norm's output.
        for key, followed in list(self.followed.items()):
            tensor = followed.tensor()
            if (
                followed.output in visits
                and tensor is not None
                and version_of(tensor) != followed.version
            ):
                del self.followed[key]

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        for tensor in tensors_in((args, kwargs)):
            if (followed := self.find(tensor)) is None:
                continue
            output = followed.output
            in_its_norm = self.stack and output in self.outputs.get(self.stack[-1][0], [])[-1:]
            if in_its_norm and func in _REARRANGING:  # into the style that the layer is called in
                self.follow(result, output, followed.part)
            else:
                output.reads.append(
                    [visits[output] for _, visits in self.stack if output in visits]
                )
        return result


_REARRANGING = (torch.ops.aten.permute.default, torch.ops.aten.view.default)


def _meta(tensor: Tensor) -> Tensor:
    if tensor.layout != torch.strided or tensor.is_nested:
        return torch.empty(0, device="meta")
    return torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device="meta")

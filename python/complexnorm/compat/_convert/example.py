"""Runs the user's example through a model, records each module's calls, and undoes every effect.

The model runs on its own objects and not on copies, so whatever refers to them, such as a hook's
closure or a view of a buffer, goes on working.
"""

import contextlib
import inspect
import operator
import random
import types
import warnings
from collections.abc import (
    Callable,
    Collection,
    Iterable,
    Iterator,
    Mapping,
    MutableSequence,
    Sequence,
)
from typing import Any

import numpy as np
import torch
from torch import Tensor, UntypedStorage, nn
from torch.utils._pytree import tree_map_only

from ..._core.collectives import GroupHandle
from ..._core.torch_private import base_of
from .calls import Call, Signature, by_position, signature_of

# Code, and the means of talking to other threads, are no state of a model.
_CODE = (type, types.ModuleType, types.FunctionType, types.MethodType)
_SERVICES = {"logging", "threading", "multiprocessing", "concurrent", "asyncio", "_io"}


class Snapshot(contextlib.ExitStack):
    """Restores on exit all that was added to it."""

    def add(self, *roots: object) -> None:
        """Add everything that can be reached from the roots through containers and attributes."""
        pending, seen = list(roots), {}
        while pending:
            value = pending.pop()
            is_service = type(value).__module__.partition(".")[0] in _SERVICES
            if id(value) not in seen and not (is_service or isinstance(value, _CODE)):
                seen[id(value)] = value
                pending += self._add_contents(value)
                pending += self._add_attributes(value)

    def _add_contents(self, value: object) -> Iterable[object]:
        """Add what the object itself holds, and return the objects among that."""
        if isinstance(value, Tensor):
            return self._add_tensor(value)
        if isinstance(value, UntypedStorage):
            if value.device.type != "meta":
                self.callback(_restore_storage, value, value.clone())
        elif isinstance(value, np.ndarray):
            if value.flags.writeable and not isinstance(value, np.memmap):
                self.callback(np.copyto, value, value.copy())
        elif isinstance(value, torch.Generator):
            self.callback(value.set_state, value.get_state())
        elif isinstance(value, np.random.RandomState):
            self.callback(value.set_state, value.get_state(legacy=False))
        elif isinstance(value, np.random.Generator):
            self.callback(setattr, value.bit_generator, "state", value.bit_generator.state)
        elif isinstance(value, random.Random):
            self.callback(value.setstate, value.getstate())
        elif isinstance(value, dict):
            return self._add_dict(value)
        elif isinstance(value, (MutableSequence, set)):
            self.callback(_refill, value, items := list(value))
            return items
        elif isinstance(value, (tuple, frozenset)):
            return value
        return ()

    def _add_dict(self, value: dict[Any, Any]) -> Iterable[object]:
        self.callback(_restore_dict, value, before := dict(value.items()))
        for key, item in before.items():
            # A history cannot be put back, and autograd refuses a tensor of inference mode.
            if isinstance(item, Tensor) and (not item.is_leaf or item.is_inference()):
                value[key] = spare(item)
        return before.values()

    def _add_tensor(self, tensor: Tensor) -> Iterable[object]:
        data = tensor.data
        is_plain = type(data) is Tensor and data.layout == torch.strided and not data.is_nested
        if not tensor.is_inference():
            self.enter_context(torch.autograd.grad_mode._unsafe_preserve_version_counter(tensor))
            if tensor.is_leaf:
                self.callback(_restore_leaf, tensor, tensor.grad, tensor.requires_grad)
                tensor.grad = None
            if is_plain:
                self.callback(_restore_data, tensor, data)
        return [data.untyped_storage()] if is_plain else ()

    def _add_attributes(self, value: object) -> Iterable[object]:
        slots = [
            slot
            for kind in type(value).__mro__
            if "__slots__" in vars(kind)
            for slot in vars(kind).values()
            if isinstance(slot, types.MemberDescriptorType)
        ]
        found: list[object] = []
        for slot in slots:
            with contextlib.suppress(AttributeError):  # it is empty
                found.append(item := slot.__get__(value))
                self.callback(slot.__set__, value, item)
        if not type(value).__dictoffset__:
            return found
        if isinstance(value, nn.Module):
            self.callback(setattr, value, "training", value.training)  # TorchScript's is in C++
            self._add_dict(vars(value))
            return [*found, *_parts_of(value)]
        return [*found, vars(value)]


def spare(tensor: Tensor) -> Tensor:
    """Copy a tensor without its history. The copy is a leaf only if the tensor is."""
    copy = tensor.detach().clone().requires_grad_(tensor.requires_grad)
    if isinstance(tensor, nn.Parameter):
        return nn.Parameter(copy, tensor.requires_grad)
    return copy if tensor.is_leaf else copy.clone()


def _parts_of(module: nn.Module) -> list[object]:
    """Leave out an object that the class omits from its copies, as Lightning does its trainer."""
    in_copies = vars(module)
    with contextlib.suppress(Exception):
        in_copies = dict(module.__getstate__())
    return [
        value
        for name, value in vars(module).items()
        if in_copies.get(name) is value or isinstance(value, Collection)
    ]


def _are_same(now: Collection[object], before: Collection[object]) -> bool:
    return len(now) == len(before) and all(map(operator.is_, now, before))


def _refill(container: MutableSequence[Any] | set[Any], items: list[Any]) -> None:
    if not _are_same(container, items):
        while container:  # an array has no `clear`
            container.pop()
        container.update(items) if isinstance(container, set) else container.extend(items)


def _restore_dict(value: dict[Any, Any], before: dict[Any, Any]) -> None:
    if not (_are_same(value.keys(), before) and _are_same(value.values(), before.values())):
        value.clear()
        for key, item in before.items():
            value[key] = item


def _restore_leaf(tensor: Tensor, grad: Tensor | None, requires_grad: bool) -> None:
    if not tensor.is_leaf:  # a write has given it a history
        base_of(tensor).detach_()
    elif tensor.requires_grad != requires_grad:
        tensor.requires_grad_(requires_grad)
    tensor.grad = grad


def _restore_data(tensor: Tensor, data: Tensor) -> None:
    """Undo `tensor.data = ...`, and a change of shape or strides."""
    was_moved = tensor.shape != data.shape or tensor.stride() != data.stride()
    if was_moved or tensor.untyped_storage() is not data.untyped_storage():
        tensor.data = data


def _restore_storage(storage: UntypedStorage, before: UntypedStorage) -> None:
    """Write only if need be, as the memory may be read-only or shared with other processes."""
    if storage.nbytes() != before.nbytes():
        storage.resize_(before.nbytes())
    now, then = (
        torch.empty(0, dtype=torch.uint8, device=s.device).set_(s) for s in (storage, before)
    )
    if not torch.equal(now, then):
        storage.copy_(before)


Example = tuple[Any, ...] | Mapping[str, Any] | Callable[[nn.Module], Any]
Run = Callable[[], Any]


def check_example(example: object) -> None:
    if not (isinstance(example, tuple | Mapping | None) or callable(example)):
        raise TypeError(
            "example must be a tuple of the model's arguments, a dict of its keyword arguments, or "
            f"a function that runs the model, got {type(example).__name__}"
        )


def calls_in(
    example: Example, model: nn.Module, modules: Sequence[nn.Module]
) -> dict[nn.Module, list[Call | None]]:
    """List each module's distinct calls, with None for one that no rule could take.

    The example runs in training mode and in eval mode, and has to work in only one of them.
    """
    found: dict[nn.Module, list[Call | None]] = {}

    def note(module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        names = list(inspect.signature(module.forward).parameters)
        taken = signature_of(*by_position(names, args, kwargs))
        call = Call(Signature(*taken[0]), tuple(taken[1].shape)) if taken else None
        if call not in found.setdefault(module, []):
            found[module].append(call)

    errors = []
    for training in (True, False):
        with _without_trace(model, example) as run:
            with contextlib.suppress(NotImplementedError):  # an exported child has just one mode
                model.train(training)
            for module in modules:  # the snapshot takes the hooks off again
                module.register_forward_pre_hook(note, with_kwargs=True)
            try:
                run()
            except Exception as error:
                errors.append(error)
    if len(errors) == 2:
        raise errors[0]
    errors.clear()  # a traceback refers to this frame, and the cycle would keep the model alive
    return found


@contextlib.contextmanager
def _without_trace(model: nn.Module, example: Example) -> Iterator[Run]:
    """Give a function that runs the example, and then undo what was done to the model meanwhile.

    The example's arguments and the global random generators are put back too.
    """
    tensors = [*model.parameters(), *model.buffers()]
    if any(map(nn.parameter.is_lazy, tensors)):
        raise ValueError("example needs a model whose lazy layers have run once")
    with (
        torch.random.fork_rng(devices={t.device for t in tensors if t.is_cuda}),
        torch.inference_mode(False),
        torch.enable_grad(),
        torch.compiler.set_stance("force_eager"),
        warnings.catch_warnings(),
        Snapshot() as snapshot,
    ):
        warnings.simplefilter("ignore")
        snapshot.callback(random.setstate, random.getstate())
        snapshot.callback(np.random.set_state, np.random.get_state(legacy=False))
        given = (
            example if isinstance(example, tuple) else (),
            dict(example) if isinstance(example, Mapping) else {},
        )
        args, kwargs = tree_map_only(Tensor, spare, given)
        snapshot.add(*model.modules(), *tensors, args, kwargs)
        for module in model.modules():
            for name, value in list(vars(module).items()):
                if isinstance(value, GroupHandle):  # other ranks may not be running the example
                    del vars(module)[name]
        yield lambda: example(model) if callable(example) else model(*args, **kwargs)

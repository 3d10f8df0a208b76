"""Puts back the state of a model, and of whatever it holds, after code has run on it.

The code sees the model's own objects and not copies of them, so whatever refers to them, such
as a hook's closure or a view of a buffer, goes on working.
"""

import contextlib
import operator
import random
import types
from collections.abc import Collection, Iterable, MutableSequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, UntypedStorage, nn

from ..._core.torch_private import base_of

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

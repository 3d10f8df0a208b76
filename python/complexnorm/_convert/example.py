"""Runs the user's example on a model without leaving a trace on it."""

import contextlib
import copy
import random
import warnings
from collections.abc import Callable, Collection, Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

Example = tuple[Any, ...] | Callable[[nn.Module], Any]
_Memo = dict[int, Any]  # deepcopy's: the copy of each object, by its id


def check_example(example: object) -> None:
    if not (isinstance(example, tuple) or callable(example)):
        raise TypeError(
            "example must be a tuple of the model's arguments, or a function that runs the model, "
            f"got {type(example).__name__}"
        )


@contextlib.contextmanager
def on_spare_state(model: nn.Module, example: Example) -> Iterator[Callable[[], Any]]:
    """Give a function that runs the example, on copies of its arguments and of all state.

    No gradient, version counter or container of the model is touched, and the global random
    generators are put back. The modules stay the same objects, as closures may refer to them.
    """
    tensors = [*model.parameters(), *model.buffers()]
    if any(map(nn.parameter.is_lazy, tensors)):
        raise ValueError("example needs a model whose lazy layers have run once")
    # TorchScript keeps its state where it cannot be swapped, so such a module is copied whole.
    modules = [m for m in model.modules() if not isinstance(m, torch.jit.ScriptModule)]
    memo: _Memo = {id(module): module for module in modules}
    with contextlib.ExitStack() as stack:
        stack.callback(random.setstate, random.getstate())
        stack.callback(np.random.set_state, np.random.get_state(legacy=False))
        stack.enter_context(torch.random.fork_rng(devices={t.device for t in tensors if t.is_cuda}))
        stack.enter_context(torch.inference_mode(False))
        stack.enter_context(torch.enable_grad())
        stack.enter_context(torch.compiler.set_stance("force_eager"))
        stack.enter_context(warnings.catch_warnings())
        warnings.simplefilter("ignore")
        with _CopyingAnyTensor():
            spares = [_spare_attributes(module, memo) for module in modules]
            arguments = () if callable(example) else _spare(example, memo)
        for module, spare in zip(modules, spares, strict=True):
            stack.callback(_set_attributes, module, dict(vars(module)))
            _set_attributes(module, spare)
        yield lambda: example(model) if callable(example) else model(*arguments)


def _set_attributes(module: nn.Module, attributes: dict[str, Any]) -> None:
    vars(module).clear()
    vars(module).update(attributes)


def _spare_attributes(module: nn.Module, memo: _Memo) -> dict[str, Any]:
    attributes = dict(vars(module))
    attributes.pop("_sync", None)  # the other ranks may not be running the example
    in_copies = attributes
    with contextlib.suppress(Exception):
        in_copies = dict(module.__getstate__())
    for name, value in attributes.items():
        # An object that the class leaves out of its copies, as Lightning does its trainer, is no
        # part of the model. A bare object is a sentinel, which is compared by identity.
        is_part = in_copies.get(name) is value and type(value) is not object
        if is_part or isinstance(value, Collection):
            attributes[name] = _spare(value, memo)
    return attributes


def _spare(value: Any, memo: _Memo) -> Any:
    """Copy as much of `value` as can be copied. A lock or an open file stays what it is."""
    known = len(memo)
    try:
        return copy.deepcopy(value, memo)
    except Exception:
        for unfinished in list(memo)[known:]:
            del memo[unfinished]
    if isinstance(value, dict):
        spare = copy.copy(value)
        spare.update({key: _spare(item, memo) for key, item in value.items()})
        return spare
    if type(value) in (tuple, list):
        return type(value)(_spare(item, memo) for item in value)
    return value


class _CopyingAnyTensor(TorchFunctionMode):
    """Lets deepcopy take a tensor that has a graph, and makes the copy safe to overwrite."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is not Tensor.__deepcopy__:
            return func(*args, **(kwargs or {}))
        spare = args[0].detach().clone()
        return spare.requires_grad_().clone() if args[0].requires_grad else spare

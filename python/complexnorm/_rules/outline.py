"""Describes a module and its arguments by all that a proof may have depended on, but for values."""

import re
from collections import deque
from collections.abc import Callable, Hashable, Iterable
from enum import Enum
from functools import partial
from logging import Logger
from types import BuiltinFunctionType, FunctionType, MethodType, ModuleType
from typing import Any

from torch import Tensor, nn

PROOF = "_complexnorm_proof"  # the attribute of a module that has a rule
OWN_CLASS = "_complexnorm_own_class"  # and that of its class

_PLAIN = (bool, int, float, complex, str, bytes, type(None))
# What torch and its wrappers keep on a module, which says nothing about the module's function.
_OF_TORCH = {*vars(nn.Module()), "_compiled_call_impl", "_former_parameters", PROOF}
_is_mark = re.compile(r"_(is|fsdp)_").match


def order_of(x: Tensor) -> tuple[int, ...]:
    """List the axes from the slowest in memory to the fastest."""
    axes = range(x.ndim)
    return tuple(axes if x.is_contiguous() else sorted(axes, key=x.stride, reverse=True))


def of_arguments(value: Any) -> Hashable:
    """Sizes are left out. Raises TypeError for anything but dense tensors and plain values."""
    kind = type(value)
    if kind in (Tensor, nn.Parameter) and not (value.is_nested or value.is_sparse):
        return str(value.dtype), order_of(value)
    if kind in (tuple, list):
        return kind.__name__, *map(of_arguments, value)
    if kind is dict:
        return "dict", *[(key, of_arguments(item)) for key, item in value.items()]
    if kind in _PLAIN:
        return repr(value)
    raise TypeError(f"it gets a {kind.__name__}, and a rule takes only tensors and plain values")


def attributes_of(module: nn.Module) -> dict[str, Any]:
    """Include the parameters, which a replica of DataParallel has as plain attributes."""
    plain = {k: v for k, v in vars(module).items() if k not in _OF_TORCH and not _is_mark(k)}
    return {**plain, **module._parameters, **module._buffers}


def of_module(module: nn.Module) -> list[Any]:
    """Give the classes, settings and shapes of the module and of all modules inside it."""
    return [
        (
            path,
            type(member).__qualname__,
            member.training == module.training,
            of_setting([_of_class(type(member)), attributes_of(member)], _shape_and_dtype),
        )
        for path, member in module.named_modules(remove_duplicate=False)
    ]


def _of_class(kind: type) -> dict[str, Any]:
    """Gather the forwards and the plain settings of the user's classes among its bases."""
    return {
        name: value
        for base in reversed(kind.__mro__[:-1])
        if not (base.__module__.startswith("torch.") or OWN_CLASS in vars(base))
        for name, value in vars(base).items()
        if name == "forward" or (type(value) in _PLAIN and not name.startswith("__"))
    }


def _shape_and_dtype(value: Any) -> Any:
    if not isinstance(value, Tensor):
        raise TypeError("its settings are nested too deeply to notice a change")
    return tuple(value.shape), str(value.dtype)


def of_setting(value: Any, of_rest: Callable[[Any], Any], depth: int = 7) -> Any:
    """Make a value that compares equal as long as the setting stays as it is.

    `of_rest` describes the tensors, and whatever lies below `depth`.
    """
    if type(value) in _PLAIN:
        return value
    if isinstance(value, Tensor) or depth == 0:
        return of_rest(value)
    if isinstance(value, dict):
        return {str(key): of_setting(item, of_rest, depth - 1) for key, item in value.items()}
    if not isinstance(value, (tuple, list, set, deque)):
        value = _pieces_of(value)
    return [of_setting(item, of_rest, depth - 1) for item in value]


def _pieces_of(value: Any) -> Iterable[Any]:
    if isinstance(value, partial):
        return value.func, value.args, value.keywords
    if isinstance(value, FunctionType):
        code, cells = value.__code__, [cell.cell_contents for cell in value.__closure__ or ()]
        read = *code.co_consts, *map(value.__globals__.get, code.co_names)
        constants = [constant for constant in read if type(constant) in _PLAIN]
        return code.co_code, *code.co_names, *constants, value.__defaults__, *cells
    if isinstance(value, (MethodType, BuiltinFunctionType)):
        return value.__qualname__, value.__self__
    if isinstance(value, (type, ModuleType, nn.Module)):
        return (getattr(value, "__name__", type(value).__name__),)
    if isinstance(value, (Enum, Logger)) or not hasattr(value, "__dict__"):
        return (repr(value),)
    return type(value).__qualname__, vars(value)

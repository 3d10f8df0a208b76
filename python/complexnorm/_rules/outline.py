"""Describes a module and its arguments by all that a proof may have depended on, but for values."""

import re
from collections import deque
from collections.abc import Callable, Hashable
from types import ModuleType
from typing import Any

from torch import Tensor, nn

PROOF = "_complexnorm_proof"  # the attribute of a module that has a rule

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
            of_setting(attributes_of(member), lambda t: (tuple(t.shape), str(t.dtype))),
        )
        for path, member in module.named_modules(remove_duplicate=False)
    ]


def of_setting(value: Any, of_tensor: Callable[[Tensor], Any], depth: int = 4) -> Any:
    """Make a value that compares equal as long as the setting stays as it is."""
    if type(value) in _PLAIN:
        return value
    if isinstance(value, Tensor):
        return of_tensor(value)
    if callable(value) or depth == 0:
        return getattr(value, "__qualname__", type(value).__qualname__)
    if isinstance(value, dict):
        return {str(key): of_setting(item, of_tensor, depth - 1) for key, item in value.items()}
    if isinstance(value, (tuple, list, set, deque)):
        return [of_setting(item, of_tensor, depth - 1) for item in value]
    if hasattr(value, "__dict__") and not isinstance(value, ModuleType):
        return of_setting(vars(value), of_tensor, depth - 1)
    return repr(value)

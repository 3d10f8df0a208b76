"""Tells the kinds of call apart that a module gets, and makes arguments of each kind."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from torch import Tensor, nn

from ..._core.checks import is_distributed
from .guard import is_plain

Sizes = tuple[int | None, ...]  # None for a free axis, which may have any size


class Signature(NamedTuple):
    """All about a call's arguments but the sizes, precision and values of its tensors."""

    box: str  # what holds the two parts, as in a Style; empty for a single tensor
    ndim: int
    is_complex: bool
    further: tuple[Any, ...] = ()  # plain arguments after those
    keywords: tuple[tuple[str, Any], ...] = ()


class Call(NamedTuple):
    signature: Signature
    sizes: Sizes


class PairObject:
    """Takes the place of cplxmodule's Cplx in a comparison."""

    def __init__(self, real: Any, imag: Any) -> None:
        self.real, self.imag = real, imag

    @property
    def shape(self) -> Any:
        return self.real.shape

    def dim(self) -> Any:
        return self.real.dim()


def is_cplx(kind: type) -> bool:
    return kind.__name__ == "Cplx" and kind.__module__ == "cplxmodule.cplx"


def signature_of(args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Any, Any] | None:
    """Return the signature as a plain tuple and the first tensor, or None if no rule takes them."""
    first = args[0] if args else None
    if len(args) == 1 and type(first) is Tensor and not (kwargs or first.is_nested):
        return ("", first.ndim, first.is_complex(), (), ()), first
    parts: Sequence[Any]
    if type(first) in (list, tuple) and len(args[0]) == 2:
        box, parts, further = type(first).__name__, args[0], args[1:]
    elif is_cplx(type(first)):
        box, parts, further = "object", (args[0].real, args[0].imag), args[1:]
    elif len(args) > 1 and isinstance(args[1], Tensor):
        box, parts, further = "arguments", args[:2], args[2:]
    else:
        box, parts, further = "", (first,), args[1:]
    x = parts[0]
    for part in parts:
        if not isinstance(part, Tensor) or part.is_nested:
            return None
        if type(part) not in (Tensor, nn.Parameter) and is_distributed(part):
            return None
        if part is not x and (part.shape != x.shape or part.dtype != x.dtype):
            return None
    for value in (*further, *kwargs.values()):
        if isinstance(value, list | tuple) or not is_plain(value):
            return None
    return (box, x.ndim, x.is_complex(), further, tuple(kwargs.items())), x


def arguments_for(signature: Signature, parts: Sequence[Tensor]) -> tuple[Any, ...]:
    """Put one tensor or two into the positional arguments of such a call."""
    if signature.box in ("", "arguments"):
        return (*parts, *signature.further)
    boxes: dict[str, Any] = {
        "list": list(parts),
        "tuple": tuple(parts),
        "object": PairObject(*parts),
    }
    return (boxes[signature.box], *signature.further)


def map_parts(function: Callable[[Any], Any], value: Any, kind: type = Tensor) -> Any:
    """Apply a function to each tensor in a module's arguments or output."""
    if issubclass(type(value), kind):
        return function(value)
    if type(value) in (tuple, list):
        return type(value)([map_parts(function, item, kind) for item in value])
    if type(value) is PairObject or is_cplx(type(value)):
        return type(value)(*map_parts(function, (value.real, value.imag), kind))
    return value


def by_position(names: Sequence[str], args: Any, kwargs: dict[str, Any]) -> tuple[Any, Any]:
    """Move keyword arguments to their positions, as far as that leaves no gap."""
    kwargs = dict(kwargs)
    for name in names[len(args) :]:
        if name not in kwargs:
            break
        args = (*args, kwargs.pop(name))
    return args, kwargs

"""Notes what a forward and its rule read, and tells later whether any of that has changed."""

import copy
import inspect
import sys
from collections.abc import Callable
from dataclasses import dataclass, field
from numbers import Number
from types import BuiltinMethodType, CellType, FunctionType, MethodType
from typing import Any

from torch import Size, Tensor, nn

from ..._core.torch_private import call_is_only_forward
from .._drop_ins.library_norm import Path, member_at

MISSING: Any = object()
# While `update_bn` sets this attribute, a momentum of None is ours to interpret.
AVERAGES = "_complexnorm_averages"
_REAL = (float, int)
_RANGES, _POSITIVE = {"momentum": (0.0, 1.0)}, (sys.float_info.min, sys.float_info.max)


def is_plain(value: Any) -> bool:
    """Tell whether it is a number, a string, None, or a tuple or list of those."""
    if type(value) in (tuple, list, Size):
        return all(map(is_plain, value))
    return value is None or type(value) is str or isinstance(value, Number)


def _kept(value: Any) -> Any:
    return copy.deepcopy(value) if type(value) in (tuple, list) and is_plain(value) else value


def _are_equal(now: Any, then: Any) -> bool:
    if type(now) is not type(then):
        return False
    # Each read of a bound method makes a new object.
    has_value = is_plain(now) or isinstance(now, (MethodType, BuiltinMethodType))
    return has_value and bool(now == then)


@dataclass(slots=True)
class MemberReads:
    """What was read of the module, or of one inside it."""

    kind: type
    is_stateful: bool
    is_called: bool = False
    training: bool | None = None
    children: list[str] | None = None  # if it was iterated over
    methods: dict[str, Any] = field(default_factory=dict)  # and properties
    settings: dict[str, Any] = field(default_factory=dict)
    live: list[tuple[str, float, float]] = field(default_factory=list)  # with their ranges
    tensors: dict[str, tuple[Size, bool]] = field(default_factory=dict)  # shape, and is it complex


class Guard:
    """A *live* setting, such as eps, may take any valid value. Everything else must stay."""

    def __init__(self, live: tuple[str, ...]) -> None:
        self.live = live
        self.members: dict[Path, MemberReads] = {}
        self.attributes: dict[tuple[int, str], tuple[Any, str, Any]] = {}
        self.globals: dict[tuple[int, str], tuple[dict[str, Any], str, Any]] = {}
        self.cells: dict[int, tuple[Callable[[], Any], str, Any]] = {}

    def note_member(self, module: nn.Module, path: Path) -> MemberReads:
        is_stateful = any(buffer is not None for buffer in module._buffers.values())
        return self.members.setdefault(path, MemberReads(type(module), is_stateful))

    def note(self, module: nn.Module, path: Path, name: str) -> Any:
        """Note and return an attribute of a member. A method is returned unbound."""
        reads, value = self.note_member(module, path), inspect.getattr_static(module, name, MISSING)
        if isinstance(value, FunctionType | property) and name not in vars(module):
            reads.methods[name] = value
            return value
        value = getattr(module, name, MISSING)
        if isinstance(value, nn.Module) and name in module._modules:
            self.note_member(value, (*path, name))
        elif isinstance(value, Tensor):
            reads.tensors[name] = value.shape, value.is_complex()
        elif name == "training":
            reads.training = value
        elif name in self.live and isinstance(value, float):
            reads.live = sorted({*reads.live, (name, *_RANGES.get(name, _POSITIVE))})
        else:
            reads.settings[name] = _kept(value)
        return value

    def note_attribute(self, owner: object, name: str) -> Any:
        value = getattr(owner, name, MISSING)
        self.attributes[id(owner), name] = owner, name, _kept(value)
        return value

    def note_global(self, scope: dict[str, Any], name: str) -> Any:
        value = scope.get(name, MISSING)
        self.globals[id(scope), name] = scope, name, _kept(value)
        return value

    def note_cell(self, cell: CellType, name: str) -> Any:
        # torch.compile fails on a cell that it sees as an object, but not on a closure over it.
        read = FunctionType((lambda: cell).__code__, globals(), closure=(cell,))
        self.cells[id(cell)] = read, name, _kept(read())
        return read()

    def change(self, root: nn.Module, in_any_mode: bool = False) -> str | None:
        """Name something that is not as it was read, or return None."""
        live: dict[str, Any] = {}
        stateful: list[nn.Module] = []
        for path, reads in self.members.items():
            module = member_at(root, path) if path else root
            # The root's class is left out, since tools such as FSDP replace it with a subclass.
            if path and type(module) is not reads.kind:
                return f"its {'.'.join(path)} is of another class"
            if reads.training is (not module.training) and not in_any_mode:
                return "the modules inside it are in different modes"
            if reads.is_called and not call_is_only_forward(module):
                return f"its {'.'.join(path)} has hooks (maybe global ones), or another forward"
            if reads.is_stateful:
                if module in stateful:
                    return f"its {'.'.join(path)} is used under two names"
                stateful.append(module)
            if changed := _changed_attribute(module, reads):
                return f"its {'.'.join((*path, changed))} has changed"
            for name, low, high in reads.live:
                now = getattr(module, name, MISSING)
                is_valid = isinstance(now, _REAL) and low <= now <= high
                if not (is_valid or (now is None and AVERAGES in vars(root))):
                    return f"its {'.'.join((*path, name))} is no number that our kernels take"
                if live.setdefault(name, now) != now:
                    return f"the modules inside it differ in their {name}"
        return self._change_outside()

    def _change_outside(self) -> str | None:
        for owner, name, then in self.attributes.values():
            if (now := getattr(owner, name, MISSING)) is not then and not _are_equal(now, then):
                return f"{getattr(owner, '__name__', type(owner).__name__)}.{name} has changed"
        for scope, name, then in self.globals.values():
            if (now := scope.get(name, MISSING)) is not then and not _are_equal(now, then):
                return f"the global {name} has changed"
        for read, name, then in self.cells.values():
            if (now := read()) is not then and not _are_equal(now, then):
                return f"the variable {name} has changed"
        return None


def _changed_attribute(module: nn.Module, reads: MemberReads) -> str | None:
    for name, then in reads.settings.items():
        if (now := getattr(module, name, MISSING)) is not then and not _are_equal(now, then):
            return name
    for name, then in reads.methods.items():
        if getattr(type(module), name, None) is not then or name in module.__dict__:
            return name
    # getattr is ten times slower.
    registered = {**module._parameters, **module._buffers} if reads.tensors else {}
    for name, (shape, is_complex) in reads.tensors.items():
        now = registered.get(name)
        if now is None and not isinstance(now := getattr(module, name, None), Tensor):
            return name
        if now.shape != shape or now.is_complex() is not is_complex:
            return name
    if reads.children is not None and list(module._modules) != reads.children:
        return "list of modules"
    return None

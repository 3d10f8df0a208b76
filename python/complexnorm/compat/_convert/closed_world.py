"""Runs a forward's own code on stand-ins, notes all that it reads, and refuses all else.

The listed operations make a smooth function that means the same at every free size. Two such
functions that agree at a few generic points agree everywhere.
"""

import builtins
import copy
import dis
import functools
import inspect
import itertools
import math
import operator
from argparse import Namespace
from collections.abc import Callable, Iterable, Sequence
from functools import lru_cache, partial
from types import CellType, CodeType, FunctionType, ModuleType, SimpleNamespace
from typing import Any, NamedTuple, NoReturn

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves

from ..._core.checks import tensors_in
from .._drop_ins.library_norm import Path
from .calls import PairObject, is_cplx, map_parts
from .guard import MISSING, Guard, is_plain
from .stand_ins import (
    FunctionStandIn,
    ModuleStandIn,
    NamespaceStandIn,
    NumberStandIn,
    StandIn,
    TensorStandIn,
    real,
)


def _names(text: str) -> set[str]:
    return set(text.split())


# These may be given any number, even one that is computed from sizes, counts or live settings.
ARITHMETIC = _names("""
    add sub mul div truediv true_divide neg pow square sqrt rsqrt reciprocal lerp addcmul addcdiv
    add_ sub_ mul_ div_ lerp_ tensor batch_norm layer_norm group_norm instance_norm
""")
# These may be given free sizes.
SHAPING = _names("view reshape unflatten expand tile repeat zeros ones full")
CREATORS = _names("eye zeros ones full tensor")
CASTS = _names("to type type_as float")
# These are not smooth at 0, so a forward that uses one is also compared on zeros.
POLAR = _names("abs sgn angle norm vector_norm")
_OTHERS = _names("""
    mean sum var std var_mean matmul bmm mm einsum det sin cos exp polar
    real imag conj complex view_as_real view_as_complex clone copy_ detach data contiguous
    view_as reshape_as expand_as flatten unsqueeze transpose permute movedim t T mT
    stack diag_embed zeros_like ones_like
""")
# These must not cut or join a free axis. The number is the position of their argument `dim`.
_CUTS = {
    **dict.fromkeys(("chunk", "split", "tensor_split"), 2),
    **dict.fromkeys(("unbind", "select", "narrow", "cat", "squeeze"), 1),
}
CUTS = {*_CUTS, "index", "diagonal"}

# These are in pieces, or flat to all digits far from 0. Probes must reach every piece.
_BENT_AT_ZERO = _names("relu leaky_relu elu celu selu")
_CLAMPS = _names("clamp clamp_min")
_SATURATING = _names("tanh sigmoid gelu silu mish softplus")
ACTIVATIONS = _BENT_AT_ZERO | _CLAMPS | _SATURATING

ALLOWED = ARITHMETIC | SHAPING | CREATORS | CASTS | POLAR | _OTHERS | CUTS | ACTIVATIONS


@functools.cache
def functions() -> dict[int, str]:
    """Name torch's operations by their ids, allowed or not. Other functions are looked into."""
    found = {id(math.sqrt): "sqrt", id(np.sqrt): "sqrt"}
    for home in (torch, F, torch.linalg, torch.fft, torch.special):
        for name, value in vars(home).items():
            scope = getattr(value, "__globals__", {}) if inspect.isfunction(value) else {}
            is_torchs = scope.get("__name__", "").startswith("torch.")  # and not a patch
            is_known = name in ALLOWED or (home is F and name != "normalize")
            if inspect.isbuiltin(value) or (is_torchs and is_known):
                found[id(value)] = name
    return found


def sizes_cut_by(name: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Iterable[int]:
    """Give the sizes of the axes along which one of CUTS cuts, joins or squeezes."""
    if name == "index":
        return _sizes_indexed(args[0].shape, args[1])
    shapes = [x.shape for x in args[0]] if name == "cat" else [args[0].shape]
    axes: Iterable[int]
    if name == "diagonal":
        axes = range(len(shapes[0])) if args[1:] else (kwargs.get("dim1", 0), kwargs.get("dim2", 1))
    else:
        default = range(len(shapes[0])) if name == "squeeze" else 0
        given = (*args[_CUTS[name] :], kwargs.get("dim", kwargs.get("axis", default)))[0]
        axes = [given] if isinstance(given, int) else given
    return [shape[axis] for shape in shapes for axis in axes]


def _sizes_indexed(shape: torch.Size, index: Any) -> Iterable[int]:
    items = [item for item in (index if type(index) is tuple else (index,)) if item is not None]
    if not all(type(item) in (int, slice, type(...)) for item in items):
        raise TypeError("it indexes by a tensor or a list")
    if ... in items:
        at = items.index(...)
        items[at : at + 1] = [slice(None)] * (len(shape) - len(items) + 1)
    return [size for size, item in zip(shape, items, strict=False) if item != slice(None)]


def pieces_reached(
    name: str, args: tuple[Any, ...], kwargs: dict[str, Any], floor: float
) -> list[bool]:
    """Say for each piece of an operation whether a value lies in it. A smooth one has no pieces.

    A clamp from below up to `floor` counts as smooth: the rule deliberately does without it.
    """
    x = args[0] if args else kwargs.get("input")
    if not isinstance(x, Tensor):
        return []
    pieces = []
    if name in _SATURATING or name == "exp":
        pieces = [x.abs() < 4]
    elif name in _BENT_AT_ZERO or (name in ("abs", "sgn", "angle") and not x.is_complex()):
        pieces = [x < 0, x > 0]
    elif name in _CLAMPS:
        low, high, *_ = (*args[1:], None, None)
        low, high = kwargs.get("min", low), kwargs.get("max", high)
        if not (high is None and isinstance(low, float) and 0 < low <= floor):
            pieces = [x < low] if low is not None else []
            pieces += [x > high] if high is not None else []
            pieces.append(~torch.stack(pieces).any(0))
    return [bool(piece.any()) for piece in pieces]


# They touch a stand-in only through its own methods.
_HARMLESS_BUILTINS = (range, reversed, list, tuple, set, sorted, enumerate, zip, map, slice, bool)
_HARMLESS = {
    *map(id, (*_HARMLESS_BUILTINS, min, max, sum, abs, all, any, getattr, hasattr, setattr))
}
# Probes run in float64, so a cast to single precision becomes one to double.
_WIDE = {torch.float32: torch.float64, torch.complex64: torch.complex128}
# A call of the wrong kind may broadcast to the square of the channels, which would take seconds.
_MOST_GROWTH = 16


class Refusal(BaseException):
    """Why a module is left alone. No `except Exception` on the way can swallow it."""


class Step(NamedTuple):
    """An operation that a forward ran, without its first argument."""

    function: Callable[..., Any]
    args: tuple[Any, ...]
    kwargs: dict[str, Any]


class ClosedWorld:
    """Serves all runs of one forward on one kind of call, in one mode.

    With `is_vouched` any operation is allowed, but Python still cannot look at its result.
    """

    def __init__(self, guard: Guard, is_vouched: bool = False, floor: float = 0.0) -> None:
        self.guard, self._is_vouched, self._floor = guard, is_vouched, floor
        self.widens = True  # whether single precision means double, as in the comparison
        self.steps: list[tuple[str, Step]] = []  # of the last run
        self.pieces: dict[tuple[int, str], list[bool]] = {}  # reached in any run, for each step

    def run(self, module: nn.Module, args: Any, kwargs: Any, primes: Sequence[int]) -> Any:
        """Run the forward of the module's class. A size is free if one of `primes` divides it."""
        self._module, self._primes, self.steps = module, primes, []
        self._sizes: dict[int, NumberStandIn] = {}
        self._unwritten: list[tuple[str, Callable[[], bool]]] = []
        self._most_values = _MOST_GROWTH * tensors_in(args)[0].numel()
        forward = self.read_attribute(type(module), "forward")
        output = forward(self._member(module, ()), *map_parts(self._wrap, args), **kwargs)
        for name, is_unwritten in self._unwritten:
            if not is_unwritten():
                self.refuse(f"it writes to {name}")
        return map_parts(real, output, TensorStandIn)

    def refuse(self, reason: str) -> NoReturn:
        raise Refusal(reason)

    # What the code can reach.

    def hand(self, value: Any, name: str) -> Any:
        """Give the code a value that it has read, or its stand-in. There is no other way in."""
        if is_plain(value):
            handed = copy.deepcopy(value)
            if isinstance(value, list | tuple):
                self._unwritten.append((name, lambda: is_plain(handed) and handed == value))
            return handed
        if id(value) in _HARMLESS or (isinstance(value, type) and issubclass(value, Exception)):
            return value
        if value is torch.no_grad or type(getattr(value, "__self__", None)) is torch.no_grad:
            return torch.no_grad  # the second is what its decorator holds
        if isinstance(value, type) and is_cplx(value):
            return PairObject
        if isinstance(value, torch.dtype):
            if value not in _WIDE and not self._is_vouched:
                self.refuse(f"it uses {value}")
            return StandIn(self, _WIDE.get(value, value) if self.widens else value, "a dtype")
        if (call := self._replacement(value, name)) is not None:
            return FunctionStandIn(self, value, call)
        if isinstance(value, type | ModuleType) or type(value) in (SimpleNamespace, Namespace):
            return NamespaceStandIn(self, value, name)
        self.refuse(f"it uses {name}, which is a {type(value).__name__}")

    def _replacement(self, function: Any, name: str) -> Callable[..., Any] | None:
        if function is len:
            return lambda x: x.size(0) if type(x) is TensorStandIn else len(x)
        if function is float or function is int:
            return partial(self._as_number, function)
        if function is type:
            return lambda value: NamespaceStandIn(self, self._class_of(value), "a class")
        if function is isinstance:
            return self._isinstance
        if function is nn.Module.__getattr__:
            return partial(self.read_member, is_torchs_lookup=True)
        if name.startswith("has_torch_function") and inspect.isbuiltin(function):
            return lambda *_: False
        if (known := functions().get(id(function))) is not None:
            return partial(self.operate, known, function)
        owner = getattr(function, "__self__", None)
        if isinstance(owner, type) and issubclass(owner, torch.autograd.Function):
            return partial(self._apply_function, owner)
        return partial(self._run_function, function) if type(function) is FunctionType else None

    def _as_number(self, kind: type, x: Any) -> Any:
        if type(x) not in (TensorStandIn, NumberStandIn):
            return kind(x)
        number = x.item() if type(x) is TensorStandIn else x
        if kind is int and not isinstance(real(number), int):
            self.refuse(f"it rounds {number.cn_what}")
        return number

    def _class_of(self, value: Any) -> type:
        if type(value) is NumberStandIn or real(value) is self._module:
            self.refuse("its Python code depends on a class that may change")
        return type(real(value))

    def _isinstance(self, value: Any, kinds: Any) -> bool:
        kind = self._class_of(value)
        for other in tree_leaves(real(kinds)):
            if issubclass(kind, Tensor) and issubclass(other, Tensor) and other is not Tensor:
                self.refuse("its Python code depends on a class that may change")
        return issubclass(kind, real(kinds))

    def _apply_function(self, kind: Any, *args: Any) -> Any:
        """Apply a custom autograd Function. Its forward runs here too, so that its reads count."""
        output = self.operate(f"the autograd Function {kind.__name__}", kind.apply, *args)
        has_context = kind.setup_context is torch.autograd.Function.setup_context
        with torch.no_grad():
            self.read_attribute(kind, "forward")(*[_Context()] * has_context, *args)
        return output

    def read_attribute(self, owner: object, name: str) -> Any:
        value = self.guard.note_attribute(owner, name)
        if value is MISSING:
            raise AttributeError(name)
        return self.hand(value, name)

    def _member(self, module: nn.Module, path: Path) -> ModuleStandIn:
        for name in ("__call__", "__getattribute__", "__setattr__"):
            if getattr(type(module), name) is not getattr(nn.Module, name):
                self.refuse(f"the class {type(module).__name__} has its own {name}")
        self.guard.note_member(module, path)
        return ModuleStandIn(self, module, path)

    def read_member(self, member: ModuleStandIn, name: str, is_torchs_lookup: bool = False) -> Any:
        module, path = member.cn_value, member.cn_path
        found = inspect.getattr_static(module, name, MISSING)
        has_own_lookup = type(module).__getattr__ is not nn.Module.__getattr__
        if found is MISSING and has_own_lookup and not is_torchs_lookup:
            return self.read_attribute(type(module), "__getattr__")(member, name)
        is_of_class = found is not MISSING and name not in vars(module)
        is_method = is_of_class and type(found) in (FunctionType, property)
        if (
            is_of_class
            and hasattr(found, "__get__")
            and not (is_method or type(found) is staticmethod)
        ):
            self.refuse(f"it uses self.{name}, which is a {type(found).__name__}")

        value = self.guard.note(module, path, name)
        if value is MISSING:
            raise AttributeError(name)
        if is_method and type(value) is property:
            return self.hand(value.fget, name)(member)
        if is_method:
            return FunctionStandIn(self, value, partial(self.hand(value, name), member))
        if name in module._modules and value is not None:
            return self._member(value, (*path, name))
        if name in self.guard.live and isinstance(value, float):
            return NumberStandIn(self, value, f"the value of {name}")
        return self._wrap(value) if isinstance(value, Tensor) else self.hand(value, f"self.{name}")

    def _run_function(self, function: FunctionType, /, *args: Any, **kwargs: Any) -> Any:
        """Run the same code, with globals, a closure and defaults that come through `hand`."""
        code = self.guard.note_attribute(function, "__code__")
        if reason := _objection_to(code):
            self.refuse(f"its {function.__name__} {reason}")
        cells = {}
        for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
            value = cell.cell_contents if name == "__class__" else self.guard.note_cell(cell, name)
            cells[name] = CellType(handed := self.hand(value, name))
            self._unwritten.append((name, partial(_holds, cells[name], handed)))

        def super_(*given: Any) -> Any:
            return _Super(self, *(given or (cells["__class__"].cell_contents, args[0])))

        scope = _Globals(self, function.__globals__, super_)
        twin = FunctionType(code, scope, closure=tuple(cells.values()))
        if function.__defaults__:
            defaults = self.guard.note_attribute(function, "__defaults__")
            twin.__defaults__ = tuple(self.hand(value, "a default") for value in defaults)
        if keywords := function.__kwdefaults__:
            noted = {name: self.guard.note_global(keywords, name) for name in keywords}
            twin.__kwdefaults__ = {name: self.hand(value, name) for name, value in noted.items()}
        return twin(*args, **kwargs)

    # What the code can do.

    def is_size(self, number: NumberStandIn) -> bool:
        return self._sizes.get(number.cn_value) is number

    def size(self, size: int) -> Any:
        """Return a fixed size as it is, and for a free one its stand-in."""
        if not any(size % prime == 0 for prime in self._primes):
            return size
        return self._sizes.setdefault(size, NumberStandIn(self, size, "the size of an axis"))

    def _wrap(self, value: Tensor) -> TensorStandIn:
        return TensorStandIn(self, value, "a tensor's values")

    def operate(self, name: str, function: Any, /, *given: Any, **named: Any) -> Any:
        """Run one operation on the real tensors, if it means the same at every size and value."""
        numbers = [leaf for leaf in tree_leaves((given, named)) if type(leaf) is NumberStandIn]
        are_sizes = all(map(self.is_size, numbers))
        args, kwargs = real(given), {key: real(value) for key, value in named.items()}
        if name == "isnan" and any(args[0] is buffer for buffer in self._module.buffers()):
            return SimpleNamespace(any=lambda: False)  # our running statistics never turn NaN
        if not self._is_vouched:
            may_take_numbers = name in ARITHMETIC or (are_sizes and name in SHAPING)
            if numbers and not may_take_numbers:
                self.refuse(f"its {name} depends on {numbers[0].cn_what}")
            self._check(name, args, kwargs)
        if self.widens and name == "float":
            function = Tensor.double
        if self.widens and name in CREATORS:
            kwargs.setdefault("dtype", torch.float64)
        result = function(*args, **kwargs)
        if isinstance(result, Tensor) and result.numel() > self._most_values:
            raise ValueError(f"its {name} broadcasts to the shape {tuple(result.shape)}")
        self.steps.append((name, Step(function, args[1:], kwargs)))

        if isinstance(result, int | float | complex) and name in ARITHMETIC:
            if numbers and name == "mul" and are_sizes and type(result) is int and result > 0:
                return self.size(result)  # a multiple of a size is a size
            return NumberStandIn(self, result, numbers[0].cn_what) if numbers else result
        if function is not operator.setitem and not all(map(torch.is_tensor, tree_leaves(result))):
            self.refuse(f"its Python code depends on {name}")
        return map_parts(self._wrap, tuple(result) if isinstance(result, tuple) else result)

    def _check(self, name: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        if name not in ALLOWED:
            self.refuse(f"it uses {name}")
        texts = [value for value in (*args, *kwargs.values()) if isinstance(value, str | type)]
        if texts and (name in CASTS or "rounding_mode" in kwargs):
            self.refuse(f"it gives {texts[0]!r} to {name}")
        cut = sizes_cut_by(name, args, kwargs) if name in CUTS else ()
        if any(type(self.size(size)) is NumberStandIn for size in cut):
            self.refuse(f"its {name} depends on the size of an axis")
        if reached := pieces_reached(name, args, kwargs, self._floor):
            before = self.pieces.get(step := (len(self.steps), name), reached)
            self.pieces[step] = list(map(operator.or_, before, reached))


class _Globals(dict[str, Any]):
    """Python asks `__missing__` for every global and builtin that the code reads."""

    def __init__(self, world: ClosedWorld, scope: dict[str, Any], super_: Any) -> None:
        super().__init__(__builtins__={}, super=super_)
        self._world, self._scope = world, scope

    def __missing__(self, name: str) -> Any:
        value = self._world.guard.note_global(self._scope, name)
        return self._world.hand(getattr(builtins, name) if value is MISSING else value, name)


class _Super:
    """What `super(kind, member)` gives. Only methods can be read from it."""

    def __init__(self, world: ClosedWorld, kind: NamespaceStandIn, member: ModuleStandIn) -> None:
        self.cn_arguments = world, real(kind), member

    def __getattribute__(self, name: str) -> Any:
        world, kind, member = object.__getattribute__(self, "cn_arguments")
        order = type(real(member)).__mro__
        for base in order[order.index(kind) + 1 :]:
            world.guard.note_attribute(base, name)
            if type(vars(base).get(name)) is FunctionType:
                return partial(world.hand(vars(base)[name], name), member)
        world.refuse(f"it uses super().{name}")


class _Context:
    """Takes whatever an autograd Function keeps for its backward."""

    def __getattr__(self, name: str) -> Any:
        return lambda *_: None


def _holds(cell: CellType, value: Any) -> bool:
    return cell.cell_contents is value


@lru_cache(256)
def _objection_to(code: CodeType) -> str | None:
    """Find what gets round the stand-ins, in the code and in the functions that it defines."""
    steps = [step for step in dis.get_instructions(code) if step.opname != "EXTENDED_ARG"]
    for before, step in itertools.pairwise(steps):
        if step.opname == "IS_OP" and ("CONST" not in before.opname or step.is_jump_target):
            return "compares objects with `is`"
        # The first is Python 3.10's. A `with` has a handler too, but no_grad swallows nothing.
        is_handler = before.opname == "PUSH_EXC_INFO" and step.opname != "WITH_EXCEPT_START"
        if "SETUP_FINALLY" in (before.opname, step.opname) or is_handler:
            return "has a `try` statement"
        if step.opname in ("STORE_GLOBAL", "DELETE_GLOBAL", "IMPORT_NAME"):
            return "imports something, or writes to a global"
    inner = (_objection_to(each) for each in code.co_consts if isinstance(each, CodeType))
    return next(filter(None, inner), None)

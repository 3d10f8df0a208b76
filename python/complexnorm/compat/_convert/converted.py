"""Gives a module a subclass of its class, whose forward runs the rule wherever the guard holds."""

import contextlib
import functools
import inspect
import pkgutil
import warnings
from collections.abc import Callable, Sequence
from types import FunctionType
from typing import Any

import torch
from torch import nn
from torch.compiler import is_compiling

from ..._core.torch_private import is_stored, is_traced, under_func_transform
from ..._layers.activation import activation_of, check_option
from ..._layers.base import ComplexNorm, find_proxy, record_call
from ..._layers.running import PoolsOverBatch
from .._drop_ins.library_norm import NO_OPTIONS, LibraryNorm, Options
from .calls import Call, Signature, by_position, signature_of
from .find import Finder, Match
from .guesses import HALF_DTYPES

_OPTIONS = ("activation", "inplace", "use_global_stats", "_sync")
_OF_BOTH_PARTS = ("eps", "momentum")


class Conversion:
    """How some modules of one class were converted. Their subclass holds it, and they do not."""

    def __init__(
        self,
        own_class: Any,
        found: Match | str,
        examples: Sequence[Call],
        own_rule: Callable[..., Any] | None,
        ours: frozenset[str],
    ) -> None:
        """`ours` are the attributes that users may assign to ask something of us."""
        self.own_class, self.found, self.ours = own_class, found, ours
        self.examples, self.own_rule = examples, own_rule
        self.norm: LibraryNorm | None = found.rule.norm if isinstance(found, Match) else None
        self.finder: Finder | None = None  # until a module from a pickle has been compared again
        self._parameter_names = list(inspect.signature(own_class.forward).parameters)[1:]
        self._warned_of: set[str] = set()
        self.subclass = _subclass_for(self)

    def __deepcopy__(self, memo: object) -> "Conversion":
        return self

    def __reduce__(self) -> tuple[Any, ...]:
        """A pickle holds no comparison, since the code may have changed when it is opened."""
        rule = self.own_rule
        name = f"{getattr(rule, '__module__', '')}:{getattr(rule, '__qualname__', '')}"
        examples = [(tuple(signature), sizes) for signature, sizes in self.examples]
        rule_name = name if _rule_named(name) is rule else ""
        return open_conversion, (self.own_class, examples, rule_name, sorted(self.ours))

    def options(self, module: nn.Module) -> Options:
        own, ours = vars(module), self.ours
        # The compiler of torch 2.11 cannot go through a module's attributes.
        has_none = not torch.compiler.is_compiling() and ours.isdisjoint(own)
        if has_none and "activation" not in module._modules:
            return NO_OPTIONS
        return Options(
            activation=activation_of(module) if "activation" in ours else None,
            inplace="inplace" in ours and own.get("inplace", False),
            use_global_stats="use_global_stats" in ours and own.get("use_global_stats", False),
            sync=own.get("_sync") if "_sync" in ours else None,
        )

    def call(self, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if kwargs:
            args, kwargs = by_position(self._parameter_names, args, kwargs)
        if is_traced() and self._prefers_own_forward(module) and not self.obstacle(module):
            return self._own_forward(module, args, kwargs)
        found, call = self.found, signature_of(args, kwargs)
        if call is None and args and (proxy := find_proxy(args[0])) is not None:
            if self.norm is None or kwargs:
                return self._own_forward(module, args, kwargs)
            return record_call(module, proxy, *args, alias="_complexnorm_forward")
        if isinstance(found, str):
            return self._miss(module, args, kwargs, found)
        if call is None:
            return self._miss(module, args, kwargs, "no rule takes such arguments")
        signature, x = call
        case = found.case_for(module, signature, x)
        if isinstance(case, str):
            return self._miss(module, args, kwargs, case)
        if (dtype := case.habits.output_dtype(module, x.dtype)) is None:
            return self._miss(module, args, kwargs, f"it was not compared on {x.dtype} input")
        if self.norm is not None and (options := self.options(module)) is not NO_OPTIONS:
            kwargs = {"options": options}
            if options.inplace:
                return found.rule.compute(module, *args, **kwargs)
        output = found.rule.compute(module, *case.habits.before_rule(args, x, dtype), **kwargs)
        return case.habits.after_rule(output, x, dtype)

    def _prefers_own_forward(self, module: nn.Module) -> bool:
        """Tools that transform or store a graph know torch's operations, and not always ours."""
        if self.norm is None:
            return True
        if self.norm.parts:
            return under_func_transform() or is_stored()
        return under_func_transform() and module.training  # our update cannot be transformed

    def obstacle(self, module: nn.Module) -> str | None:
        """Say what was asked of us that the module's own forward cannot do, if anything."""
        options = self.options(module)
        if options.activation is not None or options.inplace:
            return "apply the activation" if options.activation is not None else "work in place"
        owners = self.norm.owners(module) if self.norm and self.norm.parts else [module]
        owners = [owner for owner in owners if owner is not None]
        if any(owner.training for owner in owners) and (
            self.norm is None or self.norm.kind == "batch"
        ):
            if options.use_global_stats:
                return "follow use_global_stats"
            if options.sync and not all(isinstance(owner, nn.SyncBatchNorm) for owner in owners):
                return "synchronise its statistics"
        for owner in owners if self.norm else ():
            is_narrow = any(p.dtype in HALF_DTYPES for p in owner.parameters(recurse=False))
            if is_narrow and any(b.dtype == torch.float32 for b in owner.buffers(recurse=False)):
                return "use 16-bit parameters with float32 statistics"
        return None

    def _miss(self, module: nn.Module, args: Any, kwargs: Any, reason: str) -> Any:
        name = self.own_class.__name__
        if obstacle := self.obstacle(module):
            raise ValueError(
                f"complexnorm cannot run its kernels for a converted {name}, because {reason}, and "
                f"the module's own forward cannot {obstacle}."
            )
        if not is_compiling() and reason not in self._warned_of:
            self._warned_of.add(reason)
            warnings.warn(
                f"complexnorm: a converted {name} runs its own forward, because {reason}. If that "
                "is to stay so, call complexnorm.convert again, with an example.",
                stacklevel=2,
            )
        return self._own_forward(module, args, kwargs)

    def _own_forward(self, module: nn.Module, args: Any, kwargs: Any) -> Any:
        try:
            return self.own_class.forward(module, *args, **kwargs)
        finally:
            detach_buffers(module)


def detach_buffers(module: nn.Module) -> None:
    """Some originals leave each step's graph on their running statistics, and so leak memory."""
    for name, buffer in module._buffers.items():
        if buffer is not None and buffer.requires_grad and not buffer.is_leaf:
            module._buffers[name] = buffer.detach()


def our_attributes(module: nn.Module, match: Match) -> frozenset[str]:
    """Leave out those that the module has, or that its forward looks for."""
    read = {
        name
        for cases in match.cases.values()
        for c in cases
        for name in c.guard.members[()].settings
    }
    norm = match.rule.norm
    names = () if norm is None else _OPTIONS + (_OF_BOTH_PARTS if norm.parts else ())
    return frozenset(name for name in names if name not in read and not hasattr(module, name))


class Converted:
    """Is mixed into the subclass. It adds no name that the module's own class could have."""

    _complexnorm: Conversion

    def __reduce_ex__(self, protocol: Any) -> Any:
        if type(self) is not self._complexnorm.subclass:  # a class has been mixed in since
            return super().__reduce_ex__(protocol)
        return new_converted, (self._complexnorm,), self.__getstate__()

    def __setstate__(self: Any, state: Any) -> None:
        super().__setstate__(state)  # type: ignore[misc]
        stored = self._complexnorm
        if stored.finder is not None:
            found = stored.finder.find(unconverted(self), stored.examples, stored.own_rule)
            arguments = stored.examples, stored.own_rule, stored.ours
            self.__class__ = Conversion(stored.own_class, found, *arguments).subclass

    def __setattr__(self: Any, name: str, value: Any) -> None:
        norm = self._complexnorm.norm
        if norm is not None and name in self._complexnorm.ours:
            check_option(norm.kind, name, value)
            for part in norm.owners(self) if name in _OF_BOTH_PARTS else ():
                setattr(part, name, value)
        super().__setattr__(name, value)

    def __prepare_scriptable__(self: Any) -> nn.Module:
        if obstacle := self._complexnorm.obstacle(self):
            raise ValueError(
                f"TorchScript compiles the module's own forward, which cannot {obstacle}. Script "
                "complexnorm.for_inference(model) instead."
            )
        return self  # type: ignore[no-any-return]


def _forward(self: Any, *args: Any, **kwargs: Any) -> Any:
    return self._complexnorm.call(self, args, kwargs)


def _subclass_for(conversion: Conversion) -> Any:
    own_class, norm = conversion.own_class, conversion.norm

    # TorchScript then finds the own forward's source, and the names that this uses.
    forward = FunctionType(_forward.__code__, getattr(own_class.forward, "__globals__", {}))
    functools.update_wrapper(forward, own_class.forward)
    members = {name: getattr(own_class, name) for name in ("__module__", "__qualname__", "__doc__")}
    members.update(forward=forward, _complexnorm_forward=forward, _complexnorm=conversion)
    if norm is None:
        return type(own_class.__name__, (Converted, own_class), members)
    resets = {"reset_parameters": lambda self: norm.reset_parameters(self)}
    if norm.kind == "batch":
        resets["reset_running_stats"] = lambda self: norm.reset_running_stats(self)
    members.update({name: reset for name, reset in resets.items() if not hasattr(own_class, name)})
    pools = (PoolsOverBatch,) if norm.kind == "batch" and not norm.parts else ()
    return type(own_class.__name__, (Converted, *pools, own_class, ComplexNorm), members)


def unconverted(module: nn.Module) -> nn.Module:
    """Return the module as an instance of its own class. The two share all their attributes."""
    if not isinstance(module, Converted):
        return module
    plain: nn.Module = object.__new__(module._complexnorm.own_class)
    object.__setattr__(plain, "__dict__", vars(module))
    return plain


def new_converted(conversion: Conversion) -> nn.Module:
    return object.__new__(conversion.subclass)  # type: ignore[no-any-return]


def open_conversion(own_class: type, examples: Any, rule_name: str, ours: Any) -> Conversion:
    calls = [Call(Signature(*signature), sizes) for signature, sizes in examples]
    reason = "it has not been compared since its pickle was opened"
    conversion = Conversion(own_class, reason, calls, _rule_named(rule_name), frozenset(ours))
    conversion.finder = Finder()
    return conversion


def _rule_named(name: str) -> Any:
    """A rule only saves time, so a pickle does without one that it cannot import."""
    with contextlib.suppress(ImportError, AttributeError, ValueError):
        return pkgutil.resolve_name(name)
    return None

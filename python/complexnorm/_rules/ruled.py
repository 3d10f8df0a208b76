"""Puts a proven rule in the place of a module's forward, for just the calls that the proof covers.

The module becomes an instance of a subclass of its class. A forward that was set on the instance
would stay bound to it, and so serve the wrong module in a copy or in a replica of DataParallel.
"""

import contextlib
import functools
import pkgutil
from collections.abc import Callable, Hashable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_flatten, tree_unflatten

from .._core.torch_private import call_is_only_forward, is_traced, under_forward_ad
from . import outline
from .outline import OWN_CLASS, PROOF

Rule = Callable[..., Any]
Orders = list[tuple[int, ...] | None]  # of the axes in memory, for each tensor of an output


class Proof(NamedTuple):
    """A rule, with the module and the kinds of call for which it has been proved."""

    rule: Rule
    module: list[Any]
    calls: dict[Hashable, Orders]

    def __deepcopy__(self, memo: object) -> "Proof":
        return self

    def __reduce__(self) -> tuple[Any, ...]:
        name = f"{getattr(self.rule, '__module__', '')}:{getattr(self.rule, '__qualname__', '')}"
        return load_proof, (name if _rule_named(name) is self.rule else "", *self[1:])


def load_proof(name: str, module: list[Any], calls: dict[Hashable, Orders]) -> Proof | None:
    """A rule only saves time, so a pickle opens without one that cannot be found, or a lambda."""
    rule = _rule_named(name)
    return None if rule is None else Proof(rule, module, calls)


def _rule_named(name: str) -> Any:
    with contextlib.suppress(ImportError, AttributeError, ValueError):
        return pkgutil.resolve_name(name)
    return None


def own_class(module: nn.Module) -> type[nn.Module]:
    return vars(type(module)).get(OWN_CLASS, type(module))  # type: ignore[no-any-return]


def rule_of(module: nn.Module) -> Rule | None:
    proof = vars(module).get(PROOF)
    return None if proof is None else proof.rule


def set_rule(module: nn.Module, proof: Proof | None) -> None:
    """None gives the module its own forward back."""
    kind: Any = own_class(module)
    if proof is not None:
        module.__class__, vars(module)[PROOF] = _ruled_class(kind), proof
    elif PROOF in vars(module):
        module.__class__ = kind
        del vars(module)[PROOF]


def new_ruled(kind: Any) -> nn.Module:
    return object.__new__(_ruled_class(kind))


@functools.cache
def _ruled_class(kind: Any) -> type[nn.Module]:
    @functools.wraps(kind.forward)
    def forward(self: nn.Module, *args: Any, **kwargs: Any) -> Any:
        # A compiler or an exporter gets the graph that it got before.
        if not (is_traced() or under_forward_ad()) and (served := _by_rule(self, args, kwargs)):
            return served[0]
        return kind.forward(self, *args, **kwargs)

    def without_rule(self: nn.Module) -> nn.Module:
        plain: nn.Module = object.__new__(kind)
        vars(plain).update({name: item for name, item in vars(self).items() if name != PROOF})
        return plain

    members = {
        "__module__": kind.__module__,
        "__qualname__": kind.__qualname__,
        "__reduce_ex__": lambda self, protocol: (new_ruled, (kind,), self.__getstate__()),
        "__prepare_scriptable__": without_rule,
        OWN_CLASS: kind,
        "forward": forward,
    }
    return type(kind.__name__, (kind,), members)


def _by_rule(module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Any, ...]:
    """Return the output in a tuple, or nothing if the module's own forward has to run."""
    proof = vars(module).get(PROOF)
    if proof is None or torch.is_autocast_enabled("cpu") or torch.is_autocast_enabled("cuda"):
        return ()
    # A rule may refuse a size that the module takes, such as a batch of one.
    with contextlib.suppress(TypeError, ValueError, RuntimeError, IndexError, ZeroDivisionError):
        is_as_proved = not has_hooks_inside(module) and outline.of_module(module) == proof.module
        if is_as_proved and (orders := proof.calls.get(outline.of_arguments((args, kwargs)))):
            return (_in_orders(proof.rule(module, *args, **kwargs), orders),)
    return ()


def has_hooks_inside(module: nn.Module) -> bool:
    return not all(call_is_only_forward(inner) for inner in module.modules() if inner is not module)


def _in_orders(output: Any, orders: Orders) -> Any:
    """Lay the output out as the module does, since the code after it may take views."""
    if isinstance(output, Tensor):
        return _in_order(output, orders[0])
    leaves, structure = tree_flatten(output)
    return tree_unflatten(list(map(_in_order, leaves, orders)), structure)


def _in_order(y: Any, order: tuple[int, ...] | None) -> Any:
    if order is None:
        return y
    if outline.order_of(y) != order:
        y = y.permute(order).contiguous().movedim(tuple(range(y.ndim)), order)
    return y if torch.is_grad_enabled() else y.detach()  # torch forbids later writes to such a view

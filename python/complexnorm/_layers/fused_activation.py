"""An activation module whose work its norms may have done. It keeps its class as a base."""

import functools
from typing import Any

import torch
from torch import nn

from .._core.containers import map_tensors, tensors_in
from . import receipts
from .fx import find_proxy, record_call


class FusedActivation(nn.Module):
    """Lets through what a norm has activated for it, and activates everything else."""

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_compiling():
            if receipts.outstanding:  # a norm has run outside the compiled code
                return torch.compiler.disable(FusedActivation.forward)(self, *args, **kwargs)
            return super().forward(*args, **kwargs)
        values = (*args, *kwargs.values())
        if (proxy := find_proxy(*values)) is not None:
            return record_call(self, proxy, *values)
        tensors = tensors_in(values)
        done = {id(tensor) for tensor in tensors if receipts.redeem(tensor, self)}
        if not done:
            return super().forward(*args, **kwargs)
        if len(done) == len(tensors):
            return unchanged(values)
        # One part has come from the norm and one has not. The module may work in place.
        args, kwargs = map_tensors((args, kwargs), lambda x: x.clone() if id(x) in done else x)
        inputs = iter(tensors)
        return map_tensors(
            super().forward(*args, **kwargs), lambda y: x if id(x := next(inputs)) in done else y
        )

    _forward = forward

    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        return new_fused_activation, (type(self).__bases__[1],), self.__getstate__()


def unchanged(arguments: tuple[Any, ...]) -> Any:
    """What an activation returns that has nothing left to do."""
    return arguments[0] if len(arguments) == 1 else arguments


@functools.cache
def _fused_class(kind: type) -> Any:
    names = {"__module__": __name__, "__qualname__": kind.__qualname__}
    return type(kind.__name__, (FusedActivation, kind), names)


def new_fused_activation(kind: type) -> Any:
    """For pickles, which cannot name a class that was made at run time."""
    return object.__new__(_fused_class(kind))


def set_fused(activation: nn.Module, fused: bool) -> None:
    kind: type = type(activation)
    if fused and not isinstance(activation, FusedActivation):
        activation.__class__ = _fused_class(kind)
    elif not fused and kind.__bases__[0] is FusedActivation:
        activation.__class__ = kind.__bases__[1]

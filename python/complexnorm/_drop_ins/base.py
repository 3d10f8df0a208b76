"""What all drop-ins have in common: they read their library's row of the table."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from .._core.call import Form, State
from .._core.checks import check_layout
from .._core.input import Input
from .._core.packing import Tensors, pack
from .._layers.activation import ActivatedNorm
from .._layers.base import assign, identity
from .._layers.fx import find_proxy, record_call
from .._libraries.state_formats import Role
from .._libraries.table import LIBRARIES, CallStyle, Kind, Library
from .styles import bind, call_in_style


class BaseDropIn(ActivatedNorm):
    """Has another library's state and call signature, and computes what its layer computes.

    It starts without state. Pickles hold its attributes, which are therefore plain values and keep
    their names.
    """

    eps: float

    # Options that only some libraries have.
    dim = 1  # the channel axis; in a layer norm, the first normalised one
    complex_axis: int | None = None  # the axis of the halves, if that may be another
    center = True
    scale = True
    # The names of each role's tensors, if they are not the library's.
    _renamed: list[tuple[Role, tuple[str, ...]]] | None = None

    def __init__(self, library: str, call_style: CallStyle, arguments: Sequence[str]) -> None:
        super().__init__()
        self._library = library
        self._form = call_style
        self._arguments = tuple(arguments)
        self.activation = None

    def _kind(self) -> Kind:
        return LIBRARIES[self._library].kind

    def _names(self) -> list[tuple[Role, tuple[str, ...]]]:
        return self._renamed or LIBRARIES[self._library].state.entries_by_role

    def _state_owners(self) -> Sequence[Any]:
        """List the modules that have the state and the settings."""
        return (self,)

    def _stored(self, role: Role) -> Tensors:
        """Return a role's tensors in the order of their packing, or none if any is None."""
        names, owners = dict(self._names())[role], self._state_owners()
        tensors: list[Any] = [getattr(owner, name, None) for owner in owners for name in names]
        return () if any(tensor is None for tensor in tensors) else tuple(tensors)

    def _state(self, library: Library) -> State:
        registered = {**self._parameters, **self._buffers}
        state = []
        for role, names in self._renamed or library.state.entries_by_role:
            tensors: Tensors = ()
            for name in names:
                tensor = registered.get(name)
                if tensor is None:  # absent, or parametrised, say. getattr is ten times slower.
                    tensors = () if name in registered else self._stored(role)
                    break
                tensors += (tensor,)
            state.append(tensors)
        return State(*state)

    def _assign(self, role: Role, value: Tensor | float) -> None:
        """Set a role, if present, from a value that broadcasts to the native shape."""
        stored = self._stored(role)
        if not stored:
            return
        value = torch.as_tensor(value, dtype=torch.float64, device="cpu")
        if role == "counter":
            sources: Tensors = (value,) * len(stored)
        else:
            entries = (2, 2) if role in ("weight", "cov") else (2,)
            packing = LIBRARIES[self._library].state.fields[role].packing
            sources = pack(value.expand(self._channels(), *entries), packing, stored)
        for target, source in zip(stored, sources, strict=True):
            assign(target, source.reshape(target.shape))

    def reset_parameters(self) -> None:
        """Return to the original's initial weight and bias."""
        self._assign("weight", LIBRARIES[self._library].weight * identity())
        self._assign("bias", 0)

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        if kwargs or len(args) != len(self._arguments):
            args = bind(self, args, kwargs)
        input = args[0] if len(args) == 1 else args
        if type(args[0]) is not Tensor and (proxy := find_proxy(input)) is not None:
            return record_call(self, proxy, *args)
        return call_in_style(self, args, self._normalize)

    _forward = forward

    def _normalize(self, input: Input, layout: str | None) -> Any:
        spec, state = self._describe()
        return self._run(input, self._input_form(check_layout(layout)), spec, state)

    def _input_form(self, layout: int) -> Form:
        return Form(layout, self.dim, self._channels())

    def _options(self) -> list[str]:
        return [name for name in LIBRARIES[self._library].options if name in vars(self)]

    def extra_repr(self) -> str:
        settings = [f"{name}={getattr(self, name)!r}" for name in ("eps", *self._options())]
        return ", ".join([repr(self._library), *settings])

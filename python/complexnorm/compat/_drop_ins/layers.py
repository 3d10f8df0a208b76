"""The drop-ins that own their state."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from ..._core.call import COMPLEX_OR_PAIR
from ..._core.collectives import GroupHandle
from ..._core.forms import Input
from ..._layers.activation import Activation, activation_of, check_option
from ..._layers.base import ComplexNorm, find_proxy, record_call
from ..._layers.running import PoolsOverBatch, mend_loaded_statistics
from .formats import STYLES, Names, bind, call_in_style
from .libraries import LIBRARIES
from .library_norm import NO_OPTIONS, LibraryNorm, Options


class DropIn(ComplexNorm):
    """Has another library's state and call signature, and computes what its layer computes.

    It starts without state. Pickles hold its attributes, which are therefore plain values.
    """

    _library: str
    _form: str  # the name of its call style
    eps: float
    activation: Activation | None
    _norm: LibraryNorm  # follows from the attributes, and is renewed whenever one is assigned
    inplace = False
    use_global_stats = False
    _sync: GroupHandle | None = None
    _renamed: Names | None = None  # the names of its tensors, if they are not the library's

    # Settings that only some libraries have.
    dim = 1  # the axis of the channels
    complex_axis: int | None = None  # the axis of the halves, if that may be another
    center = True
    scale = True

    def __init__(self, library: str, settings: Mapping[str, Any]) -> None:
        super().__init__()
        vars(self).update(settings, _library=library, _form=LIBRARIES[library].call_style)
        self._arguments = tuple(LIBRARIES[library].arguments.split())
        self.activation = None

    def __setattr__(self, name: str, value: Any) -> None:
        if name in ("activation", "inplace"):
            check_option(LIBRARIES[self._library].kind, name, value)
        super().__setattr__(name, value)
        vars(self)["_norm"] = self._describe()

    @property
    def variance_epsilon(self) -> float:
        """What language models call eps."""
        return self.eps

    @variance_epsilon.setter
    def variance_epsilon(self, eps: float) -> None:
        self.eps = eps

    def reset_running_stats(self) -> None:
        """Return to the original's initial statistics."""
        self._norm.reset_running_stats(self)

    def reset_parameters(self) -> None:
        """Return to the original's initial statistics, weight and bias."""
        self._norm.reset_parameters(self)

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        if kwargs or len(args) != len(self._arguments):
            args = bind(self._arguments, args, kwargs)
        style, first = self._norm.style, args[0]
        if not isinstance(first, Tensor):
            if (proxy := find_proxy(first)) is not None:
                return record_call(self, proxy, *args)
        elif style.layout == COMPLEX_OR_PAIR and len(args) == 1 and not first.is_complex():
            raise TypeError(f"{self._arguments[0]} must be complex, got a {first.dtype} tensor")
        if self.complex_axis not in (None, 1):
            return on_halves_along(self.complex_axis, self._normalize, self.inplace, first)
        return call_in_style(style, args, self._normalize)

    _forward = forward

    def _normalize(self, input: Input) -> Input:
        return self._norm.normalize((self,), self._options(), input)

    def _options(self) -> Options:
        options = activation_of(self), self.inplace, self.use_global_stats, self._sync
        return NO_OPTIONS if options == NO_OPTIONS else Options(*options)

    def _describe(self) -> LibraryNorm:
        library, settings = LIBRARIES[self._library], vars(self)
        channels: Any = settings.get("num_features") or settings.get("num_channels")
        return LibraryNorm(
            library,
            library.kind,
            STYLES[self._form],
            self._renamed or library.state.names,
            shape=settings.get("normalized_shape") or (channels,),
            dim=self.dim,
            groups=settings.get("num_groups"),
            centre=self.center,
            scale=self.scale,
        )

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in super().__getstate__().items() if name != "_norm"}

    def _load_from_state_dict(self, *arguments: Any) -> None:
        super()._load_from_state_dict(*arguments)
        mend_loaded_statistics(self)

    def extra_repr(self) -> str:
        library, names, sizes = LIBRARIES[self._library], ["eps"], []
        if library.kind == "batch":
            sizes = [f"channels={self.num_features}"]
            names += ["momentum", "affine", "track_running_stats"]
        names += [name for name in (*library.options, "inplace") if name in vars(self)]
        settings = [f"{name}={getattr(self, name)!r}" for name in names]
        return ", ".join([repr(self._library), *sizes, *settings])


class WhiteningDropIn(PoolsOverBatch, DropIn):
    """Stands in for a batch norm that is not made of two real ones."""


def on_halves_along(axis: int, normalize: Any, inplace: bool, input: Any) -> Any:
    """Run `normalize` on a tensor whose parts are the halves of any axis, as DCCRN allows."""
    if isinstance(input, (tuple, list)):
        return normalize(input)
    if isinstance(input, Tensor) and (input.is_complex() or axis == 1 - input.ndim):
        return normalize(input)
    halves = input.tensor_split(2, axis)
    pair = tuple(halves[k].clone() if inplace else halves[k] for k in range(2))
    output = torch.cat(normalize(pair), axis)
    return input.copy_(output) if inplace else output

"""The one layer that stands in for all others, by reading their row of the table."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from .._core.call import Call, Settings, Update
from .._core.checks import Input, check_eps, check_input
from .._core.packing import Tensors, pack
from .._layers.base import assign, widen_statistics
from .._layers.fx import find_proxy, record_call
from .._layers.tracking import TrackingNorm
from .._libraries.state_formats import Role
from .._libraries.table import LIBRARIES, CallStyle, Library
from .styles import bind, call_in_style


class DropIn(TrackingNorm):
    """Has another library's state and call signature, and computes what its layer computes.

    It starts without state. Pickles hold its attributes, which are therefore plain values and keep
    their names.
    """

    eps: float
    affine: bool

    # Options that only some libraries have.
    dim = 1  # the channel axis
    complex_axis: int | None = None  # the axis of the halves, if that may be another
    center = True
    scale = True
    # The names of each role's tensors, if they are not the library's.
    _renamed: list[tuple[Role, tuple[str, ...]]] | None = None

    def __init__(
        self, library: str, call_style: CallStyle, arguments: Sequence[str], channels: int
    ) -> None:
        super().__init__()
        self._library = library
        self._form = call_style
        self._arguments = tuple(arguments)
        self.num_features = channels
        self.activation = None

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        if not hasattr(self, "activation"):  # a default on the class would hide a child module
            self.activation = None

    def _names(self) -> list[tuple[Role, tuple[str, ...]]]:
        return self._renamed or LIBRARIES[self._library].state.entries_by_role

    def _state_owners(self) -> Sequence[nn.Module]:
        """The modules that have the state and the settings."""
        return (self,)

    def _stored(self, role: Role) -> Tensors:
        """The tensors of a role in the order of their packing, or none if any of them is None."""
        names = dict(self._names())[role]
        tensors = tuple([getattr(owner, name) for owner in self._state_owners() for name in names])
        return () if any(tensor is None for tensor in tensors) else tensors

    def _assign(self, role: Role, value: Tensor | float) -> None:
        """Set a role, if present, from a value that broadcasts to the native shape."""
        stored = self._stored(role)
        if not stored:
            return
        value = torch.as_tensor(value, dtype=torch.float64, device="cpu")
        if role == "counter":
            sources: Tensors = (value,) * len(stored)
        else:
            shape = (
                (self.num_features, 2, 2) if role in ("weight", "cov") else (self.num_features, 2)
            )
            packing = LIBRARIES[self._library].state.fields[role].packing
            sources = pack(value.expand(shape), packing, stored)
        for target, source in zip(stored, sources, strict=True):
            assign(target, source)

    def reset_running_stats(self) -> None:
        """Return to the original's initial statistics."""
        variance = LIBRARIES[self._library].variance
        self._assign("mean", 0)
        self._assign("cov", variance * torch.eye(2, dtype=torch.float64, device="cpu"))
        self._assign("counter", 0)

    def reset_parameters(self) -> None:
        """Return to the original's initial statistics, weight and bias."""
        library = LIBRARIES[self._library]
        self.reset_running_stats()
        self._assign("weight", library.weight * torch.eye(2, dtype=torch.float64, device="cpu"))
        self._assign("bias", 0)
        if library.weight_spread and (weight := self._stored("weight")):
            nn.init.uniform_(weight[1], -library.weight_spread, library.weight_spread)

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        if kwargs or len(args) != len(self._arguments):
            args = bind(self, args, kwargs)
        if type(args[0]) is not Tensor and (proxy := find_proxy(*args)) is not None:
            return record_call(self, proxy, *args)
        return call_in_style(self, args, self._normalize)

    _forward = forward

    def _checked_input(self, input: Input, layout: str | None) -> tuple[Tensors, int, int]:
        """The input's tensors, its layout's number and its channel axis."""
        dim = self.dim
        tensors, code, ndim, channels = check_input(input, layout, dim)
        if channels != self.num_features:
            raise ValueError(
                f"input must have {self.num_features} complex channels on axis {dim}, got "
                f"{channels} in shape {tuple(tensors[0].shape)}"
            )
        return tensors, code, dim % ndim

    def _normalize(self, input: Input, layout: str | None) -> Any:
        return self._run(self._describe(*self._checked_input(input, layout)))

    def _describe(self, input: Tensors, layout: int, channel_dim: int) -> Call:
        library = LIBRARIES[self._library]
        conventions, eps = library.conventions, check_eps(self.eps)
        learning = self.training and not self.use_global_stats
        if learning:
            widen_statistics(self)
        weight, bias, mean, cov, counters = self._state(library)
        centre, scale = self.center, self.scale
        if counters and not (centre and scale):
            mean = mean if centre else self._zeros("mean", counters[0].device)
            cov = cov if scale else self._zeros("cov", counters[0].device)

        tracks = bool(mean and cov) and self.track_running_stats
        if not tracks:
            self._check_can_freeze(tracks)
        reads_running = tracks and not learning
        settings = Settings(
            layout=layout,
            channel_dim=channel_dim,
            batch_statistics=not reads_running,
            eps=0.0 if reads_running and not conventions.eps_in_eval else eps,
            correction=int(conventions.batch_unbiased),
            inplace=self.inplace,
            centre=centre,
            scale=scale,
        )
        call = Call(input, settings, weight=weight, bias=bias, packings=library.state.packings)
        if tracks:
            call.running_mean, call.running_cov = mean, cov
        if learning:
            settings.process_group = self._group_to_sync_with()
            if tracks:
                call.update = Update(
                    momentum=self.momentum,
                    counters=counters if library.counts or self.momentum is None else (),
                    correction=int(conventions.running_unbiased),
                    eps=eps if conventions.eps_in_running else 0.0,
                )
        return call

    def _state(self, library: Library) -> Sequence[Tensors]:
        """The tensors of the weight, the bias, the mean, the covariance and the counter."""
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
        return state

    def _zeros(self, role: Role, device: torch.device) -> Tensors:
        """Stands in for a statistic that the layer neither stores nor applies."""
        field = LIBRARIES[self._library].state.fields[role]
        return tuple(
            torch.zeros(field.shape(self.num_features), device=device) for _ in field.names
        )

    def extra_repr(self) -> str:
        options = [name for name in LIBRARIES[self._library].options if name in vars(self)]
        names = ["eps", "momentum", "affine", "track_running_stats", *options]
        names += ["inplace"] if self.inplace else []
        settings = [f"{name}={getattr(self, name)!r}" for name in names]
        return ", ".join([repr(self._library), f"channels={self.num_features}", *settings])


class ConvertedBatchNorm(DropIn):
    """What `convert` puts in for a whitening layer. Many recipes select layers by this name."""

"""The drop-in for batch norms."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import nn

from .._core.call import Call, Settings, Update
from .._core.checks import Input, check_channels, check_eps, check_form
from .._core.packing import Tensors
from .._layers.base import identity, widen_statistics
from .._layers.tracking import TrackingNorm
from .._libraries.state_formats import Role
from .._libraries.table import LIBRARIES, CallStyle
from .base import BaseDropIn


class DropIn(BaseDropIn, TrackingNorm):
    """Stands in for another library's batch norm."""

    affine: bool

    def __init__(
        self, library: str, call_style: CallStyle, arguments: Sequence[str], channels: int
    ) -> None:
        super().__init__(library, call_style, arguments)
        self.num_features = channels

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        if not hasattr(self, "activation"):  # a default on the class would hide a child module
            self.activation = None

    def reset_running_stats(self) -> None:
        """Return to the original's initial statistics."""
        variance = LIBRARIES[self._library].variance
        self._assign("mean", 0)
        self._assign("cov", variance * identity())
        self._assign("counter", 0)

    def reset_parameters(self) -> None:
        """Return to the original's initial statistics, weight and bias."""
        library = LIBRARIES[self._library]
        self.reset_running_stats()
        super().reset_parameters()
        if library.weight_spread and (weight := self._stored("weight")):
            nn.init.uniform_(weight[1], -library.weight_spread, library.weight_spread)

    def _checked_input(self, input: Input, layout: str | None) -> tuple[Tensors, int, int]:
        """The input's tensors, its layout's number and its channel axis."""
        tensors, code, ndim = check_form(input, layout)
        check_channels(tensors, code, ndim, self.dim, self.num_features)
        return tensors, code, self.dim % ndim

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

    def _zeros(self, role: Role, device: torch.device) -> Tensors:
        """Stands in for a statistic that the layer neither stores nor applies."""
        field = LIBRARIES[self._library].state.fields[role]
        return tuple(
            torch.zeros(field.shape(self.num_features), device=device) for _ in field.names
        )

    def extra_repr(self) -> str:
        names = ["eps", "momentum", "affine", "track_running_stats", *self._options()]
        names += ["inplace"] if self.inplace else []
        settings = [f"{name}={getattr(self, name)!r}" for name in names]
        return ", ".join([repr(self._library), f"channels={self.num_features}", *settings])


class ConvertedBatchNorm(DropIn):
    """What `convert` puts in for a whitening layer. Many recipes select layers by this name."""

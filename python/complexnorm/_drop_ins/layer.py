"""The drop-in for batch norms."""

from typing import Any

import torch
from torch import nn

from .._core.call import WHITEN, Spec, State
from .._core.packing import Tensors
from .._layers.base import identity, widen_statistics
from .._layers.tracking import TrackingNorm, batch_norm_spec
from .._libraries.state_formats import Role
from .._libraries.table import LIBRARIES
from .base import BaseDropIn


class DropIn(BaseDropIn, TrackingNorm):
    """Stands in for another library's batch norm."""

    affine: bool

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

    def _describe(self) -> tuple[Spec, State]:
        library, frozen = LIBRARIES[self._library], self.use_global_stats
        if self.training and not frozen:
            widen_statistics(self)
        state = self._state(library)
        if not self.track_running_stats:  # unlike torch's layer, it then ignores any that it has
            state = State(state.weight, state.bias)
        elif self.training and not library.counts and self.momentum is not None:
            state = State(*state[:4])
        is_whole = self.center and self.scale
        for counter in () if is_whole else state.counters:
            mean = state.running_mean if self.center else self._zeros("mean", counter.device)
            cov = state.running_cov if self.scale else self._zeros("cov", counter.device)
            state = state._replace(running_mean=mean, running_cov=cov)
        packings, conventions = library.state.packings, library.conventions
        spec = batch_norm_spec(self, state, WHITEN, frozen, self.inplace, packings, conventions)
        return spec if is_whole else spec._replace(centre=self.center, scale=self.scale), state

    def _zeros(self, role: Role, device: torch.device) -> Tensors:
        """Make a stand-in for a statistic that the layer neither stores nor applies."""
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

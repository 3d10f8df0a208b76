"""The drop-ins for group, instance, layer and RMS norms that have parameters of their own."""

import math
from typing import Any

from .._core.call import RMS, WHITEN, Call
from .._core.checks import Input, check_channels, check_form, check_groups
from .._core.packing import Tensors
from .._libraries.table import LIBRARIES
from .._routes.per_sample import group_settings, normalize_rows, row_call, row_settings
from .base import BaseDropIn


class GroupNormDropIn(BaseDropIn):
    num_channels: int
    num_groups: int | None = None  # an instance norm has one for each channel

    def _channels(self) -> int:
        return self.num_channels

    def _normalize(self, input: Input, layout: str | None) -> Any:
        tensors, code, ndim = check_form(input, layout)
        check_channels(tensors, code, ndim, self.dim, self.num_channels)
        return self._run(self._describe(tensors, code, self.dim % ndim))

    def _describe(self, input: Tensors, layout: int, channel_dim: int) -> Call:
        library = LIBRARIES[self._library]
        weight, bias, *_ = self._state(library)
        members = 1 if self.num_groups is None else check_groups(self.num_groups, self.num_channels)
        settings = group_settings(layout, channel_dim, self.eps, WHITEN, members)
        settings.centre, settings.scale = self.center, self.scale
        return Call(input, settings, weight=weight, bias=bias, packings=library.state.packings)


class LayerNormDropIn(BaseDropIn):
    normalized_shape: tuple[int, ...]

    @property
    def variance_epsilon(self) -> float:
        """What language models call eps."""
        return self.eps

    @variance_epsilon.setter
    def variance_epsilon(self, eps: float) -> None:
        self.eps = eps

    def _channels(self) -> int:
        return math.prod(self.normalized_shape)

    def _normalize(self, input: Input, layout: str | None) -> Any:
        return normalize_rows(input, layout, self.normalized_shape, self._describe, self._run)

    def _describe(self, input: Tensors, layout: int, channel_dim: int) -> Call:
        library = LIBRARIES[self._library]
        weight, bias, *_ = self._state(library)
        statistic = RMS if library.kind == "rms" else WHITEN
        settings = row_settings(layout, channel_dim, self.eps, statistic)
        return row_call(
            input, settings, self.normalized_shape, weight, bias, library.state.packings
        )

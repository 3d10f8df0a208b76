"""The drop-ins for group, instance, layer and RMS norms that have parameters of their own."""

import math
from typing import Any

from .._core.call import GROUP, RMS, ROWS, WHITEN, Form, Spec, State
from .._core.checks import check_eps, check_groups
from .._libraries.table import LIBRARIES
from .base import BaseDropIn


class GroupNormDropIn(BaseDropIn):
    num_channels: int
    num_groups: int | None = None  # an instance norm has one for each channel

    def _channels(self) -> int:
        return self.num_channels

    def _describe(self) -> tuple[Spec, State]:
        library = LIBRARIES[self._library]
        members = 1 if self.num_groups is None else check_groups(self.num_groups, self.num_channels)
        steps: dict[str, Any] = {"centre": self.center, "scale": self.scale}
        packings = library.state.packings
        spec = Spec(check_eps(self.eps), WHITEN, GROUP, members, packings=packings, **steps)
        return spec, self._state(library)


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

    def _input_form(self, layout: int) -> Form:
        return Form(layout, -1, None, None, self.normalized_shape)

    def _describe(self) -> tuple[Spec, State]:
        library = LIBRARIES[self._library]
        statistic = RMS if library.kind == "rms" else WHITEN
        spec = Spec(check_eps(self.eps), statistic, ROWS, packings=library.state.packings)
        return spec, self._state(library)

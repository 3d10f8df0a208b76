"""The drop-in for layers that are made of two real group, instance or layer norms."""

import math
from typing import Any

from torch import Tensor, nn

from .._core.call import HALVES, SPLIT, Call, Settings
from .._core.checks import Input, as_input, check_form
from .._core.packing import Tensors
from .._core.torch_private import call_is_only_forward
from .._layers.activation import call_activation
from .._libraries.state_formats import PER_PART
from .._libraries.table import Kind
from .._reference.forms import join_parts, split_parts
from .._routes.per_sample import (
    count_values,
    group_settings,
    normalize_rows,
    row_call,
    row_settings,
)
from .base import WithChildren, joint_state

_BATCHED_NDIM = {nn.InstanceNorm1d: 3, nn.InstanceNorm2d: 4, nn.InstanceNorm3d: 5}
KINDS: dict[type[nn.Module], Kind] = {
    nn.LayerNorm: "layer",
    nn.GroupNorm: "group",
    **dict.fromkeys(_BATCHED_NDIM, "instance"),
}


def settings_of(child: Any) -> tuple[Any, ...] | None:
    """What the children must agree on, or None if no kernel can stand in for this one."""
    kind = KINDS.get(type(child))
    if kind is None or not call_is_only_forward(child):
        return None
    if kind == "layer":
        return type(child), child.eps, child.normalized_shape
    if kind == "group":
        return type(child), child.eps, child.num_channels, child.num_groups
    is_tracking = child.track_running_stats or child._buffers.get("running_mean") is not None
    return None if is_tracking else (type(child), child.eps, child.num_features)


class TwoNormsDropIn(WithChildren):
    """Its children are torch's own modules. It also calls them for any input that is unusual."""

    def _kind(self) -> Kind:
        return KINDS[type(self._state_owners()[0])]

    def _shape(self) -> tuple[int, ...]:
        """Of a child's parameters."""
        child = self._state_owners()[0]
        if isinstance(child, nn.LayerNorm):
            return child.normalized_shape
        return (child.num_channels if isinstance(child, nn.GroupNorm) else child.num_features,)

    def _channels(self) -> int:
        return math.prod(self._shape())

    def reset_parameters(self) -> None:
        for child in self._state_owners():
            child.reset_parameters()

    def _normalize(self, input: Input, layout: str | None) -> Any:
        re, im = self._state_owners()
        # The two arguments may be no parts at all, but a query and its keys, say.
        if isinstance(input, tuple) and _are_unlike(input) and self.activation is None:
            return re(input[0]), im(input[1])
        settings = settings_of(re)
        state = None
        if settings is not None and settings == settings_of(im) and re.eps > 0:
            state = joint_state(re, im, "_parameters", ("weight", "bias"))
        if state is None:
            return self._call_children(input, layout)
        weight, bias = state
        if type(re) is nn.LayerNorm:
            return self._normalize_rows(input, layout, weight, bias)

        tensors, code, ndim = check_form(input, layout)
        x, (channels,) = tensors[0], self._shape()
        groups = re.num_groups if type(re) is nn.GroupNorm else channels
        if (
            ndim != _BATCHED_NDIM.get(type(re), max(ndim, 2))
            or x.shape[1] != channels * (2 if code == HALVES else 1)
            or count_values(tensors, code) <= x.shape[0] * groups
        ):
            return self._call_children(input, layout)
        of_groups = group_settings(code, 1, re.eps, SPLIT, channels // groups)
        return self._run(
            Call(tensors, of_groups, weight=weight, bias=bias, packings=PER_PART.packings)
        )

    def _normalize_rows(
        self, input: Input, layout: str | None, weight: Tensors, bias: Tensors
    ) -> Input:
        shape = self._shape()

        def describe(rows: Tensors, code: int, channel_dim: int) -> Call:
            settings = row_settings(code, channel_dim, self.eps, SPLIT)
            return row_call(rows, settings, shape, weight, bias, PER_PART.packings)

        return normalize_rows(input, layout, shape, describe, self._run)

    def _call_children(self, input: Input, layout: str | None) -> Input:
        tensors, code, ndim = check_form(input, layout)
        settings = Settings(code, self.dim % ndim, batch_statistics=True, eps=0.0)
        (re, im), (x_re, x_im) = self._state_owners(), split_parts(tensors, settings)
        output = join_parts((re(x_re), im(x_im)), tensors, settings)
        if self.activation is not None:
            if ndim < _BATCHED_NDIM.get(type(re), 0):
                raise ValueError(f"with an activation, input needs a batch axis, got {ndim}D input")
            output = call_activation(self.activation, output, settings)
        return as_input(output)


def _are_unlike(pair: tuple[Any, ...]) -> bool:
    if len(pair) != 2 or not (isinstance(pair[0], Tensor) and isinstance(pair[1], Tensor)):
        return False
    return pair[0].shape != pair[1].shape or pair[0].dtype != pair[1].dtype

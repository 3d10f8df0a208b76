"""The native group and instance norms."""

from typing import Any

import torch
from torch import Tensor
from torch.types import Device

from .._core.call import GROUP, Form, Spec, State, count_samples
from .._core.checks import check_batch_axis, check_count, check_eps, check_groups, check_layout
from .._core.containers import tensors_in
from .._core.input import (
    Input,
    as_input,
    check_channels,
    check_group_sizes,
    check_input,
    check_ndim,
    check_parts,
)
from .._core.packing import Tensors
from .activation import Activation, activation_of, normalize_and_activate
from .fx import find_proxy, record_call
from .native import ChannelNorm, Options


class GroupedNorm(ChannelNorm):
    """It normalises each entry of the batch apart: channel by channel, unless it has groups."""

    _replaces = ("group", "instance")
    _batched_ndim: int | None = None  # if set, input with one axis less is a single entry

    def _channels_per_group(self) -> int:
        return 1

    def _check_sizes(self, input: Tensors, layout: int) -> None:
        """Refuse sets of one value where torch's namesake does."""
        if count_samples(input, layout) == input[0].shape[0] * self._channels() > 0:
            raise ValueError(
                f"Expected more than 1 spatial element, got input of shape {tuple(input[0].shape)}"
            )

    def forward(self, input: Input, imag: Tensor | None = None) -> Any:
        if imag is not None:
            input = input, imag  # type: ignore[assignment]
        if type(input) is not Tensor and (proxy := find_proxy(input)) is not None:
            return record_call(self, proxy, input)
        self._check_new_weight()
        parts, layout, ndim = check_parts(input, check_layout(self.layout))
        form, batched = Form(layout, self.channel_dim, self._channels()), self._batched_ndim
        is_entry = batched is not None and ndim != batched
        if batched and is_entry:
            check_ndim(ndim, (batched - 1, batched))
            if axis := self.channel_dim % batched:  # so that an error shows the caller's own shape
                check_channels(parts, Form(layout, axis - 1), form.channels)
            parts = tuple([part.unsqueeze(0) for part in parts])
        if ndim < 2 or count_samples(parts, layout) <= parts[0].shape[0] * self._channels():
            self._check_sizes(check_input(as_input(parts), form)[0], layout)
        y = normalize_and_activate(as_input(parts), form, *self._describe(), activation_of(self))
        return as_input(tuple([part.squeeze(0) for part in tensors_in(y)])) if is_entry else y

    _forward = forward

    def _describe(self) -> tuple[Spec, State]:
        spec = Spec(check_eps(self.eps), self._statistic(), GROUP, self._channels_per_group())
        return spec, self._affine_state()

    def _repr_after(self, sizes: str) -> str:
        return self._repr_of(
            sizes, ("eps", "affine"), whiten=True, circular=False, layout=None, channel_dim=1
        )


class ComplexGroupNorm(GroupedNorm):
    """Whitens each group of channels in each entry of the batch, which is axis 0.

    A learned 2x2 weight, a bias and an activation follow, for each channel. Input and output are
    those of :class:`ComplexBatchNorm`, and so are the arguments that are not listed here.

    Args:
        num_groups: It must divide ``num_channels``.
        num_channels: The number of complex channels C, in every layout.
    """

    def __init__(
        self,
        num_groups: int,
        num_channels: int,
        eps: float = 1e-5,
        affine: bool = True,
        device: Device = None,
        dtype: torch.dtype | None = None,
        *,
        bias: bool = True,
        whiten: bool = True,
        circular: bool = False,
        layout: str | None = None,
        channel_dim: int = 1,
        activation: Activation | None = None,
    ) -> None:
        super().__init__()
        self.num_groups = check_count("num_groups", num_groups)
        self.num_channels = check_count("num_channels", num_channels)
        check_groups(num_groups, num_channels)
        check_batch_axis(channel_dim)
        options = Options(bias, whiten, circular, layout, channel_dim, activation)
        self._set_up(eps, affine, options, device, dtype)
        self.reset_parameters()

    def _channels(self) -> int:
        return self.num_channels

    def _channels_per_group(self) -> int:
        return check_groups(self.num_groups, self.num_channels)

    def _check_sizes(self, input: Tensors, layout: int) -> None:
        check_group_sizes(input, layout, self.num_groups)

    def extra_repr(self) -> str:
        return self._repr_after(f"{self.num_groups}, {self.num_channels}")


class ComplexInstanceNorm(GroupedNorm):
    """Whitens each channel in each entry of the batch, which is axis 0.

    It has no running statistics. Input, output and arguments are those of
    :class:`ComplexBatchNorm`, but as in torch, ``affine`` is off by default.
    """

    def __init__(
        self,
        num_features: int,
        eps: float = 1e-5,
        *,
        affine: bool = False,
        device: Device = None,
        dtype: torch.dtype | None = None,
        bias: bool = True,
        whiten: bool = True,
        circular: bool = False,
        layout: str | None = None,
        channel_dim: int = 1,
        activation: Activation | None = None,
    ) -> None:
        super().__init__()
        self.num_features = check_count("num_features", num_features)
        check_batch_axis(channel_dim)
        options = Options(bias, whiten, circular, layout, channel_dim, activation)
        self._set_up(eps, affine, options, device, dtype)
        self.reset_parameters()

    def _channels(self) -> int:
        return self.num_features

    def extra_repr(self) -> str:
        return self._repr_after(str(self.num_features))


class ComplexInstanceNorm1d(ComplexInstanceNorm):
    """:class:`ComplexInstanceNorm` for complex shapes ``(N, C, L)`` and ``(C, L)``."""

    _batched_ndim = 3


class ComplexInstanceNorm2d(ComplexInstanceNorm):
    """:class:`ComplexInstanceNorm` for complex shapes ``(N, C, H, W)`` and ``(C, H, W)``."""

    _batched_ndim = 4


class ComplexInstanceNorm3d(ComplexInstanceNorm):
    """:class:`ComplexInstanceNorm` for complex shapes ``(N, C, D, H, W)`` and ``(C, D, H, W)``."""

    _batched_ndim = 5

"""The native group and instance norms."""

from typing import Any

import torch
from torch import Tensor

from .._core.call import Call
from .._core.checks import (
    Input,
    check_channels,
    check_count,
    check_eps,
    check_form,
    check_groups,
    check_integer,
    check_layout,
    check_ndim,
)
from .._core.packing import Tensors
from .._libraries.constructors import Device
from .._routes.per_sample import check_group_sizes, count_values, group_settings
from .activation import ActivatedNorm, Activation, check_activation, placed_with_state
from .fx import find_proxy, record_call
from .native import NativeNorm


class GroupedNorm(NativeNorm, ActivatedNorm):
    """It normalises groups of adjacent channels, in each entry of the batch apart."""

    _replaces = ("group", "instance")
    _batched_ndim: int | None = None  # if set, input with one axis less is a single entry

    def _set_up(
        self,
        eps: float,
        affine: bool,
        device: Device,
        dtype: torch.dtype | None,
        *,
        bias: bool,
        whiten: bool,
        circular: bool,
        layout: str | None,
        channel_dim: int,
        activation: Activation | None,
    ) -> None:
        check_layout(layout)
        check_integer("channel_dim", channel_dim)
        if activation is not None:
            check_activation(activation, self._channels(), inplace=False)
        self.eps = check_eps(eps)
        self.affine = affine
        self.whiten = bool(whiten)
        self.circular = bool(circular)
        self.layout = layout
        self.channel_dim = int(channel_dim)
        learned = {"weight": affine, "bias": affine and bias}
        self._create_parameters((self._channels(),), learned, device, dtype)
        self._describe((), 0, self.channel_dim)  # which checks the remaining settings
        self.activation = placed_with_state(activation, device, dtype)
        self.reset_parameters()

    def _channels_per_group(self) -> int:
        raise NotImplementedError

    def _check_sizes(self, input: Tensors, layout: int) -> None:
        """Refuse sets of one value where torch's namesake does."""
        raise NotImplementedError

    def forward(self, input: Input) -> Any:
        if type(input) is not Tensor and (proxy := find_proxy(input)) is not None:
            return record_call(self, proxy, input)
        tensors, layout, ndim = check_form(input, self.layout)
        batched = self._batched_ndim
        if batched is None or ndim == batched:
            return self._run(self._checked_call(tensors, layout, ndim))
        check_ndim(ndim, (batched - 1, batched))
        if self.channel_dim % batched:  # so that an error shows the caller's own shape
            check_channels(tensors, layout, ndim, self.channel_dim % batched - 1, self._channels())
        entry = tuple([part.unsqueeze(0) for part in tensors])
        y = self._run(self._checked_call(entry, layout, batched))
        return y.squeeze(0) if isinstance(y, Tensor) else (y[0].squeeze(0), y[1].squeeze(0))

    _forward = forward

    def _checked_call(self, input: Tensors, layout: int, ndim: int) -> Call:
        check_channels(input, layout, ndim, self.channel_dim, self._channels())
        call = self._describe(input, layout, self.channel_dim % ndim)
        self._check_sizes(input, layout)
        return call

    def _describe(self, input: Tensors, layout: int, channel_dim: int) -> Call:
        members = self._channels_per_group()
        settings = group_settings(layout, channel_dim, self.eps, self._statistic(), members)
        return Call(input, settings, weight=self._parameter("weight"), bias=self._parameter("bias"))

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
        self._set_up(
            eps,
            affine,
            device,
            dtype,
            bias=bias,
            whiten=whiten,
            circular=circular,
            layout=layout,
            channel_dim=channel_dim,
            activation=activation,
        )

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
        self._set_up(
            eps,
            affine,
            device,
            dtype,
            bias=bias,
            whiten=whiten,
            circular=circular,
            layout=layout,
            channel_dim=channel_dim,
            activation=activation,
        )

    def _channels(self) -> int:
        return self.num_features

    def _channels_per_group(self) -> int:
        return 1

    def _check_sizes(self, input: Tensors, layout: int) -> None:
        if count_values(input, layout) == input[0].shape[0] * self.num_features > 0:
            raise ValueError(
                f"Expected more than 1 spatial element, got input of shape {tuple(input[0].shape)}"
            )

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

"""The native group and instance norms."""

import torch
from torch.types import Device

from .._core.call import GROUP, Form, Spec, State, count_samples
from .._core.checks import (
    check_batch_axis,
    check_count,
    check_eps,
    check_groups,
    check_layout,
    tensors_in,
)
from .._core.forms import (
    Input,
    as_input,
    check_channels,
    check_group_sizes,
    check_input,
    check_ndim,
    check_parts,
)
from .activation import Activation, activation_of, normalize_and_activate
from .native import NativeNorm

_DEFAULTS = {"whiten": True, "circular": False, "layout": None, "channel_dim": 1}


class ComplexGroupNorm(NativeNorm):
    """Whitens each group of channels in each entry of the batch, which is axis 0.

    With the mean and the 2x2 covariance V of a group's values, and parameters for each channel::

        output = activation(weight (V + eps I)^(-1/2) (input - mean) + bias)

    Input and output are those of :class:`ComplexBatchNorm`, and so are the other arguments.

    Args:
        num_groups: It must divide ``num_channels``.
        num_channels: The number of complex channels C, in every layout.

    Example:
        >>> cn.ComplexGroupNorm(2, 4)(torch.randn(1, 4, 100, dtype=torch.complex64)).shape
        torch.Size([1, 4, 100])
    """

    _replaces = ("group", "instance")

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
        self._set_up_channels(
            eps=eps,
            affine=affine,
            bias=bias,
            whiten=whiten,
            circular=circular,
            layout=layout,
            channel_dim=channel_dim,
            activation=activation,
            device=device,
            dtype=dtype,
        )
        self.reset_parameters()

    def _channels(self) -> int:
        return self.num_channels

    def _compute(self, input: Input) -> Input:
        self._check_new_weight()
        parts, layout, _ = check_parts(input, check_layout(self.layout))
        form = Form(layout, self.channel_dim, self.num_channels)
        if count_samples(parts, layout) == self.num_groups:
            check_group_sizes(check_input(input, form)[0], layout, self.num_groups)
        spec, state = self._describe()
        return normalize_and_activate(as_input(parts), form, spec, state, activation_of(self))

    def _describe(self) -> tuple[Spec, State]:
        members = check_groups(self.num_groups, self.num_channels)
        return Spec(check_eps(self.eps), self._statistic(), GROUP, members), self._affine_state()

    def extra_repr(self) -> str:
        return self._repr_of(
            f"{self.num_groups}, {self.num_channels}", ("eps", "affine"), **_DEFAULTS
        )


class ComplexInstanceNorm(NativeNorm):
    """Whitens each channel in each entry of the batch, which is axis 0.

    This is :class:`ComplexGroupNorm` with one channel in each group. It has no running statistics,
    and as in torch, ``affine`` is off by default.

    Example:
        >>> cn.ComplexInstanceNorm(4)(torch.randn(1, 4, 100, dtype=torch.complex64)).shape
        torch.Size([1, 4, 100])
    """

    _replaces = ("group", "instance")
    _batched_ndim: int | None = None  # if set, input with one axis less is a single entry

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
        self._set_up_channels(
            eps=eps,
            affine=affine,
            bias=bias,
            whiten=whiten,
            circular=circular,
            layout=layout,
            channel_dim=channel_dim,
            activation=activation,
            device=device,
            dtype=dtype,
        )
        self.reset_parameters()

    def _channels(self) -> int:
        return self.num_features

    def _compute(self, input: Input) -> Input:
        self._check_new_weight()
        parts, layout, ndim = check_parts(input, check_layout(self.layout))
        if (batched := self._batched_ndim) is not None and ndim != batched:
            check_ndim(ndim, (batched - 1, batched))
            if axis := self.channel_dim % batched:  # so that an error shows the caller's own shape
                check_channels(parts, Form(layout, axis - 1), self.num_features)
            batch = self._compute(as_input(tuple([part.unsqueeze(0) for part in parts])))
            return as_input(tuple([part.squeeze(0) for part in tensors_in(batch)]))
        form = Form(layout, self.channel_dim, self.num_features)
        if ndim > 1 and count_samples(parts, layout) == parts[0].shape[0] * self.num_features > 0:
            shape = tuple(check_input(input, form)[0][0].shape)
            raise ValueError(f"Expected more than 1 spatial element, got input of shape {shape}")
        spec, state = self._describe()
        return normalize_and_activate(as_input(parts), form, spec, state, activation_of(self))

    def _describe(self) -> tuple[Spec, State]:
        return Spec(check_eps(self.eps), self._statistic(), GROUP), self._affine_state()

    def extra_repr(self) -> str:
        return self._repr_of(str(self.num_features), ("eps", "affine"), **_DEFAULTS)


class ComplexInstanceNorm1d(ComplexInstanceNorm):
    """:class:`ComplexInstanceNorm` for complex shapes ``(N, C, L)`` and ``(C, L)``.

    Example:
        >>> cn.ComplexInstanceNorm1d(4)(torch.randn(2, 4, 5, dtype=torch.complex64)).shape
        torch.Size([2, 4, 5])
    """

    _batched_ndim = 3


class ComplexInstanceNorm2d(ComplexInstanceNorm):
    """:class:`ComplexInstanceNorm` for complex shapes ``(N, C, H, W)`` and ``(C, H, W)``.

    Example:
        >>> cn.ComplexInstanceNorm2d(4)(torch.randn(2, 4, 5, 5, dtype=torch.complex64)).shape
        torch.Size([2, 4, 5, 5])
    """

    _batched_ndim = 4


class ComplexInstanceNorm3d(ComplexInstanceNorm):
    """:class:`ComplexInstanceNorm` for complex shapes ``(N, C, D, H, W)`` and ``(C, D, H, W)``.

    Example:
        >>> cn.ComplexInstanceNorm3d(4)(torch.randn(2, 4, 5, 5, 5, dtype=torch.complex64)).shape
        torch.Size([2, 4, 5, 5, 5])
    """

    _batched_ndim = 5

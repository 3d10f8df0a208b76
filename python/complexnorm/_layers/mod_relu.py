"""The modReLU layer."""

import math
from numbers import Real
from typing import Any

import torch
from torch import nn
from torch.types import Device

from .._core.call import Form
from .._core.checks import check_count, check_integer, check_layout
from .._core.forms import Input
from .._dispatch.mod_relu import check_and_run
from .base import (
    Cast,
    NativeLayer,
    assign,
    check_dtype,
    complex_values_error,
    keeping_state_real,
    real_dtype,
)


class ModReLU(NativeLayer):
    """Computes ``max(0, abs(z) + bias) z / abs(z)``, which keeps the phase, and 0 at z = 0.

    Args:
        num_features: 1 for one bias, or the number of complex channels C for one each.
        init: The initial bias.
        device: Where to put the bias.
        dtype: The precision of the bias, which is always real.
        layout: ``"last"`` for real ``(N, C, ..., 2)``, ``"halves"`` for real ``(N, 2C, ...)``.
        channel_dim: The channel axis of the complex shape.

    Example:
        >>> cn.ModReLU(init=-1.0)(torch.tensor([0.5j, 3j])).tolist()
        [0j, 2j]
    """

    num_features: int
    init: float
    layout: str | None
    channel_dim: int
    bias: nn.Parameter

    def __init__(
        self,
        num_features: int = 1,
        init: float = 0.0,
        device: Device = None,
        dtype: torch.dtype | None = None,
        *,
        layout: str | None = None,
        channel_dim: int = 1,
    ) -> None:
        super().__init__()
        check_layout(layout)
        if not isinstance(init, Real):
            raise TypeError(f"init must be a real number, got {init!r}")
        if not math.isfinite(init):
            raise ValueError(f"init must be finite, got {init}")
        self.num_features, self.init = check_count("num_features", num_features), float(init)
        self.layout, self.channel_dim = layout, check_integer("channel_dim", channel_dim)
        real = real_dtype(check_dtype(dtype))
        self.bias = nn.Parameter(torch.empty(self.num_features, device=device, dtype=real))
        self.reset_parameters()

    def reset_parameters(self) -> None:
        assign(self.bias, self.init)

    def _compute(self, input: Input) -> Input:
        return check_and_run(input, Form(check_layout(self.layout), self.channel_dim), self.bias)

    def _apply(self, fn: Cast, recurse: bool = True) -> Any:
        return super()._apply(keeping_state_real(self, fn), recurse)

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *rest: Any) -> None:
        if error := complex_values_error(self, state_dict, prefix):
            rest[-1].append(error)  # load_state_dict raises these, strict or not
        else:
            super()._load_from_state_dict(state_dict, prefix, *rest)

    def extra_repr(self) -> str:
        settings = self._changed_settings(layout=None, channel_dim=1)
        return ", ".join([f"num_features={self.num_features}", *settings])

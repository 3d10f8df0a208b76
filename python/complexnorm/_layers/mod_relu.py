"""The modReLU layer."""

import math
from numbers import Real
from typing import Any

import torch
from torch import Tensor, nn
from torch.types import Device

from .._core.checks import check_count, check_integer, check_layout
from .._core.input import Input
from .._routes.mod_relu import mod_relu
from .base import Cast, assign, check_dtype, complex_values_error, keeping_state_real, real_dtype
from .fx import find_proxy, record_call


class ModReLU(nn.Module):
    """Computes ``max(0, abs(z) + bias) z / abs(z)``, which keeps the phase, and 0 at z = 0.

    Args:
        num_features: 1 for one bias, or the number of complex channels C for one each.
        init: The initial bias.
        device: Where to put the bias.
        dtype: The precision of the bias, which is always real.
        layout: ``"last"`` for real ``(N, C, ..., 2)``, ``"halves"`` for real ``(N, 2C, ...)``.
        channel_dim: The channel axis of the complex shape.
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

    def forward(self, input: Input, imag: Tensor | None = None) -> Any:
        x: Any = input if imag is None else (input, imag)
        if type(x) is not Tensor and (proxy := find_proxy(x)) is not None:
            return record_call(self, proxy, x)
        return mod_relu(x, self.bias, layout=self.layout, channel_dim=self.channel_dim)

    _forward = forward

    def _apply(self, fn: Cast, recurse: bool = True) -> Any:
        return super()._apply(keeping_state_real(self, fn), recurse)

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *rest: Any) -> None:
        if error := complex_values_error(self, state_dict, prefix):
            rest[-1].append(error)  # load_state_dict raises these, strict or not
        else:
            super()._load_from_state_dict(state_dict, prefix, *rest)

    def extra_repr(self) -> str:
        defaults = {"layout": None, "channel_dim": 1}
        changed = [name for name, default in defaults.items() if getattr(self, name) != default]
        settings = [f"{name}={getattr(self, name)!r}" for name in changed]
        return ", ".join([f"num_features={self.num_features}", *settings])

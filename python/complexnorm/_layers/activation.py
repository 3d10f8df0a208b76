"""A layer's activation: applied by the kernels where they can stand in for it, and else called."""

from collections.abc import Callable

import torch
from torch import Tensor, nn

from .._core.call import Call, Settings
from .._core.checks import Input
from .._core.packing import Tensors
from .._core.torch_private import call_is_only_forward
from .._libraries.constructors import Device
from .._reference.forms import join_parts, split_parts
from .._routes.inplace import PLAIN_RELU
from .._routes.normalize import run_in_steps
from .base import ComplexNorm, real_dtype

Activation = nn.ReLU | nn.LeakyReLU | nn.PReLU

# A subclass can be fused too, unless it has a forward of its own.
_FUSABLE = (nn.ReLU.forward, nn.LeakyReLU.forward, nn.PReLU.forward)


def check_activation(activation: object, channels: int, inplace: bool) -> None:
    if getattr(type(activation), "forward", None) not in _FUSABLE:
        raise TypeError(
            f"activation must be None, nn.ReLU(), nn.LeakyReLU() or nn.PReLU(), got {activation!r}"
        )
    if isinstance(activation, nn.PReLU):
        if activation.num_parameters not in (1, channels):
            raise ValueError(
                f"activation must have 1 or {channels} slopes, one for each complex channel, got "
                f"{activation.num_parameters}"
            )
    elif inplace and getattr(activation, "negative_slope", 0) == 0:
        raise ValueError(PLAIN_RELU)


def placed_with_state(
    activation: Activation | None, device: Device, dtype: torch.dtype | None
) -> Activation | None:
    if activation is not None and (device is not None or dtype is not None):
        activation.to(device=device, dtype=dtype and real_dtype(dtype))
    return activation


class ActivatedNorm(ComplexNorm):
    """A layer that may have an activation of its own."""

    activation: Activation | None

    def _run(self, call: Call) -> Input:
        """The activation is looked at in every call, as it may have been changed or replaced."""
        activation = self._modules.get("activation")  # getattr is ten times slower for a module
        if activation is None and (activation := self.activation) is None:
            return self._compute(call)
        if isinstance(activation, nn.Module) and not (
            type(activation).forward in _FUSABLE and call_is_only_forward(activation)
        ):

            def both(call: Call) -> Tensors:
                y = self._compute(call)
                return call_activation(
                    activation, y if isinstance(y, tuple) else (y,), call.settings
                )

            return run_in_steps(call, both)
        check_activation(activation, self._channels(), call.settings.inplace)
        if isinstance(activation, nn.PReLU):
            call.slope = (activation.weight,)
        elif isinstance(activation, nn.LeakyReLU):
            call.settings.negative_slope = activation.negative_slope
        else:
            call.settings.negative_slope = 0.0
        return self._compute(call)


def call_activation(
    activation: Callable[[Tensor], Tensor], output: Tensors, settings: Settings
) -> Tensors:
    """Once, on a real (N, C, ..., 2), so that PReLU finds the channels and hooks run once."""
    re, im = split_parts(output, settings)
    x = torch.stack((re, im), -1).movedim(settings.channel_dim, 1)
    # Unlike the kernels, torch's PReLU takes only input of its own dtype.
    dtype = activation.weight.dtype if isinstance(activation, nn.PReLU) else x.dtype
    y = activation(x.to(dtype)).to(x.dtype).movedim(1, settings.channel_dim)
    pair = torch.empty_like(re).copy_(y[..., 0]), torch.empty_like(im).copy_(y[..., 1])
    return join_parts(pair, output, settings)

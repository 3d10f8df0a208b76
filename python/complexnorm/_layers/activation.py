"""The activations that the kernels can apply themselves."""

from torch import nn

from .._core.packing import Tensors
from .._routes.inplace import PLAIN_RELU

Activation = nn.ReLU | nn.LeakyReLU | nn.PReLU

# The kernels stand in for the activation's forward, so a subclass must not have one of its own.
_FUSABLE = (nn.ReLU.forward, nn.LeakyReLU.forward, nn.PReLU.forward)


def slopes_of(activation: object, channels: int, inplace: bool) -> tuple[Tensors, float | None]:
    """Check an activation, and return its learned slope or else its fixed one."""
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
        return (activation.weight,), None
    negative_slope = activation.negative_slope if isinstance(activation, nn.LeakyReLU) else 0.0
    if inplace and negative_slope == 0:
        raise ValueError(PLAIN_RELU)
    return (), negative_slope

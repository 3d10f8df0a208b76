"""modReLU in torch's own operations. torch.fx and TorchScript take it, so it tests no tensor."""

import torch
from torch import Tensor


def on_parts(re: Tensor, im: Tensor, bias: Tensor) -> tuple[Tensor, Tensor]:
    """`bias` is shaped to broadcast, and has the dtype of the parts."""
    # Dividing by the larger part keeps the squares in range. Zero becomes 1, and is masked below.
    size = torch.maximum(re.abs(), im.abs()).detach()
    is_zero = size == 0
    size = size + is_zero
    a, b = re / size + is_zero, im / size
    length = (a * a + b * b).sqrt()
    is_off = is_zero | (length * size + bias <= 0)
    gain = bias / length
    return (re + gain * a).masked_fill(is_off, 0), (im + gain * b).masked_fill(is_off, 0)


def along_axis(values: Tensor, x: Tensor, axis: int) -> Tensor:
    """Shape one value for each channel, or one for all, to broadcast over `x`."""
    later_axes = (-1 - axis) if axis < 0 else x.dim() - 1 - axis
    return values.reshape([-1] + [1] * later_axes)

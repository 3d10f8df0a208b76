"""The work on each sample: centre and scale it, multiply by one matrix, and activate."""

import torch
from torch import Tensor

from .._core.call import Call, optional
from .forms import along_channels
from .statistics import Statistics, float64


def _frame_scale(whitening: Tensor) -> Tensor:
    """For each part, a power of two near the inverse of its spread, and at most 1."""
    xx, xy, yx, yy = whitening.detach().abs().flatten(1).unbind(1)
    inverse_spread = (xx * yy - xy * yx)[:, None] / torch.stack([yy + xy, yx + xx], dim=1)
    return torch.pow(2.0, inverse_spread.log2().floor().clamp(-126, 0))


def apply(re: Tensor, im: Tensor, statistics: Statistics, call: Call) -> tuple[Tensor, Tensor]:
    real = torch.promote_types(re.dtype, torch.float32)
    settings = call.settings
    weight, bias, slope = optional(call.weight), optional(call.bias), optional(call.slope)

    def spread(per_channel: Tensor) -> Tensor:
        return along_channels(per_channel.to(real).to(re.device), re, settings)

    gain = statistics.whitening
    if weight is not None:
        gain = float64(weight) @ gain if weight.ndim == 3 else float64(weight)[:, :, None] * gain
    scale = _frame_scale(statistics.whitening)
    held = statistics.mean.detach().to(real).double()  # the rest of the mean goes in the offset
    offset = (gain * (held - statistics.mean)[:, None]).sum(2)
    if bias is not None:
        offset = offset + float64(bias)
    matrix, shift = gain / scale[:, None], held * scale

    u, v = (x.to(real) * spread(scale[:, k]) - spread(shift[:, k]) for k, x in enumerate((re, im)))
    leak = settings.negative_slope if slope is None else spread(slope)
    outputs = []
    for k in range(2):
        y = u * spread(matrix[:, k, 0]) + (v * spread(matrix[:, k, 1]) + spread(offset[:, k]))
        outputs.append(_activate(y, leak).to(re.dtype))
    return outputs[0], outputs[1]


def _activate(y: Tensor, slope: Tensor | float | None) -> Tensor:
    if slope is None:
        return y
    if not isinstance(slope, Tensor) and slope == 0:
        return y.relu()  # which masks an infinity or a NaN gradient, where a product would not
    return torch.where(y > 0, y, y * slope)

"""The norms' arithmetic for `for_inference` and ONNX, in float32 and the commonest operators.

torch.fx traces it, so it tests no tensor.
"""

import math

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ..._core.call import (
    BATCH,
    CIRCULAR,
    HALVES,
    RMS,
    ROWS,
    SPLIT,
    WHITEN,
    Call,
    Spec,
    State,
    channels_of,
    moments_are_about_zero,
)
from ..._core.forms import join_parts, split_axis, split_parts
from ..._core.packing import Tensors
from ..._core.torch_private import paused_jit_trace
from .algebra import diagonal_matrix
from .statistics import running_whitening

_STATISTICS = {WHITEN: "whiten", SPLIT: "split", CIRCULAR: "circular", RMS: "circular"}


def whitening_for(spec: Spec, state: State, channels: int, first_axis: int) -> nn.Module:
    """`state` is in native shapes. A per-sample norm pools the axes from `first_axis` on."""
    tensors = state.running_mean + state.weight + state.bias
    like = torch.empty(0)
    if tensors:
        like = tensors[0].new_empty(0, dtype=torch.promote_types(tensors[0].dtype, torch.float32))
    if spec.pooling == BATCH:
        return Whitening(spec, state, channels, like)
    return PerSampleWhitening(spec, state, channels, first_axis, like)


def forward(call: Call) -> Tensors:
    """Compute a call in as few operations as may be, for a graph that will never train."""
    input, form, spec, _ = call
    dim = form.channel_dim
    # What depends on the state alone is to be a constant of the graph, or to be folded into one.
    with torch.no_grad(), paused_jit_trace():
        state, channels = call.state.unpacked(spec), int(channels_of(input, form))
        whitening = whitening_for(spec, state, channels, dim if spec.pooling == ROWS else 1)
        slope = state.slope[0].expand(channels).repeat(2) if state.slope else None
    x = input[0] if form.layout == HALVES else torch.cat(split_parts(input, form), dim)
    y = whitening.forward(x, dim).to(x.dtype)
    if slope is not None:
        y = torch.where(y < 0, y * along_axis(slope.to(y.dtype), y, dim), y)
    elif spec.negative_slope is not None:
        y = F.leaky_relu(y, spec.negative_slope) if spec.negative_slope else y.relu()
    if form.layout == HALVES:
        return (y,)
    re, im = y.split(channels, dim)
    return join_parts((re.clone(), im.clone()), input, form)  # torch forbids writing to splits


def affine_map(
    spec: Spec, state: State, channels: int, like: Tensor
) -> tuple[Tensor, Tensor, Tensor]:
    """Return each channel's matrix, mean and offset, for y = matrix (x - mean) + offset.

    They leave out statistics that come from the input, and have the dtype and device of `like`.
    """
    zeros = like.new_zeros(channels, 2)
    matrix = state.weight[0].to(like.dtype) if state.weight else zeros + 1
    if matrix.ndim < 3:  # not by diag_embed, which the ONNX exporter does not fold into a constant
        xx, yy = (zeros + matrix.reshape(channels, -1)).unbind(1)
        matrix = diagonal_matrix(xx, yy).movedim(2, 0)
    mean = state.running_mean[0] if not spec.batch_statistics and spec.centre else zeros
    if not spec.batch_statistics and spec.scale:
        whitening = running_whitening(state.running_cov[0].movedim(0, -1), spec).movedim(-1, 0)
        matrix = (matrix.unsqueeze(3) * whitening.to(like).unsqueeze(1)).sum(2)
    return matrix.to(like), mean.to(like), state.bias[0].to(like) if state.bias else zeros


def _normalized(
    re: Tensor,
    im: Tensor,
    statistic: str,
    eps: float,
    about_mean: bool,
    centre: bool,
    scale: bool,
    correction: int,
) -> tuple[Tensor, Tensor]:
    """Normalise along the last axis, with nothing that float32 overflows or cancels needlessly.

    The moments are about the mean or about zero. `centre` and `scale` choose what is applied.
    """
    # This widens 16-bit parts, and leaves room for differences and for their reciprocals.
    sixteenth = re.new_full([1], 1 / 16, dtype=torch.float32)
    re, im = re * sixteenth, im * sixteenth
    given_re, given_im = re, im
    if about_mean:  # this difference is exact where the mean is large
        re, im = re - re[..., :1], im - im[..., :1]
    least = min(max(math.sqrt(eps), 1e-30), 1e30) / 16
    size_re, size_im = (
        re.abs().amax(-1, True).clamp(min=least),
        im.abs().amax(-1, True).clamp(min=least),
    )
    if statistic != "split":
        size_re = size_im = torch.maximum(size_re, size_im)
    re, im = re / size_re, im / size_im
    if about_mean:
        re, im = re - re.mean(-1, True), im - im.mean(-1, True)
    keeps_mean = about_mean and not centre
    x_re, x_im = (given_re / size_re, given_im / size_im) if keeps_mean else (re, im)
    if not scale:
        return x_re * size_re * 16, x_im * size_im * 16

    a, d = _covariance(re, re, correction), _covariance(im, im, correction)
    e = _relative_eps(least, size_re)
    if statistic == "split":
        return x_re / (a + e).sqrt(), x_im / (d + _relative_eps(least, size_im)).sqrt()
    if statistic == "circular":
        deviation = (a + d + e).sqrt()
        return x_re / deviation, x_im / deviation
    # With im = k re + rest, the determinant a d - b^2 is a times the variance of the rest. So the
    # formula of `inverse_root` can be written without a difference, but for that in the rest.
    b = _covariance(re, im, correction)
    positive_a = a.clamp(min=1e-30)
    k = b / positive_a
    rest = im - k * re
    # A second projection takes out what the rounding of k and of the means has left.
    rest = rest - _covariance(re, rest, correction) / positive_a * re
    rest = rest - rest.mean(-1, True) if about_mean else rest
    x_rest = x_im - k * x_re if keeps_mean else rest
    rest_variance = _covariance(rest, rest, correction)
    s = (a * rest_variance + e * (a + d + e)).sqrt()
    divisor = s * (a + d + 2 * (e + s)).sqrt()
    y_re = (rest_variance + e + s) * x_re - b * x_rest
    y_im = a * x_rest + (e + s) * x_im
    return y_re / divisor, y_im / divisor


def _covariance(x: Tensor, y: Tensor, correction: int) -> Tensor:
    return (
        (x * y).sum(-1, True) / (x.size(-1) - correction) if correction else (x * y).mean(-1, True)
    )


def _relative_eps(least_size: float, size: Tensor) -> Tensor:
    """eps in units of the size's square, but not so small that it underflows."""
    ratio = (least_size / size).clamp(min=1e-12)
    return ratio * ratio


class Whitening(nn.Module):
    """Subtracts the mean, and applies one matrix and offset."""

    mean: Tensor
    own: Tensor
    other: Tensor
    offset: Tensor
    swap: Tensor

    def __init__(self, spec: Spec, state: State, channels: int, like: Tensor) -> None:
        """`state` is in native shapes. Ours gets the dtype and device of `like`."""
        super().__init__()
        self.from_batch, self.eps = spec.batch_statistics, float(spec.eps)
        self.statistic, self.correction = _STATISTICS[spec.statistic], spec.correction
        self.centre, self.scale = spec.centre, spec.scale
        # A layer without state has no device to put a matrix on.
        self.has_state = bool(state.running_cov + state.weight + state.bias)
        matrix, mean, offset = affine_map(spec, state, channels, like)
        (xx, xy), (yx, yy) = matrix.permute(1, 2, 0)
        # All are laid out as halves. A row of the matrix multiplies the part itself, or the other.
        buffers = {
            "mean": mean.t().flatten(),
            "own": torch.cat([xx, yy]),
            "other": torch.cat([xy, yx]),
            "offset": offset.t().flatten(),
        }
        for name, value in buffers.items():
            self.register_buffer(name, value.detach().clone())
        self.register_buffer("swap", torch.arange(2 * channels, device=like.device).roll(channels))

    def forward(self, x: Tensor, channel_dim: int) -> Tensor:
        """On halves. The result is at least as wide as the state."""
        if self.from_batch:
            centred = self._whitened(x, channel_dim)
        else:
            centred = x - along_axis(self.mean, x, channel_dim)
        if not self.has_state:
            return centred
        swapped = centred.index_select(channel_dim, self.swap)
        mixed = swapped * along_axis(self.other, x, channel_dim) + along_axis(
            self.offset, x, channel_dim
        )
        return centred * along_axis(self.own, x, channel_dim) + mixed

    def _whitened(self, x: Tensor, channel_dim: int) -> Tensor:
        moved = x.transpose(0, channel_dim)
        re, im = moved.flatten(1).chunk(2)
        re, im = _normalized(
            re, im, self.statistic, self.eps, True, self.centre, self.scale, self.correction
        )
        return torch.cat([re, im]).reshape_as(moved).transpose(0, channel_dim)


class PerSampleWhitening(nn.Module):
    """A group, instance, layer or RMS norm."""

    coefficients: Tensor

    def __init__(
        self, spec: Spec, state: State, channels: int, first_axis: int, like: Tensor
    ) -> None:
        """The axes before `first_axis` are not pooled. The rest is as in `Whitening`."""
        super().__init__()
        self.first_axis, self.channels = first_axis, channels
        self.sets = 1 if spec.pooling == ROWS else channels // spec.set_channels
        self.statistic, self.eps = _STATISTICS[spec.statistic], float(spec.eps)
        self.centre, self.scale = not moments_are_about_zero(spec), spec.scale
        self.has_state = bool(state.weight + state.bias)
        weight, _, bias = affine_map(spec, state, channels, like)
        coefficients = torch.cat([weight.flatten(1), bias], 1).t().unsqueeze(-1)
        self.register_buffer("coefficients", coefficients.detach().contiguous())

    def forward(self, x: Tensor, channel_dim: int) -> Tensor:
        """On halves."""
        re, im = x.transpose(self.first_axis, channel_dim).chunk(2, self.first_axis)
        y_re, y_im = self._on_entries(re.flatten(self.first_axis), im.flatten(self.first_axis))
        y = torch.cat([y_re.reshape_as(re), y_im.reshape_as(im)], self.first_axis)
        return y.transpose(self.first_axis, channel_dim)

    def _on_entries(self, re: Tensor, im: Tensor) -> tuple[Tensor, Tensor]:
        re, im = _in_runs(re, self.sets), _in_runs(im, self.sets)
        re, im = _normalized(
            re, im, self.statistic, self.eps, self.centre, self.centre, self.scale, 0
        )
        if not self.has_state:
            return re, im
        re, im = _in_runs(re.flatten(-2), self.channels), _in_runs(im.flatten(-2), self.channels)
        c = self.coefficients
        return c[0] * re + c[1] * im + c[4], c[2] * re + c[3] * im + c[5]


def _in_runs(x: Tensor, count: int) -> Tensor:
    return split_axis(x, -1, [count, -1])


def on_parts(re: Tensor, im: Tensor, bias: Tensor) -> tuple[Tensor, Tensor]:
    """`bias` is shaped to broadcast, and has the dtype of the parts."""
    # Dividing by the larger part keeps the squares in range. Zero becomes 1, and is masked below.
    size = torch.maximum(re.abs(), im.abs()).detach()
    is_zero = size == 0
    size = size.masked_fill(is_zero, 1)
    a, b = (re / size).masked_fill(is_zero, 1), im / size
    length = (a * a + b * b).sqrt()
    is_off = torch.logical_or(is_zero, length * size + bias <= 0)
    gain = bias / length
    return (re + gain * a).masked_fill(is_off, 0), (im + gain * b).masked_fill(is_off, 0)


def along_axis(values: Tensor, x: Tensor, axis: int) -> Tensor:
    """Shape one value for each channel, or one for all, to broadcast over `x`."""
    later_axes = (-1 - axis) if axis < 0 else x.dim() - 1 - axis
    return values.reshape([-1] + [1] * later_axes)

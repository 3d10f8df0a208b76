"""The norms' arithmetic for `for_inference` and ONNX. torch.fx traces it, so it tests no tensor."""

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
from ..._core.forms import join_parts, split_parts
from ..._core.packing import Tensors
from ..._core.torch_private import paused_jit_trace
from .statistics import FLOAT64_FLOOR, inverse_root, running_whitening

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


def _weight_and_bias(state: State, channels: int, like: Tensor) -> tuple[Tensor, Tensor]:
    """Matrices and vectors in float64, whatever `state` has of them in native shapes."""
    zeros = like.new_zeros(channels, 2, dtype=torch.float64)
    weight = state.weight[0].double() if state.weight else zeros + 1
    if weight.ndim < 3:
        weight = (zeros + weight.reshape(channels, -1)).diag_embed()
    return weight, state.bias[0].double() if state.bias else zeros


def _whitened_parts(
    re: Tensor, im: Tensor, moments: list[Tensor], statistic: str, eps: float, floor: float
) -> tuple[Tensor, Tensor]:
    """`moments` are xx, xy, yy. This is `as_used` again, in a form that TorchScript takes."""
    xx, xy, yy = moments
    if statistic != "whiten":
        xy = xy * 0
    if statistic == "circular":
        xx = xx + yy
        yy = xx
    root = inverse_root(xx, xy, yy, eps, floor)
    return root[0, 0] * re + root[0, 1] * im, root[1, 0] * re + root[1, 1] * im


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
        self.from_batch, self.eps, self.floor = (
            spec.batch_statistics,
            float(spec.eps),
            FLOAT64_FLOOR,
        )
        self.statistic, self.correction = _STATISTICS[spec.statistic], spec.correction
        self.centre, self.scale = spec.centre, spec.scale
        # A layer without state has no device to put a matrix on.
        self.has_state = bool(state.running_cov + state.weight + state.bias)
        matrix, offset = _weight_and_bias(state, channels, like)
        mean = torch.zeros_like(offset)
        if not self.from_batch:
            whitening = running_whitening(state.running_cov[0].movedim(0, -1), spec)
            mean = state.running_mean[0].double() if self.centre else mean
            matrix = matrix @ whitening.movedim(-1, 0) if self.scale else matrix
        (xx, xy), (yx, yy) = matrix.permute(1, 2, 0)
        # All are laid out as halves. A row of the matrix multiplies the part itself, or the other.
        buffers = {
            "mean": mean.t().flatten(),
            "own": torch.cat([xx, yy]),
            "other": torch.cat([xy, yx]),
            "offset": offset.t().flatten(),
        }
        for name, value in buffers.items():
            self.register_buffer(name, value.detach().to(like.dtype, copy=True))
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
        moved = x.double().transpose(0, channel_dim)
        rows = moved.flatten(1)
        centred = rows - rows.mean(1, keepdim=True)
        rows = centred if self.centre else rows
        if self.scale:
            re, im = centred.chunk(2)
            freedom = rows.size(1) - self.correction
            moments = [p.sum(1, keepdim=True) / freedom for p in (re * re, re * im, im * im)]
            re, im = rows.chunk(2)
            re, im = _whitened_parts(re, im, moments, self.statistic, self.eps, self.floor)
            rows = torch.cat([re, im])
        return rows.reshape_as(moved).transpose(0, channel_dim)


class PerSampleWhitening(nn.Module):
    """A group, instance, layer or RMS norm, in float64."""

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
        self.floor, self.has_state = FLOAT64_FLOOR, bool(state.weight + state.bias)
        weight, bias = _weight_and_bias(state, channels, like)
        coefficients = torch.cat([weight.flatten(1), bias], 1).t().unsqueeze(-1)
        self.register_buffer("coefficients", coefficients.detach().to(like.dtype).contiguous())

    def forward(self, x: Tensor, channel_dim: int) -> Tensor:
        """On halves."""
        re, im = x.double().transpose(self.first_axis, channel_dim).chunk(2, self.first_axis)
        y_re, y_im = self._normalized(re.flatten(self.first_axis), im.flatten(self.first_axis))
        y = torch.cat([y_re.reshape_as(re), y_im.reshape_as(im)], self.first_axis)
        return y.transpose(self.first_axis, channel_dim)

    def _normalized(self, re: Tensor, im: Tensor) -> tuple[Tensor, Tensor]:
        re, im = re.unflatten(-1, (self.sets, -1)), im.unflatten(-1, (self.sets, -1))
        if self.centre:
            re, im = re - re.mean(-1, keepdim=True), im - im.mean(-1, keepdim=True)
        if self.scale:
            moments = [p.mean(-1, keepdim=True) for p in (re * re, re * im, im * im)]
            re, im = _whitened_parts(re, im, moments, self.statistic, self.eps, self.floor)
        if not self.has_state:
            return re, im
        re = re.flatten(-2).unflatten(-1, (self.channels, -1))
        im = im.flatten(-2).unflatten(-1, (self.channels, -1))
        c = self.coefficients
        return c[0] * re + c[1] * im + c[4], c[2] * re + c[3] * im + c[5]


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

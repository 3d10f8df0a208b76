"""The layers that `for_inference` puts in. torch.fx traces through them, so they test no tensor."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.jit import is_scripting  # type: ignore[attr-defined]

from .._core.call import CIRCULAR, RMS, ROWS, SPLIT, WHITEN, Call, moments_are_about_zero
from .._core.checks import check_form
from .._core.torch_private import RealBatchNorm, is_jit_tracing
from .._drop_ins.styles import bind, call_in_style
from .._reference.statistics import FLOAT64_FLOOR, inverse_root, running_whitening


def _spread(values: Tensor, x: Tensor, channel_dim: int) -> Tensor:
    """One value for each channel, in the shape that broadcasts over `x`."""
    later_axes = (-1 - channel_dim) if channel_dim < 0 else x.dim() - 1 - channel_dim
    return values.reshape([-1] + [1] * later_axes)


def weight_and_bias(call: Call, channels: int, like: Tensor) -> tuple[Tensor, Tensor]:
    """Matrices and vectors in float64, whatever `call` has of them in native shapes."""
    zeros = like.new_zeros(channels, 2, dtype=torch.float64)
    weight = call.weight[0].double() if call.weight else zeros + 1
    if weight.ndim < 3:
        weight = (zeros + weight.reshape(channels, -1)).diag_embed()
    return weight, call.bias[0].double() if call.bias else zeros


def whitened(
    re: Tensor, im: Tensor, moments: list[Tensor], statistic: str, eps: float, floor: float
) -> tuple[Tensor, Tensor]:
    """`moments` has the entries xx, xy and yy. TorchScript cannot read the statistics' numbers."""
    xx, xy, yy = moments
    if statistic != "whiten":
        xy = xy * 0
    if statistic == "circular":
        xx = xx + yy
        yy = xx
    root = inverse_root(xx, xy, yy, eps, floor)
    return root[0, 0] * re + root[0, 1] * im, root[1, 0] * re + root[1, 1] * im


STATISTICS = {WHITEN: "whiten", SPLIT: "split", CIRCULAR: "circular", RMS: "circular"}


class Whitening(nn.Module):
    """Subtracts the mean, and applies one matrix and offset."""

    mean: Tensor
    own: Tensor
    other: Tensor
    offset: Tensor
    swap: Tensor

    def __init__(self, call: Call, channels: int, like: Tensor) -> None:
        """`call` has its state in native shapes. Ours gets the dtype and device of `like`."""
        super().__init__()
        settings = call.settings
        self.from_batch, self.eps, self.floor = (
            settings.batch_statistics,
            float(settings.eps),
            FLOAT64_FLOOR,
        )
        self.statistic, self.correction = STATISTICS[settings.statistic], settings.correction
        self.centre, self.scale = settings.centre, settings.scale
        # A layer without state has no device to put a matrix on.
        self.has_state = bool(call.running_cov + call.weight + call.bias)
        matrix, offset = weight_and_bias(call, channels, like)
        mean = torch.zeros_like(offset)
        if not self.from_batch:
            whitening = running_whitening(call.running_cov[0].movedim(0, -1), settings)
            mean = call.running_mean[0].double() if self.centre else mean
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

    def __setstate__(self, state: dict[str, Any]) -> None:
        if "whiten" in state:  # as pickles had it before there were more than two statistics
            state["statistic"] = "whiten" if state.pop("whiten") else "split"
        super().__setstate__(state)

    def forward(self, x: Tensor, channel_dim: int) -> Tensor:
        """On halves. The result is at least as wide as the state."""
        if self.from_batch:
            centred = self._whitened(x, channel_dim)
        else:
            centred = x - _spread(self.mean, x, channel_dim)
        if not self.has_state:
            return centred
        swapped = centred.index_select(channel_dim, self.swap)
        mixed = swapped * _spread(self.other, x, channel_dim) + _spread(self.offset, x, channel_dim)
        return centred * _spread(self.own, x, channel_dim) + mixed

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
            re, im = whitened(re, im, moments, self.statistic, self.eps, self.floor)
            rows = torch.cat([re, im])
        return rows.reshape_as(moved).transpose(0, channel_dim)


class PerSampleWhitening(nn.Module):
    """A group, instance, layer or RMS norm, in float64."""

    coefficients: Tensor

    def __init__(self, call: Call, channels: int, first_axis: int, like: Tensor) -> None:
        """The axes before `first_axis` are not pooled. The rest is as in `Whitening`."""
        super().__init__()
        settings = call.settings
        self.first_axis, self.channels = first_axis, channels
        self.sets = 1 if settings.pooling == ROWS else channels // settings.set_channels
        self.statistic, self.eps = STATISTICS[settings.statistic], float(settings.eps)
        self.centre, self.scale = not moments_are_about_zero(settings), settings.scale
        self.floor, self.has_state = FLOAT64_FLOOR, bool(call.weight + call.bias)
        weight, bias = weight_and_bias(call, channels, like)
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
            re, im = whitened(re, im, moments, self.statistic, self.eps, self.floor)
        if not self.has_state:
            return re, im
        re = re.flatten(-2).unflatten(-1, (self.channels, -1))
        im = im.flatten(-2).unflatten(-1, (self.channels, -1))
        c = self.coefficients
        return c[0] * re + c[1] * im + c[4], c[2] * re + c[3] * im + c[5]


class RealNorm(RealBatchNorm):
    """torch's batch norm in eval mode, for any number of axes and any dtype."""

    def forward(self, input: Tensor) -> Tensor:
        state = [self.running_mean, self.running_var, self.weight, self.bias]
        x = input
        # TorchScript skips what follows only if this test stands alone.
        if not is_scripting():  # noqa: SIM102
            if isinstance(input, Tensor):
                x = input.to(torch.promote_types(input.dtype, torch.float32))
                state = [t if t is None else t.to(x.dtype) for t in state]
        from_batch = self.running_mean is None
        y = F.batch_norm(x, state[0], state[1], state[2], state[3], from_batch, 0.0, self.eps)
        return y.to(input.dtype)


class Arithmetic(nn.Module):
    """A whitening or two real norms, and then the activation. TorchScript can compile it."""

    def __init__(
        self,
        norms: nn.Module | tuple[nn.Module, nn.Module],
        activation: Any,
        layout: str | None,
        channel_dim: int,
    ) -> None:
        super().__init__()
        self.whitening = None if isinstance(norms, tuple) else norms
        children: Any = norms if isinstance(norms, tuple) else (None, None)
        self.re, self.im = children
        self.activation, self.layout, self.channel_dim = activation, layout or "", channel_dim

    def forward(self, input: Tensor) -> Tensor:
        return self.on_tensor(input, self.layout)

    def on_tensor(self, x: Tensor, layout: str) -> Tensor:
        if layout == "halves":
            if self.whitening is not None and self.activation is None:
                y: Tensor = self.whitening(x, self.channel_dim)
                return y.to(x.dtype)
            re, im = x.chunk(2, self.channel_dim)
            re, im = self.on_parts(re, im)
            return torch.cat([re, im], self.channel_dim)
        if layout == "last":
            re, im = self.on_parts(x[..., 0], x[..., 1])
            return torch.stack([re, im], -1)
        re, im = self.on_parts(torch.real(x), torch.imag(x))
        return torch.complex(re, im)

    def on_parts(self, re: Tensor, im: Tensor) -> tuple[Tensor, Tensor]:
        dim = self.channel_dim
        if self.whitening is not None:
            y_re, y_im = self.whitening(torch.cat([re, im], dim), dim).chunk(2, dim)
            y_re, y_im = y_re.clone(), y_im.clone()  # torch forbids writing to chunks
        else:
            y_re, y_im = self.re(re), self.im(im)
        return self._activate(y_re).to(re.dtype), self._activate(y_im).to(im.dtype)

    def _activate(self, y: Tensor) -> Tensor:
        if self.activation is None:
            return y
        if hasattr(self.activation, "weight"):  # torch's PReLU takes only its own dtype
            y = y.to(self.activation.weight.dtype)
        dim = self.channel_dim
        activated: Tensor = self.activation(y if dim == 1 else y.transpose(1, dim))
        return activated if dim == 1 else activated.transpose(1, dim)


class InferenceNorm(nn.Module):
    """Is called as the layer was that it stands for."""

    _form: str | None = None  # a native layer's
    _arguments = ("input",)
    _library = "native"
    complex_axis: int | None = None
    inplace = False

    def __init__(self, arithmetic: Arithmetic, interface: dict[str, Any]) -> None:
        """`interface` has a drop-in's attributes that say how it is called, or is empty."""
        super().__init__()
        self.arithmetic = arithmetic
        vars(self).update(interface)

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        args = bind(self, args, kwargs)
        if self._form is None:
            return self._normalize(args[0], self.arithmetic.layout or None)
        return call_in_style(self, args, self._normalize)

    def _normalize(self, input: Any, layout: str | None) -> Any:
        if isinstance(input, (tuple, list)):
            return self.arithmetic.on_parts(*input)
        if isinstance(input, Tensor) and not is_jit_tracing():
            check_form(input, layout)
            layout = None if input.is_complex() else layout
        return self.arithmetic.on_tensor(input, layout or "")

    def __prepare_scriptable__(self) -> nn.Module:
        """TorchScript cannot take any arguments."""
        return (
            self.arithmetic
            if self._form in (None, "complex", "last", "halves") and self.complex_axis in (None, 1)
            else self
        )

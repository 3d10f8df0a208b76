"""The layers that `for_inference` puts in. torch.fx traces through them, so they test no tensor."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.jit import is_scripting  # type: ignore[attr-defined]

from .._core.call import Call
from .._core.checks import check_input
from .._core.torch_private import RealBatchNorm, is_jit_tracing
from .._drop_ins.styles import bind, call_in_style
from .._reference.statistics import FLOAT64_FLOOR, inverse_root, running_whitening


def _spread(values: Tensor, x: Tensor, channel_dim: int) -> Tensor:
    """One value for each channel, in the shape that broadcasts over `x`."""
    later_axes = (-1 - channel_dim) if channel_dim < 0 else x.dim() - 1 - channel_dim
    return values.reshape([-1] + [1] * later_axes)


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
        self.whiten, self.correction = settings.whiten, settings.correction
        self.centre, self.scale = settings.centre, settings.scale
        # A layer without state has no device to put a matrix on.
        self.has_state = bool(call.running_cov + call.weight + call.bias)
        mean = like.new_zeros(channels, 2, dtype=torch.float64)
        offset = call.bias[0].double() if call.bias else mean
        matrix = call.weight[0].double() if call.weight else mean + 1
        matrix = matrix.diag_embed() if matrix.ndim == 2 else matrix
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
            xx, yy = (re * re).sum(1) / freedom, (im * im).sum(1) / freedom
            xy = (re * im).sum(1) / freedom * float(self.whiten)
            root = inverse_root(xx, xy, yy, self.eps, self.floor).unsqueeze(-1)
            re, im = rows.chunk(2)
            rows = torch.cat([root[k, 0] * re + root[k, 1] * im for k in range(2)])
        return rows.reshape_as(moved).transpose(0, channel_dim)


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
    """A `Whitening` or two real norms, and then the activation. TorchScript can compile it."""

    def __init__(
        self,
        norms: Whitening | tuple[nn.Module, nn.Module],
        activation: Any,
        layout: str | None,
        channel_dim: int,
    ) -> None:
        super().__init__()
        self.whitening = norms if isinstance(norms, Whitening) else None
        children: Any = (None, None) if isinstance(norms, Whitening) else norms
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
            check_input(input, layout, self.arithmetic.channel_dim)
            layout = None if input.is_complex() else layout
        return self.arithmetic.on_tensor(input, layout or "")

    def __prepare_scriptable__(self) -> nn.Module:
        """TorchScript cannot take any arguments."""
        return (
            self.arithmetic
            if self._form in (None, "complex", "last", "halves") and self.complex_axis in (None, 1)
            else self
        )

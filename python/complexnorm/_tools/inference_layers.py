"""The layers that `for_inference` puts in. torch.fx traces through them, so they test no tensor."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.compiler import is_dynamo_compiling
from torch.jit import is_scripting  # type: ignore[attr-defined]

from .._backends.reference.inference import along_axis, on_parts
from .._core.call import Form
from .._core.checks import check_layout
from .._core.forms import check_channels, check_input, check_ndim, check_parts, check_row
from .._core.torch_private import RealBatchNorm, call_is_only_forward, is_jit_tracing
from .._layers.mod_relu import ModReLU
from ..compat._drop_ins.formats import STYLES, bind, call_in_style
from ..compat._drop_ins.layers import on_halves_along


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


class PlainModReLU(nn.Module):
    def __init__(self, bias: Tensor, channel_dim: int) -> None:
        super().__init__()
        self.bias = bias
        # One bias suits any number of axes, so it asks for no channel axis.
        self.is_shared, self.channel_dim = bias.numel() == 1, channel_dim

    def forward(self, re: Tensor, im: Tensor) -> tuple[Tensor, Tensor]:
        # Adding a float32 zero widens 16-bit parts, and leaves float64 as it is.
        zero = torch.zeros_like(self.bias, dtype=torch.float32)
        bias = self.bias + zero
        if not self.is_shared:
            bias, zero = along_axis(bias, re, self.channel_dim), zero[:1]
        return on_parts(re + zero, im + zero, bias)


class Arithmetic(nn.Module):
    """A whitening, two real norms or neither, then the activation. TorchScript can compile it."""

    def __init__(
        self,
        norms: nn.Module | tuple[nn.Module, nn.Module] | None,
        activation: Any,
        layout: str | None,
        channel_dim: int,
    ) -> None:
        super().__init__()
        self.whitening = None if isinstance(norms, tuple) else norms
        children: Any = norms if isinstance(norms, tuple) else (None, None)
        self.re, self.im = children
        is_mod_relu = isinstance(activation, PlainModReLU)
        self.activation = None if is_mod_relu else activation
        self.mod_relu = activation if is_mod_relu else None
        self.layout, self.channel_dim = layout or "", channel_dim

    def forward(self, input: Tensor) -> Tensor:
        return self.on_tensor(input, self.layout)

    def on_tensor(self, x: Tensor, layout: str) -> Tensor:
        if layout == "halves":
            if self.whitening is not None and self.activation is None and self.mod_relu is None:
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
        elif self.re is not None:
            y_re, y_im = self.re(re), self.im(im)
        else:
            y_re, y_im = re, im
        if self.mod_relu is not None:
            y_re, y_im = self.mod_relu(y_re.to(re.dtype), y_im.to(re.dtype))
        y_re, y_im = self._activate(y_re.to(re.dtype)), self._activate(y_im.to(re.dtype))
        return y_re.to(re.dtype), y_im.to(re.dtype)

    def _activate(self, y: Tensor) -> Tensor:
        if self.activation is None:
            return y
        if not hasattr(self.activation, "num_parameters"):
            activated: Tensor = self.activation(y)
        else:  # torch's PReLU wants the channels on axis 1, and input of its own dtype
            y, dim = y.to(self.activation.weight.dtype), self.channel_dim
            activated = (
                self.activation(y)
                if dim == 1
                else self.activation(y.transpose(1, dim)).transpose(1, dim)
            )
        return activated


def plain_arithmetic(
    norms: Any, activation: Any, layout: str | None, channel_dim: int
) -> Arithmetic:
    if isinstance(activation, ModReLU):
        activation = PlainModReLU(activation.bias, channel_dim)
    return Arithmetic(norms, activation, layout, channel_dim)


def check_nothing_is_lost(tool: str, title: str, layer: Any) -> None:
    if type(layer).forward is not type(layer)._forward or not call_is_only_forward(layer):
        raise ValueError(
            f"{tool} cannot keep the hooks or the own forward of {title}. Pruning and the older "
            "weight_norm are hooks too, until they are removed."
        )


class InferenceNorm(nn.Module):
    """Gives the plain arithmetic the call signature of the original layer."""

    _form: str | None = None  # a native layer's
    _arguments = ("input",)
    complex_axis: int | None = None
    # What the arithmetic of a per-sample norm would not notice by itself.
    _row: tuple[int, ...] | None = None
    _channels: int | None = None
    _ndims: tuple[int, ...] | None = None

    def __init__(self, arithmetic: Arithmetic, interface: dict[str, Any]) -> None:
        """`interface` has the attributes above, where they differ from their defaults."""
        super().__init__()
        self.arithmetic = arithmetic
        vars(self).update(interface)

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        if self._form is None and len(args) + len(kwargs) == 2:
            input, imag = bind(("input", "imag"), args, kwargs)
            args, kwargs = (input if imag is None else (input, imag),), {}
        args = bind(self._arguments, args, kwargs)
        if self._form is None:
            return self._normalize(args[0])
        if self.complex_axis not in (None, 1):
            return on_halves_along(self.complex_axis, self._normalize, False, *args)
        return call_in_style(STYLES[self._form], args, self._normalize)

    def _normalize(self, input: Any) -> Any:
        is_stacked = self._form is not None and STYLES[self._form].axis is not None
        layout = "last" if is_stacked else self.arithmetic.layout or None
        is_pair = isinstance(input, (tuple, list))
        first = input[0] if is_pair else input
        if isinstance(first, Tensor) and (is_dynamo_compiling() or not is_jit_tracing()):
            self._check((first, first) if is_pair else first, check_layout(layout))
            layout = None if first.is_complex() else layout
        if is_pair:
            return self.arithmetic.on_parts(*input)
        return self.arithmetic.on_tensor(input, layout or "")

    def _check(self, input: Any, layout: int) -> None:
        parts, layout, ndim = check_parts(input, layout)
        check_ndim(ndim, self._ndims)
        if self._row is not None:
            check_row(parts[0], layout, self._row)
        elif self._channels is not None and ndim == 1 and self.arithmetic.whitening is None:
            check_channels(parts, Form(layout, 0), self._channels)
        elif self._channels is not None:
            check_input(input, Form(layout, self.arithmetic.channel_dim, self._channels))

    def __prepare_scriptable__(self) -> nn.Module:
        """TorchScript cannot take any arguments."""
        return (
            self.arithmetic
            if self._form in (None, "complex", "last", "halves") and self.complex_axis in (None, 1)
            else self
        )

"""Runs one real convolution with a block weight on any form of complex input."""

from collections.abc import Sequence
from contextlib import nullcontext
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.compiler import is_dynamo_compiling

from .._core.call import LAST, Form
from .._core.checks import check_layout
from .._core.forms import as_input, check_channels, check_ndim, check_parts, split_axis
from .._core.torch_private import is_jit_tracing, is_traced
from .base import Cast, find_proxy, keeping_state_real

_PER_AXIS = ("stride", "padding", "dilation", "output_padding")


def join(re: Tensor, im: Tensor, dim: int, as_halves: bool) -> Tensor:
    """Join complex channels into real ones: as halves, or else interleaved."""
    return (
        torch.cat([re, im], dim)
        if as_halves
        else torch.stack([re, im], dim + 1).flatten(dim, dim + 1)
    )


def reorder(x: Tensor, dim: int, to_halves: bool) -> Tensor:
    """Turn real channels from interleaved into halves, or back. `dim` counts from the end."""
    x = split_axis(x, dim, [-1, 2] if to_halves else [2, -1])
    return x.transpose(dim - 1, dim).flatten(dim - 1, dim)


def block_weight(matrix: list[Tensor], transposed: bool, as_halves: bool) -> Tensor:
    """Lay out the entries xx, xy, yx and yy of a 2x2 matrix for each tap as a real weight."""
    xx, xy, yx, yy = matrix
    if transposed:  # whose weight has the input's channels first
        xy, yx = yx, xy
    return join(join(xx, xy, 1, as_halves), join(yx, yy, 1, as_halves), 0, as_halves)


class Convolution(nn.Module):
    """Runs a real convolution on any form of complex input. A subclass gives its weight.

    TorchScript and torch.fx cannot tell a tensor's form, so they go by the layout alone.
    """

    in_channels: int
    out_channels: int
    transposed: bool
    groups: int
    padding_mode: str
    _needs_batch = False

    def __setattr__(self, name: str, value: Any) -> None:
        """Give each axis its own number, where torch takes one for all."""
        if name in _PER_AXIS and not isinstance(value, str):
            value = (value,) if isinstance(value, int) else tuple(value)
            value *= len(self.kernel_size) if len(value) == 1 else 1
        super().__setattr__(name, value)

    def _take_settings(self, source: Any, layout: str | None) -> None:
        check_layout(layout)
        self.in_channels, self.out_channels = source.in_channels, source.out_channels
        self.kernel_size, self.stride = source.kernel_size, source.stride
        self.padding, self.padding_mode = source.padding, source.padding_mode
        self.transposed, self.output_padding = source.transposed, source.output_padding
        self.dilation, self.groups, self.layout = source.dilation, source.groups, layout

    def _block(self, as_halves: bool) -> tuple[Tensor, Tensor | None]:
        """Return the real weight and bias, for channels in halves or else interleaved."""
        raise NotImplementedError

    def _activate(self, y: Tensor, as_halves: bool) -> Tensor:
        return y

    def _compute(self, input: Any, imag: Any, output_size: Any) -> Any:
        if isinstance(imag, (tuple, list)) and output_size is None:  # where torch has it
            output_size = imag
        elif imag is not None:
            input = (input, imag)
        is_pair = isinstance(input, (tuple, list))
        if find_proxy(input) is not None:
            if output_size is not None:
                raise ValueError("torch.fx cannot trace this layer alone, nor with an output_size")
            extra = list(self.output_padding)
            return (
                self._on_pair(input, extra)
                if is_pair
                else self._on_tensor(input, self.layout, extra)
            )

        parts, layout, ndim = check_parts(input, check_layout(self.layout))
        x, axis = parts[0], ndim - len(self.stride) - 1
        if is_dynamo_compiling() or not is_jit_tracing():
            check_ndim(
                ndim, [len(self.stride) + 1 + batch for batch in range(self._needs_batch, 2)]
            )
            check_channels(parts, Form(layout, axis), self.in_channels, "in_channels")
        if layout == LAST and isinstance(output_size, tuple) and len(output_size) > ndim:
            output_size = output_size[:-1]  # the shape of another tensor in this layout
        if axis == 0:  # torch would add the batch's axis in a way that loses channels-last
            y = self._compute(as_input(tuple([each[None] for each in parts])), None, output_size)
            return tuple([each.squeeze(0) for each in y]) if is_pair else y.squeeze(0)
        extra = self._output_padding(x.shape[axis + 1 : ndim], output_size)
        if is_pair:
            return tuple([_in_format_of(x, y, axis) for y in self._on_pair(input, extra)])
        if x.is_complex():
            device = x.device.type
            is_autocast = not x.is_meta and torch.is_autocast_enabled(device)
            with torch.autocast(device, enabled=False) if is_autocast else nullcontext():
                return self._on_tensor(x, None, extra)
        y = self._on_tensor(x, self.layout, extra)
        return _in_format_of(x, y, axis) if self.layout == "halves" else y

    def _output_padding(self, sizes: Sequence[int], output_size: Any) -> list[int]:
        if output_size is None:
            return list(self.output_padding)
        if not self.transposed or not isinstance(output_size, (tuple, list)):
            raise TypeError(f"output_size takes sizes, in a transposed layer, got {output_size!r}")
        settings = zip(
            sizes, self.stride, self.padding, self.dilation, self.kernel_size, strict=True
        )
        least = [(n - 1) * s - 2 * p + d * (k - 1) + 1 for n, s, p, d, k in settings]
        # As in torch, it may be a whole shape.
        extra = [wanted - n for wanted, n in zip(output_size[-len(least) :], least, strict=False)]
        if len(extra) < len(least) or not all(
            0 <= e < s for e, s in zip(extra, self.stride, strict=True)
        ):
            raise ValueError(
                f"output_size must exceed {least} by less than the stride {self.stride}, got "
                f"{list(output_size)}"
            )
        return extra

    def _on_pair(self, parts: Sequence[Tensor], output_padding: list[int]) -> tuple[Tensor, Tensor]:
        dim = -1 - len(self.stride)
        re, im = self._on_tensor(torch.cat(tuple(parts), dim), "halves", output_padding).chunk(
            2, dim
        )
        return re.clone(), im.clone()  # torch forbids writing to chunks

    def _on_tensor(self, x: Tensor, layout: str | None, output_padding: list[int]) -> Tensor:
        dim = -1 - len(self.stride)
        if layout is None:
            # Moved first, as the backward of view_as_real makes the gradient contiguous.
            y = self._on_channels_last(
                torch.view_as_real(_move(x, dim, -1).resolve_conj()), output_padding
            )
            return _move(torch.view_as_complex(y), -1, dim)
        if layout == "last":
            y = self._on_channels_last(_move(x, dim - 1, -2), output_padding)
            return _move(y, -2, dim - 1)
        if self.groups == 1:
            return self._convolve(x, True, output_padding)
        # Each group's channels must be adjacent, which in halves they are not.
        return reorder(self._convolve(reorder(x, dim, False), False, output_padding), dim, True)

    def _on_channels_last(self, x: Tensor, output_padding: list[int]) -> Tensor:
        """From (..., in_channels, 2) to (..., out_channels, 2)."""
        dim = -1 - len(self.stride)
        y = self._convolve(_move(x.flatten(-2).contiguous(), -1, dim), False, output_padding)
        return split_axis(_move(y, dim, -1).contiguous(), -1, [self.out_channels, 2])

    def _convolve(self, x: Tensor, as_halves: bool, output_padding: list[int]) -> Tensor:
        weight, bias = self._block(as_halves)
        weight, bias = weight.to(x.dtype), bias if bias is None else bias.to(x.dtype)
        x, padding = self._pad(x)
        stride, dilation = list(self.stride), list(self.dilation)
        # torch's 1D convolution would copy channels-last data, and its 2D one does not.
        is_lifted = len(stride) == 1 and not as_halves
        if is_lifted:
            x, weight = x.unsqueeze(-2), weight.unsqueeze(-2)
            stride, dilation = [1, stride[0]], [1, dilation[0]]
            padding, output_padding = [0, padding[0]], [0, output_padding[0]]
        groups = self.groups
        if not self.transposed and len(stride) == 1:
            y = F.conv1d(x, weight, bias, stride, padding, dilation, groups)
        elif not self.transposed and len(stride) == 2:
            y = F.conv2d(x, weight, bias, stride, padding, dilation, groups)
        elif not self.transposed:
            y = F.conv3d(x, weight, bias, stride, padding, dilation, groups)
        elif len(stride) == 1:
            y = F.conv_transpose1d(
                x, weight, bias, stride, padding, output_padding, groups, dilation
            )
        elif len(stride) == 2:
            y = F.conv_transpose2d(
                x, weight, bias, stride, padding, output_padding, groups, dilation
            )
        else:
            y = F.conv_transpose3d(
                x, weight, bias, stride, padding, output_padding, groups, dilation
            )
        return self._activate(y.squeeze(-2) if is_lifted else y, as_halves)

    def _pad(self, x: Tensor) -> tuple[Tensor, list[int]]:
        """Add what the convolution cannot, and return the zeros that it is to add on both sides."""
        of_convolution: list[int] = []
        sides: list[int] = []
        for axis in range(len(self.stride)):
            if isinstance(self.padding, str):
                reach = list(self.dilation)[axis] * (list(self.kernel_size)[axis] - 1)
                total = reach if self.padding == "same" else 0
            else:
                total = 2 * list(self.padding)[axis]
            zeros = total // 2 if self.padding_mode == "zeros" else 0
            of_convolution.append(zeros)
            sides = [total // 2 - zeros, total - total // 2 - zeros] + sides  # noqa: RUF005
        if sum(sides) > 0:
            x = F.pad(x, sides, "constant" if self.padding_mode == "zeros" else self.padding_mode)
        return x, of_convolution

    def _apply(self, fn: Cast, recurse: bool = True) -> Any:
        return super()._apply(keeping_state_real(self, fn), recurse)

    def extra_repr(self) -> str:
        shown: str = nn.Conv2d.extra_repr(self)  # type: ignore[arg-type]
        return shown + (f", layout={self.layout!r}" if self.layout else "")


def _move(x: Tensor, source: int, destination: int) -> Tensor:
    """As `movedim` with negative axes, which Core ML and the older ONNX exporter do not take."""
    if not isinstance(x, Tensor):  # torch.fx does not know the number of axes
        return x.movedim(source, destination)
    axes = list(range(x.dim()))
    axes.insert(x.dim() + destination, axes.pop(source))
    return x.permute(axes)


def _in_format_of(x: Tensor, y: Tensor, channel_axis: int) -> Tensor:
    if is_traced():  # tracers choose their own strides
        return y
    if x.is_contiguous() or x.stride(channel_axis) != 1:
        return y.contiguous()
    if y.stride(channel_axis) == 1:
        return y
    return y.movedim(channel_axis, -1).contiguous().movedim(-1, channel_axis)

"""Arranges the samples and the parameters of a call, so that one formula serves every norm.

Samples are a real tensor (2, *shape), where shape is the complex one. For a group norm its channel
axis is split in two: the set, and the channel within the set.
"""

from collections.abc import Iterable

import torch
from torch import Tensor

from ..._core.call import BATCH, GROUP, Call, Form, Spec, channels_of, complex_ndim
from ..._core.forms import in_memory_format, join_parts, parts_first, split_axis
from ..._core.packing import Tensors
from ..._core.torch_private import is_traced
from .algebra import diagonal_matrix, may_overwrite

# torch.compile cannot trace dtype.to_real().
_PARTS = {
    torch.complex32: torch.float16,
    torch.complex64: torch.float32,
    torch.complex128: torch.float64,
}


class Arrangement:
    """Axes count from the end, so that they hold for whatever has further axes in front."""

    def __init__(self, like: Tensors, form: Form, spec: Spec) -> None:
        """`like` has the form, the dtype and the memory format that results get."""
        self._like, self._form, self._spec = like, form, spec
        x, channel_dim, channels = like[0], form.channel_dim, channels_of(like, form)
        self._dtype = _PARTS.get(x.dtype, x.dtype)
        self.real = torch.float64 if self._dtype == torch.float64 else torch.float32

        members = spec.set_channels
        on_channel_axes = [channels // members, members] if spec.pooling == GROUP else [channels]
        after = complex_ndim(like, form) - 1 - channel_dim
        self._channel_shape = [1] * channel_dim + on_channel_axes + [1] * after
        ndim = len(self._channel_shape)
        self._is_channels_last = (
            after > 0 and not is_traced() and x.stride(channel_dim) <= 2 < channels
        )
        self._before, self._after = list(range(-ndim, channel_dim - ndim)), list(range(-after, 0))
        channel_axes, self.member_axis = list(range(channel_dim - ndim, -after)), -1 - after
        # In memory, the batch comes before the parts: threads then keep their share of it from one
        # operation to the next. Channels last stays so, as transposing it would double the time.
        last = self._after + channel_axes if self._is_channels_last else channel_axes + self._after
        axes = self._before + last
        self._order = [axes[0], -1 - ndim, *axes[1:]] if after else [-1 - ndim, *axes]

        # Parameters' gradients sum over `other_axes`, and statistics over `pooled_axes`.
        self.other_axes = self._before + self._after
        if spec.pooling == BATCH:
            self.pooled_axes = self.cell_axes = self.other_axes
        elif spec.pooling == GROUP:
            self.cell_axes = self.other_axes[1:]
            self.pooled_axes = [*self.cell_axes, self.member_axis]
        else:
            self.pooled_axes = self.cell_axes = [self.member_axis]

    def samples(self, tensors: Tensors) -> Tensor:
        """A view of the tensor. A pair is stacked, which copies it."""
        x, axis = parts_first(tensors, self._form), self._form.channel_dim + 1
        if self._spec.pooling == GROUP:
            return split_axis(x, axis, self._channel_shape[axis - 1 : axis + 1])
        return x

    def planar(self, samples: Tensor, dtype: torch.dtype, uninitialised: bool = False) -> Tensor:
        """A copy in which the parts are not interleaved, so that torch can vectorise."""
        x = samples.permute([axis + samples.ndim for axis in self._order])  # ONNX needs that
        if uninitialised:
            x = x.new_empty(x.shape, dtype=dtype)
        else:
            x = x.to(dtype, memory_format=torch.contiguous_format, copy=True)
        return x.permute([self._order.index(axis) for axis in range(-x.ndim, 0)])

    def result(self, y: Tensor) -> Tensors:
        """The way back from `samples`."""
        if self._spec.pooling == GROUP:
            y = y.flatten(self.member_axis - 1, self.member_axis)
        re, im = (y if y.dtype == self._dtype else y.to(self._dtype)).unbind()
        if len(self._like) == 2:  # autograd lets nobody write to views that were made together
            re, im = re.clone(), im.clone()
        joined = join_parts((re, im), self._like, self._form)
        return tuple(map(in_memory_format, joined, self._like))

    def spread(self, state: Tensor) -> Tensor:
        """From (C, ...) to the shape that broadcasts over the samples, with its axes reversed."""
        reverse = state.permute(list(range(state.ndim))[::-1])
        return reverse.reshape(*reverse.shape[:-1], *self._channel_shape)

    def gathered(self, values: Tensor) -> Tensor:
        """The way back from `spread`."""
        flat = values.flatten(-len(self._channel_shape))
        return flat.permute(list(range(flat.ndim))[::-1])

    def sum_of_squares(self, planar: Tensor) -> Tensor:
        """Over each set."""
        if self._after and not self._is_channels_last and may_overwrite(planar):
            # One pass and no temporary, but no derivative at zero, and fast only on the last axis.
            norms = torch.linalg.vector_norm(planar.flatten(self._after[0]), dim=-1)
            planar = norms.view(*norms.shape, *[1] * len(self._after))
        return (planar * planar).sum(self.pooled_axes, keepdim=True)

    def sum_each(self, terms: Iterable[Tensor], axes: list[int]) -> Tensor:
        """Stacks the sums of `terms`, which may be made one at a time.

        Along adjacent axes torch sums as a tree, for which float32 is enough. Across a gap it may
        add term by term, so the axes before the channels have a turn of their own.
        """
        first = [axis for axis in axes if axis not in self._before] or axes
        sums = torch.stack([x.sum(first, keepdim=True) if first else x for x in terms])
        second = [axis for axis in axes if axis not in first]
        return sums.sum(second, keepdim=True) if second else sums


class Parameters:
    def __init__(self, call: Call, arrangement: Arrangement) -> None:
        self._state, self._arrangement = call.state, arrangement
        self.slope: Tensor | float | None = call.spec.negative_slope
        for slope in call.state.slope:
            shared = slope.numel() == 1
            self.slope = slope.reshape(()).to(arrangement.real) if shared else self._spread(slope)

    def _spread(self, parameter: Tensor) -> Tensor:
        real = self._arrangement.real
        spread = self._arrangement.spread(
            parameter if parameter.dtype == real else parameter.to(real)
        )
        # Where the channels are the fastest axis, torch vectorises only over adjacent values.
        return spread.contiguous() if self._arrangement.member_axis == -1 else spread

    def weight(self) -> Tensor | None:
        """Its two columns, whether it is stored as a matrix, a diagonal or a real gain."""
        if not self._state.weight:
            return None
        (stored,) = self._state.weight
        weight = self._spread(stored)
        if stored.ndim == 3:
            return weight
        return diagonal_matrix(*weight.unbind() if stored.ndim == 2 else (weight, weight))

    def bias(self) -> Tensors:
        return tuple(map(self._spread, self._state.bias))

    def activate(self, y: Tensor) -> Tensor:
        if self.slope is None:
            return y
        return y.relu() if self._is_relu() else self.through_activation(y, y)

    def through_activation(self, before: Tensor, values: Tensor) -> Tensor:
        """`values`, times the slope where `before` is not positive."""
        assert self.slope is not None
        # ReLU masks an infinity or a NaN, where a product would not.
        return torch.where(before > 0, values, 0 if self._is_relu() else values * self.slope)

    def _is_relu(self) -> bool:
        return not isinstance(self.slope, Tensor) and self.slope == 0

    def gradients(self, sums: Tensor, needs_weight: bool, needs_bias: bool) -> list[Tensor]:
        """Read them from the two columns of the sum of g z^T, and then the sum of g."""
        gradients = []
        if needs_weight:
            (weight,), gradient = self._state.weight, self._arrangement.gathered(sums)[..., :2]
            if weight.ndim < 3:
                gradient = gradient.diagonal(0, 1, 2)
            gradients.append(_like(gradient.sum(1) if weight.ndim == 1 else gradient, weight))
        if needs_bias:
            gradients.append(_like(self._arrangement.gathered(sums[-1]), self._state.bias[0]))
        return gradients

    def slope_gradient(self, terms: Tensor) -> Tensor:
        arrangement, (slope,) = self._arrangement, self._state.slope
        gradient = arrangement.gathered(arrangement.sum_each(terms, arrangement.other_axes).sum(0))
        return _like((gradient.sum() if slope.numel() == 1 else gradient).view_as(slope), slope)


def _like(gradient: Tensor, parameter: Tensor) -> Tensor:
    return gradient.to(parameter.dtype, memory_format=torch.contiguous_format, copy=True)

"""The weight, the bias and the activation on the samples' axes, and their gradients' way back."""

import torch
from torch import Tensor

from .._core.call import BackwardCall, Call, Gradients, Needs
from .._core.packing import Tensors
from .algebra import diagonal_matrix
from .arrangement import Arrangement


class Parameters:
    def __init__(self, call: Call | BackwardCall, arrangement: Arrangement) -> None:
        self._call, self._arrangement = call, arrangement
        self.slope: Tensor | float | None = call.settings.negative_slope
        for slope in call.slope:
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
        if not self._call.weight:
            return None
        (stored,) = self._call.weight
        weight = self._spread(stored)
        if stored.ndim == 3:
            return weight
        return diagonal_matrix(*weight.unbind() if stored.ndim == 2 else (weight, weight))

    def bias(self) -> Tensors:
        return tuple(map(self._spread, self._call.bias))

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

    def set_gradients(self, gradients: Gradients, sums: Tensor, needs: Needs) -> None:
        """`sums` has the two columns of the sum of g z^T, and then the sum of g."""
        if needs[1] or needs[2]:
            per_channel = self._arrangement.gathered(sums)
        if needs[1]:
            (weight,), gradient = self._call.weight, per_channel[..., :2]
            if weight.ndim < 3:
                gradient = gradient.diagonal(0, 1, 2)
            gradients.weight = (_like(gradient.sum(1) if weight.ndim == 1 else gradient, weight),)
        if needs[2]:
            gradients.bias = (_like(per_channel[..., -1], self._call.bias[0]),)

    def slope_gradient(self, terms: Tensor) -> Tensors:
        arrangement, (slope,) = self._arrangement, self._call.slope
        gradient = arrangement.gathered(arrangement.sum_each(terms, arrangement.other_axes).sum(0))
        return (_like((gradient.sum() if slope.numel() == 1 else gradient).view_as(slope), slope),)


def _like(gradient: Tensor, parameter: Tensor) -> Tensor:
    return gradient.to(parameter.dtype, memory_format=torch.contiguous_format, copy=True)

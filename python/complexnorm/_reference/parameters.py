"""The weight, the bias and the activation on the samples' axes, and their gradients' way back."""

import torch
from torch import Tensor

from .._core.call import Call
from .._core.packing import Tensors
from .algebra import diagonal_matrix
from .arrangement import Arrangement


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

"""The values that describe one normalisation. None of them changes once it is made.

csrc/autograd/reading.h reads Form, Spec, Update and State by the positions of their fields.
"""

import math
from typing import Literal, NamedTuple

import torch.distributed as dist
from torch import Tensor

from .packing import NATIVE, Packings, Tensors, unpack, unpack_matrix
from .torch_private import autograd_records

# Values of the ops' `layout` argument.
COMPLEX_OR_PAIR, LAST, HALVES = 0, 1, 2

# Which samples share statistics: a channel's, those of some channels of one entry of the batch
# (axis 0), or all channels at one position.
BATCH, GROUP, ROWS = 0, 1, 2

# What they are divided by: their covariance's root, each part's deviation, their deviation in the
# plane, or their root mean square with the mean left in. csrc/core/statistics.h has these numbers.
WHITEN, SPLIT, CIRCULAR, RMS = 0, 1, 2, 3

# Columns of the float64 `statistics` tensor, which mirrors the structs of csrc/core/statistics.h.
STATISTICS_WIDTH, ROW_STATISTICS_WIDTH = 11, 5

Kind = Literal["batch", "group", "instance", "layer", "rms"]


class Conventions(NamedTuple):
    """Where libraries' batch norms differ in the formula. The defaults are ours."""

    batch_unbiased: bool = False
    running_unbiased: bool = True
    eps_in_running: bool = False
    eps_in_eval: bool = True


class Form(NamedTuple):
    """Where the input's parts and channels lie, and what its complex shape has to be."""

    layout: int
    channel_dim: int
    channels: int | None = None
    ndims: tuple[int, ...] | None = None
    row: tuple[int, ...] | None = None  # the last axes, which count as one axis of channels
    keeps_strides: bool = False  # of rows whose parts' axis was moved last; others get contiguous


class Update(NamedTuple):
    """How a batch enters the running statistics. With no momentum they are the cumulative mean."""

    momentum: float | Tensor | None
    correction: int = 1  # 1 stores the unbiased covariance
    eps: float = 0.0  # stored with the covariance, before the correction


class Spec(NamedTuple):
    """What to compute."""

    eps: float
    statistic: int
    pooling: int = BATCH
    set_channels: int = 1  # with GROUP pooling
    batch_statistics: bool = True  # otherwise the running statistics normalise
    update: Update | None = None
    process_group: dist.ProcessGroup | None = None  # the ranks to pool batch statistics with
    inplace: bool = False
    packings: Packings = NATIVE
    correction: int = 0  # 1 normalises by the unbiased covariance
    # One library can switch these two steps off, which only the reference implements. Without
    # `centre`, its batch norm still takes moments about the mean, and its instance norm about zero.
    centre: bool = True
    scale: bool = True
    negative_slope: float | None = None  # of an activation whose slope is not learned


class State(NamedTuple):
    """A layer's tensors, as it stores them."""

    weight: Tensors = ()
    bias: Tensors = ()
    running_mean: Tensors = ()
    running_cov: Tensors = ()
    counters: Tensors = ()  # of batches: none, one, or one for each part
    slope: Tensors = ()

    def unpacked(self, spec: Spec) -> "State":
        """Return what the output depends on, in native shapes."""
        weight, bias, mean, cov = self.weight, self.bias, self.running_mean, self.running_cov
        packings, uses_running = spec.packings, len(mean) > 0 and not spec.batch_statistics
        return State(
            weight=(unpack(weight, packings.weight),) if weight else (),
            bias=(unpack(bias, packings.bias),) if bias else (),
            running_mean=(unpack(mean, packings.running_mean),) if uses_running else (),
            running_cov=(unpack_matrix(cov, packings.running_cov),) if uses_running else (),
            slope=self.slope,
        )


class Call(NamedTuple):
    """A call that has been checked. Its form has the input's own layout and a positive axis."""

    input: Tensors  # one tensor, or the pair (re, im)
    form: Form
    spec: Spec
    state: State

    def tensors(self) -> Tensors:
        """List the input and all of the state."""
        return sum(self.state, self.input)

    def differentiable(self) -> tuple[Tensors, ...]:
        """List the four arguments that can have a gradient."""
        return self.input, self.state.weight, self.state.bias, self.state.slope

    def needs(self) -> list[bool]:
        """Say for each of those whether autograd will ask for its gradient."""
        records = autograd_records()
        return [records and any(t.requires_grad for t in each) for each in self.differentiable()]

    def statistics_shape(self) -> tuple[int, int]:
        """Return the shape of the kernels' `statistics`, which has a row for each set."""
        shape, pooling = self.input[0].shape, self.spec.pooling
        if pooling == ROWS:
            return math.prod(shape[: self.form.channel_dim]), ROW_STATISTICS_WIDTH
        sets = channels_of(self.input, self.form) // self.spec.set_channels
        return sets * shape[0] if pooling == GROUP else sets, STATISTICS_WIDTH

    def unpacked(self) -> "Call":
        """Return the call with its state in native shapes, and without the update."""
        spec = self.spec._replace(update=None, packings=NATIVE)
        return Call(self.input, self.form, spec, self.state.unpacked(self.spec))


class Result(NamedTuple):
    output: Tensors
    statistics: (
        Tensor  # for backward and the update; the fast path omits it if there is no backward
    )


class Backward(NamedTuple):
    """A call's backward. Its result lists the gradients that `needs` asks for, tensor by tensor."""

    call: Call  # without running statistics, and without input if no gradient depends on it
    statistics: Tensor
    grad_output: Tensors
    needs: list[bool]
    from_output: bool = False  # whether the call's input has been overwritten by its output


def statistic_for(whiten: bool, circular: bool) -> int:
    return CIRCULAR if circular else WHITEN if whiten else SPLIT


def present(tensor: Tensor | None) -> Tensors:
    return () if tensor is None else (tensor,)


def complex_ndim(input: Tensors, form: Form) -> int:
    return input[0].ndim - (form.layout == LAST)


def channels_of(input: Tensors, form: Form) -> int:
    size = input[0].shape[form.channel_dim]
    return size // 2 if form.layout == HALVES else size


def count_samples(input: Tensors, layout: int) -> int:
    return input[0].numel() // (1 if layout == COMPLEX_OR_PAIR else 2)


def moments_are_about_zero(spec: Spec) -> bool:
    return spec.statistic == RMS or not (spec.centre or spec.pooling == BATCH)


def backward_reads_samples(call: Call) -> bool:
    """Tell whether backward needs the input. A synchronised one owes its sums to other ranks."""
    spec, (needs_input, needs_weight, _, _) = call.spec, call.needs()
    return (
        needs_weight
        or (needs_input and spec.batch_statistics)
        or len(call.state.slope) > 0
        or spec.negative_slope is not None
        or spec.process_group is not None
        or spec.pooling == ROWS
    )

"""The arguments of one normalisation, as every route receives them.

csrc/binding/python_calls.cpp reads these fields by name, so their order means nothing.
"""

import math
from dataclasses import dataclass

import torch.distributed as dist
from torch import Tensor

from .packing import Packings, Tensors, unpack, unpack_matrix

# Values of the ops' `layout` argument.
COMPLEX_OR_PAIR, LAST, HALVES = 0, 1, 2

# Which samples share statistics: a channel's, those of some channels of one entry of the batch
# (axis 0), or all channels at one position.
BATCH, GROUP, ROWS = 0, 1, 2

# What they are divided by: their covariance's root, each part's deviation, their deviation in the
# plane, or their root mean square with the mean left in. csrc/core/statistics.h has these numbers.
WHITEN, SPLIT, CIRCULAR, RMS = 0, 1, 2, 3

# Columns of the float64 tensors that mirror the structs in csrc/core.
MOMENTS_WIDTH = 6
AFFINE_GRADIENTS_WIDTH = 6
STATISTICS_WIDTH = 11
ROW_STATISTICS_WIDTH = 5

Needs = tuple[bool, bool, bool, bool]  # whether input, weight, bias and slope want a gradient


@dataclass(slots=True)
class Settings:
    """What a backward shares with its forward. It holds no tensor, so it keeps none alive."""

    layout: int
    channel_dim: int
    batch_statistics: bool  # otherwise the running statistics normalise
    eps: float
    statistic: int = WHITEN
    pooling: int = BATCH
    set_channels: int = 1  # with GROUP pooling
    correction: int = 0  # 1 normalises by the unbiased covariance
    negative_slope: float | None = None  # of an activation whose slope is not learned
    process_group: dist.ProcessGroup | None = None  # the ranks to pool batch statistics with
    inplace: bool = False
    # One library can switch these two steps off, which only plain PyTorch implements. Without
    # `centre`, its batch norm still takes moments about the mean, and its instance norm about zero.
    centre: bool = True
    scale: bool = True


@dataclass(slots=True)
class Update:
    """How a batch enters the running statistics. With no momentum they are the cumulative mean."""

    momentum: float | None
    counters: Tensors = ()  # of batches: none, one, or one for each part
    momentum_tensor: Tensors = ()
    correction: int = 1  # 1 stores the unbiased covariance
    eps: float = 0.0  # stored with the covariance, before the correction


@dataclass(slots=True)
class Call:
    input: Tensors  # one tensor, or the pair (re, im)
    settings: Settings
    weight: Tensors = ()
    bias: Tensors = ()
    slope: Tensors = ()  # a learned one
    running_mean: Tensors = ()
    running_cov: Tensors = ()
    update: Update | None = None  # only with batch statistics
    packings: Packings | None = None  # None if all are native
    statistics: Tensor | None = None  # set by the forward, for backward and for the update

    def unpacked(self) -> "Call":
        """With its state in native shapes, and without the update."""
        packings = self.packings or Packings()
        reads_running = not self.settings.batch_statistics
        return Call(
            input=self.input,
            settings=self.settings,
            weight=unpacked(self.weight, packings.weight),
            bias=unpacked(self.bias, packings.bias),
            slope=self.slope,
            running_mean=unpacked(self.running_mean, packings.running_mean)
            if reads_running
            else (),
            running_cov=(
                (unpack_matrix(self.running_cov, packings.running_cov),) if reads_running else ()
            ),
        )


@dataclass(slots=True)
class BackwardCall:
    grad_output: Tensors
    settings: Settings
    needs: Needs
    statistics: Tensor
    weight: Tensors
    bias: Tensors
    slope: Tensors
    saved: Tensors  # the forward's input or output, if the gradients depend on the samples
    saved_is_output: bool = False
    packings: Packings | None = None


@dataclass(slots=True)
class Gradients:
    """Those that were not asked for are empty. The slope's may have a value for each channel."""

    input: Tensors = ()
    weight: Tensors = ()
    bias: Tensors = ()
    slope: Tensors = ()


@dataclass(slots=True)
class UpdateCall:
    statistics: Tensor
    running_mean: Tensors
    running_cov: Tensors
    update: Update
    packings: Packings | None = None


def statistic_for(whiten: bool, circular: bool) -> int:
    return CIRCULAR if circular else WHITEN if whiten else SPLIT


def unpacked(stored: Tensors, packing: int) -> Tensors:
    return (unpack(stored, packing),) if stored else ()


def present(tensor: Tensor | None) -> Tensors:
    return () if tensor is None else (tensor,)


def optional(tensors: Tensors) -> Tensor | None:
    return tensors[0] if tensors else None


def complex_ndim(input: Tensors, settings: Settings) -> int:
    return input[0].ndim - (settings.layout == LAST)


def channels_of(input: Tensors, settings: Settings) -> int:
    axis = settings.channel_dim
    size = input[0].shape[axis - 1 if axis < 0 and settings.layout == LAST else axis]
    return size // 2 if settings.layout == HALVES else size


def statistics_shape(input: Tensors, settings: Settings) -> tuple[int, int]:
    """Of the table that the kernels leave for backward, which has a row for each set."""
    if settings.pooling == ROWS:
        return math.prod(input[0].shape[: complex_ndim(input, settings) - 1]), ROW_STATISTICS_WIDTH
    sets = channels_of(input, settings)
    if settings.pooling == GROUP:
        sets = input[0].shape[0] * (sets // settings.set_channels)
    return sets, STATISTICS_WIDTH


def moments_are_about_zero(settings: Settings) -> bool:
    return settings.statistic == RMS or not (settings.centre or settings.pooling == BATCH)


def backward_reads_samples(call: Call, needs: Needs) -> bool:
    """A synchronised layer owes its sums to the other ranks, whatever it needs itself."""
    settings = call.settings
    return (
        needs[1]
        or (needs[0] and settings.batch_statistics)
        or bool(call.slope)
        or settings.negative_slope is not None
        or settings.process_group is not None
        or settings.pooling == ROWS
    )

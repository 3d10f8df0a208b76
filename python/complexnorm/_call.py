"""The arguments of one normalisation, as every route receives them."""

from collections.abc import Callable
from typing import NamedTuple

import torch.distributed as dist
from torch import Tensor

Parts = tuple[Tensor, ...]  # one tensor, or the pair (re, im)

# Values of the ops' `layout` argument.
COMPLEX_OR_PAIR, LAST, HALVES = 0, 1, 2

# Columns of the float64 tensors that mirror the structs in csrc/core.
MOMENTS_WIDTH = 6
AFFINE_GRADIENTS_WIDTH = 6
STATISTICS_WIDTH = 11


class Batch(NamedTuple):
    """A checked input. Rank and channel axis refer to its complex shape."""

    parts: Parts
    layout: int
    channel_dim: int  # not negative
    rank: int
    channels: int
    samples: int  # per channel


class Parameters(NamedTuple):
    """In the order of the ops' arguments. An activation has `slope` or `negative_slope`."""

    weight: Tensor | None = None
    bias: Tensor | None = None
    slope: Tensor | None = None
    negative_slope: float | None = None

    @property
    def activated(self) -> bool:
        return self.slope is not None or self.negative_slope is not None


class Mode(NamedTuple):
    """What a backward shares with its forward, in the order of the ops' last arguments."""

    batch_statistics: bool
    whiten: bool
    correction: int  # 1 normalises by the unbiased covariance
    layout: int
    channel_dim: int


class Running(NamedTuple):
    """Running statistics. With batch statistics they are updated, and otherwise they are read."""

    mean: Tensor
    cov: Tensor
    momentum: float | Tensor | None = None  # None is the cumulative mean, and needs `counter`
    counter: Tensor | None = None
    correction: int = 1  # 1 stores the unbiased covariance
    eps: float = 0.0  # stored with the covariance, before the correction


class Conventions(NamedTuple):
    """Where libraries differ in the formula. The defaults are ours."""

    batch_unbiased: bool = False
    running_unbiased: bool = True
    eps_in_running: bool = False
    eps_in_eval: bool = True
    centre: bool = True  # False leaves the mean in; only the reference can
    scale: bool = True  # False leaves the spread as it is; only the reference can


class Call(NamedTuple):
    batch: Batch
    parameters: Parameters
    mode: Mode
    running: Running | None
    eps: float
    inplace: bool
    group: dist.ProcessGroup | None  # the ranks to pool batch statistics with


Route = Callable[[Call], Parts]  # normalises, and updates the running statistics


def backward_reads_activation(
    mode: Mode, parameters: Parameters, needs: tuple[bool, ...], synchronised: bool = False
) -> bool:
    """Whether the gradients in `needs` (input, weight, ...) depend on the samples.

    A synchronised layer owes its sums to the other ranks whatever it needs itself.
    """
    return parameters.activated or needs[1] or (mode.batch_statistics and needs[0]) or synchronised

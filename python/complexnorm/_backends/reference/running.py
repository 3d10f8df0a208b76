"""Moves the running statistics towards a batch's."""

import torch
import torch.nn.functional as F
from torch import Tensor

from ..._core.call import State, Update
from ..._core.packing import Packings, Tensors, pack, unpack, unpack_matrix
from .algebra import beside_float64


def update(
    rule: Update, packings: Packings, state: State, statistics: Tensor, count: int | None = None
) -> None:
    """Move each channel, unless any of its new values would not be finite.

    `count` is that of `statistics`, where the caller knows it. That saves several operations.
    """
    counts, batch_mean, batch_cov, _ = statistics.split_with_sizes([1, 2, 4, 4], 1)
    samples = counts if count is None else count
    if rule.eps:
        batch_cov = batch_cov + rule.eps * batch_cov.new_tensor([1, 0, 0, 1])
    if rule.correction:
        batch_cov = batch_cov * (samples / (samples - rule.correction))

    mean = unpack(state.running_mean, packings.running_mean)
    cov = unpack_matrix(state.running_cov, packings.running_cov)
    old = beside_float64(torch.cat([mean, cov.flatten(1)], 1)).double()
    goal = torch.cat([batch_mean, batch_cov], 1)
    new = old.lerp(goal, _share_of_batch(rule.momentum, state.counters))
    if mean.dtype == torch.float32:
        new = _without_stalling(old, new, goal)
    sizes = new.abs().split_with_sizes([2, 4], 1)
    stored = (sizes[0].amax(1, keepdim=True) <= torch.finfo(mean.dtype).max) & (
        sizes[1].amax(1, keepdim=True) <= torch.finfo(cov.dtype).max
    )
    enough = samples >= 2
    if isinstance(enough, Tensor):
        stored, enough = stored & enough, enough[0, 0].to(mean.device)
    new_mean, new_cov = new.where(stored, old).split_with_sizes([2, 4], 1)
    _store(state.running_mean, packings.running_mean, new_mean)
    _store(state.running_cov, packings.running_cov, new_cov.view(-1, 2, 2))
    for counter in state.counters:
        if rule.momentum is None:
            # Only a batch with a share of 1 makes a cumulative mean forget its initial values.
            counter.add_((stored.all().to(counter.device) | (counter > 0)) & enough)
        else:
            counter.add_(enough)


def _without_stalling(old: Tensor, new: Tensor, goal: Tensor) -> Tensor:
    """Move the mean by at least the last place of float32, as csrc/core/running.h explains."""
    least = F.pad(old[:, :2].abs() * 2.0**-23, (0, 4))
    step = new - old
    return torch.where(
        step.abs() < least, old + torch.minimum(least, (goal - old).abs()) * step.sign(), new
    )


def _share_of_batch(momentum: float | Tensor | None, counters: Tensors) -> float | Tensor:
    """Return a number, or one for each entry of the mean and the covariance."""
    if momentum is not None:
        return beside_float64(momentum).double() if isinstance(momentum, Tensor) else momentum
    re, im = counters[0], counters[-1]
    return 1 / (beside_float64(torch.stack([re, im, re, re, im, im])).double() + 1)


def _store(targets: Tensors, packing: int, value: Tensor) -> None:
    for target, source in zip(targets, pack(value, packing, targets), strict=True):
        target.copy_(source)

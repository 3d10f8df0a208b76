"""Moves the running statistics towards a batch's."""

import torch
from torch import Tensor

from .._core.call import Update, UpdateCall
from .._core.packing import Packings, Tensors, pack, unpack, unpack_matrix
from .precision import beside_float64


def update_running_statistics(call: UpdateCall, count: int | None = None) -> None:
    """A channel stays as it was if any of its new values would not be finite.

    `count` is that of `call.statistics`, where the caller knows it. That saves several operations.
    """
    update, packings = call.update, call.packings or Packings()
    counts, batch_mean, batch_cov, _ = call.statistics.split_with_sizes([1, 2, 4, 4], 1)
    samples = counts if count is None else count
    if update.eps:
        batch_cov = batch_cov + update.eps * batch_cov.new_tensor([1, 0, 0, 1])
    if update.correction:
        batch_cov = batch_cov * (samples / (samples - update.correction))

    mean = unpack(call.running_mean, packings.running_mean)
    cov = unpack_matrix(call.running_cov, packings.running_cov)
    old = beside_float64(torch.cat([mean, cov.flatten(1)], 1)).double()
    new = old.lerp(torch.cat([batch_mean, batch_cov], 1), _share_of_batch(update))
    largest = min(torch.finfo(mean.dtype).max, torch.finfo(cov.dtype).max)
    stored = new.abs().amax(1, keepdim=True) <= largest
    enough = samples >= 2
    if isinstance(enough, Tensor):
        stored, enough = stored & enough, enough[0, 0].to(mean.device)
    new_mean, new_cov = new.where(stored, old).split_with_sizes([2, 4], 1)
    _store(call.running_mean, packings.running_mean, new_mean)
    _store(call.running_cov, packings.running_cov, new_cov.view(-1, 2, 2))
    for counter in update.counters:
        if update.momentum is None and not update.momentum_tensor:
            # Only a batch with a share of 1 makes a cumulative mean forget its initial values.
            counter.add_((stored.all().to(counter.device) | (counter > 0)) & enough)
        else:
            counter.add_(enough)


def _share_of_batch(update: Update) -> float | Tensor:
    """A number, or one for each entry of the mean and the covariance."""
    if update.momentum is not None:
        return update.momentum
    if update.momentum_tensor:
        return beside_float64(update.momentum_tensor[0]).double()
    re, im = update.counters[0], update.counters[-1]
    return 1 / (beside_float64(torch.stack([re, im, re, re, im, im])).double() + 1)


def _store(targets: Tensors, packing: int, value: Tensor) -> None:
    for target, source in zip(targets, pack(value, packing, targets), strict=True):
        target.copy_(source)

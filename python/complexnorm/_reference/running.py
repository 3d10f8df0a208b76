"""Moves the running statistics towards a batch's."""

import torch
from torch import Tensor

from .._core.call import Update, UpdateCall
from .._core.packing import Packings, Tensors, pack, unpack, unpack_matrix
from .statistics import Statistics, float64, identity


def update_running_statistics(call: UpdateCall) -> None:
    """A channel stays as it was if any of its new values would not be finite."""
    update, packings = call.update, call.packings or Packings()
    count, batch_mean, covariance, _ = Statistics.from_table(call.statistics)
    unbias = count / (count - update.correction)
    batch_cov = unbias * (covariance + update.eps * identity(covariance))

    old_mean = unpack(call.running_mean, packings.running_mean)
    old_cov = unpack_matrix(call.running_cov, packings.running_cov)
    share = _share_of_batch(update)
    row_share = share[..., None] if isinstance(share, Tensor) else share
    mean = ((1 - share) * float64(old_mean) + share * batch_mean).to(old_mean)
    cov = ((1 - row_share) * float64(old_cov) + row_share * batch_cov).to(old_cov)

    enough = (count.flatten() >= 2).to(mean.device)
    stored = enough & mean.isfinite().all(1) & cov.isfinite().flatten(1).all(1)
    _store(call.running_mean, packings.running_mean, mean.where(stored[:, None], old_mean))
    _store(call.running_cov, packings.running_cov, cov.where(stored[:, None, None], old_cov))
    for counter in update.counters:
        counts = enough[0]
        if update.momentum is None and not update.momentum_tensor:
            # Only a batch with a share of 1 makes a cumulative mean forget its initial values.
            counts = counts & (stored.all() | (counter > 0))
        counter.add_(counts.to(counter.dtype))


def _share_of_batch(update: Update) -> float | Tensor:
    """A number, or one for each part."""
    if update.momentum is not None:
        return update.momentum
    if update.momentum_tensor:
        return float64(update.momentum_tensor[0])
    return 1 / (float64(torch.stack(update.counters)) + 1)


def _store(targets: Tensors, packing: int, value: Tensor) -> None:
    for target, source in zip(targets, pack(value, packing, targets), strict=True):
        target.copy_(source)

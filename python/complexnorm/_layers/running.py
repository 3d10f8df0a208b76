"""What all batch norms do about their running statistics, be they native, drop-in or converted."""

from typing import Any

import torch
from torch import nn

from .._core.call import BATCH, Conventions, Spec, State, Update
from .._core.checks import check_can_freeze, check_eps
from .._core.collectives import GroupHandle
from .._core.packing import NATIVE, Packings
from .base import widen_statistics

COUNTER = "num_batches_tracked"
_OURS = Conventions()


def batch_norm_spec(
    norm: Any,
    state: State,
    statistic: int,
    frozen: bool,
    inplace: bool,
    sync: GroupHandle | None,
    packings: Packings = NATIVE,
    conventions: Conventions = _OURS,
) -> Spec:
    """Choose the statistics and their update as torch does, by the mode and settings of `norm`."""
    eps = check_eps(norm.eps)
    has_statistics = bool(state.running_mean and state.running_cov)
    if frozen:
        check_can_freeze(has_statistics)
    learns = norm.training and not frozen
    from_batch = learns or not has_statistics
    update = group = None
    if learns and sync is not None:
        group = sync.group_to_sync_with()
    if learns and has_statistics and getattr(norm, "track_running_stats", True):
        stored_eps = eps if conventions.eps_in_running else 0.0
        update = Update(norm.momentum, int(conventions.running_unbiased), stored_eps)
    if not (from_batch or conventions.eps_in_eval):
        eps = 0.0
    set_channels, correction = 1, int(conventions.batch_unbiased)
    return Spec(
        eps,
        statistic,
        BATCH,
        set_channels,
        from_batch,
        update,
        group,
        inplace,
        packings,
        correction,
    )


def mend_loaded_statistics(norm: nn.Module) -> None:
    """Call this after a checkpoint has been loaded, which may have assigned new buffers."""
    widen_statistics(norm)
    # A layer that starts on the meta device may be assigned a checkpoint without a counter.
    counter = norm._buffers.get(COUNTER)
    loaded = [buffer for buffer in norm.buffers(recurse=False) if not buffer.is_meta]
    if counter is not None and counter.is_meta and loaded:
        norm._buffers[COUNTER] = torch.zeros_like(counter, device=loaded[0].device)

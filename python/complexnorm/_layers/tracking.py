"""What the layers that pool over the batch have in common."""

from typing import Any

import torch

from .._core.call import BATCH, Spec, State, Update
from .._core.checks import check_can_freeze, check_eps
from .._core.collectives import GroupHandle
from .._core.packing import NATIVE, Packings
from .._libraries.state_formats import COUNTER
from .._libraries.table import Conventions
from .activation import ActivatedNorm
from .base import widen_statistics


class TrackingNorm(ActivatedNorm):
    """A batch norm, native or drop-in, that update_bn and the sync converters can work on.

    It is no subclass of _BatchNorm, which torch's converter would replace with a real layer.
    """

    num_features: int
    momentum: float | None
    track_running_stats: bool
    inplace = False
    use_global_stats = False
    _sync: GroupHandle | None = None  # present in a synchronised layer

    def reset_running_stats(self) -> None:
        raise NotImplementedError

    def _channels(self) -> int:
        return self.num_features

    def _set_sync(self, handle: GroupHandle | None) -> None:
        if handle is None:
            vars(self).pop("_sync", None)
        else:
            self._sync = handle

    def _load_from_state_dict(self, *arguments: Any) -> None:
        super()._load_from_state_dict(*arguments)
        widen_statistics(self)
        # A layer that starts on the meta device may be assigned a checkpoint without a counter.
        counter = self._buffers.get(COUNTER)
        loaded = [buffer for buffer in self.buffers(recurse=False) if not buffer.is_meta]
        if counter is not None and counter.is_meta and loaded:
            self._buffers[COUNTER] = torch.zeros_like(counter, device=loaded[0].device)


def batch_norm_spec(
    norm: Any,
    state: State,
    statistic: int,
    frozen: bool = False,
    inplace: bool = False,
    packings: Packings = NATIVE,
    conventions: Conventions = Conventions(),  # noqa: B008
) -> Spec:
    """Choose the statistics and their update as torch does, by the mode and settings of `norm`."""
    eps, has_statistics = check_eps(norm.eps), len(state.running_mean and state.running_cov) > 0
    unbiased, running_unbiased, eps_in_running, eps_in_eval = conventions
    if frozen:
        check_can_freeze(has_statistics)
    update = group = None
    learns = norm.training and not frozen
    if learns and norm._sync is not None:
        group = norm._sync.group_to_sync_with()
    if learns and has_statistics and norm.track_running_stats:
        update = Update(norm.momentum, int(running_unbiased), eps if eps_in_running else 0.0)
    from_batch = learns or not has_statistics
    eps = eps if from_batch or eps_in_eval else 0.0
    return Spec(eps, statistic, BATCH, 1, from_batch, update, group, inplace, packings, +unbiased)

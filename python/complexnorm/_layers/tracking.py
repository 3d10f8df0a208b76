"""What the layers that pool over the batch have in common."""

from typing import Any

import torch
import torch.distributed as dist

from .._core.collectives import GroupHandle
from .._libraries.state_formats import COUNTER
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

    def _check_can_freeze(self, has_statistics: bool) -> None:
        if self.use_global_stats and not has_statistics:
            raise ValueError(
                "use_global_stats=True needs running statistics, got track_running_stats=False"
            )

    def _group_to_sync_with(self) -> dist.ProcessGroup | None:
        """The ranks to pool batch statistics with in a training call, if any."""
        return None if self._sync is None else self._sync.group_to_sync_with()

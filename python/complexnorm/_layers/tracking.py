"""What the layers that pool over the batch have in common."""

from typing import Any

import torch
import torch.distributed as dist

from .._core.call import Call
from .._core.checks import Input
from .._core.collectives import GroupHandle
from .._core.packing import Tensors
from .._libraries.state_formats import COUNTER
from .._routes.normalize import normalize
from .activation import Activation, normalize_and_activate
from .base import ComplexNorm, widen_statistics
from .fusion import Fusion


class TrackingNorm(ComplexNorm):
    """A batch norm, native or drop-in, that update_bn and the sync converters can work on.

    It is no subclass of _BatchNorm, which torch's converter would replace with a real layer.
    """

    num_features: int
    momentum: float | None
    track_running_stats: bool
    activation: Activation | None
    inplace = False
    use_global_stats = False
    _fusion: Fusion | None = None  # with an activation that lies outside the layer
    _sync: GroupHandle | None = None  # present in a synchronised layer

    def reset_running_stats(self) -> None:
        raise NotImplementedError

    def _describe(self, input: Tensors, layout: int, channel_dim: int) -> Call:
        """The call that the layer makes in its present mode, without the activation."""
        raise NotImplementedError

    def _run(self, call: Call) -> Input:
        activation = self._modules.get("activation")  # getattr is ten times slower for a module
        if activation is not None or (activation := self.activation) is not None:
            return normalize_and_activate(call, activation, self.num_features)
        return normalize(call) if self._fusion is None else self._fusion.normalize(self, call)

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

"""The drop-in for layers that are made of two real batch norms."""

import warnings
from collections.abc import Sequence
from typing import Any

import torch.distributed as dist
from torch import nn

from .._collectives import GroupHandle
from .._torch_private import constant_when_compiled
from .layer import DropIn, Plan
from .storage import COUNTER

_EVERYONE = GroupHandle(None)
_warned_of_no_sync = False


class Part(nn.Module):
    """A real batch norm's state and settings. The parent computes for both of its parts at once.

    It is no _BatchNorm, which torch's converter would replace with a layer that nobody calls.
    """

    _version = 2  # that of torch's layer, whose checkpoints these are
    eps: float
    momentum: float | None
    track_running_stats: bool

    def _load_from_state_dict(
        self, state_dict: dict[str, Any], prefix: str, metadata: dict[str, Any], *rest: Any
    ) -> None:
        # torch's layer also accepts checkpoints from before it had a counter.
        counter = getattr(self, COUNTER)
        if metadata.get("version", 1) < 2 and counter is not None and not counter.is_meta:
            state_dict.setdefault(prefix + COUNTER, counter)
        super()._load_from_state_dict(state_dict, prefix, metadata, *rest)


def settings_of(part: Any) -> tuple[bool, float, float | None, bool]:
    """What both parts must agree on."""
    return part.training, part.eps, part.momentum, part.track_running_stats


def _of_both_parts(name: str) -> Any:
    def get(layer: "SplitDropIn") -> Any:
        return getattr(layer._holders()[0], name)

    def set_(layer: "SplitDropIn", value: Any) -> None:
        for part in layer._holders():
            setattr(part, name, value)

    return property(get, set_)


@constant_when_compiled
def _warn_if_there_are_peers() -> bool:
    global _warned_of_no_sync
    if not _warned_of_no_sync and _EVERYONE.peers() is not None:
        _warned_of_no_sync = True
        warnings.warn(
            "complexnorm: a converted split batch norm trains unsynchronised in a group of several "
            "ranks. torch's SyncBatchNorm.convert_sync_batchnorm would have synchronised the "
            "original, but skips drop-ins: call complexnorm.convert_sync_batchnorm instead.",
            stacklevel=2,
        )
    return _warned_of_no_sync


class SplitDropIn(DropIn):
    """As in the originals, the settings and the mode that count are those of the two children."""

    _parts: tuple[str, ...]
    _converted = False

    eps = _of_both_parts("eps")
    momentum = _of_both_parts("momentum")
    affine = _of_both_parts("affine")
    track_running_stats = _of_both_parts("track_running_stats")

    def _holders(self) -> Sequence[nn.Module]:
        modules: Any = self._modules
        return modules[self._parts[0]], modules[self._parts[1]]

    def _plan(self, has_statistics: bool) -> Plan:
        re, im = self._holders()
        if settings_of(re) != settings_of(im):
            raise ValueError(
                f"{' and '.join(self._parts)} must agree on training, eps, momentum and "
                f"track_running_stats, got {settings_of(re)} and {settings_of(im)}"
            )
        training, eps, momentum, tracks = settings_of(re)
        training = not self._is_frozen(has_statistics) and training
        # Unlike the others, torch's layer uses statistics that it has stopped tracking.
        updates, reads = has_statistics and training and tracks, has_statistics and not training
        return Plan(updates, reads, eps, momentum)

    def _peers(self) -> dist.ProcessGroup | None:
        if not self._holders()[0].training:
            return None
        if self._sync is not None:
            return self._sync.peers()
        if self._converted:
            _warn_if_there_are_peers()
        return None

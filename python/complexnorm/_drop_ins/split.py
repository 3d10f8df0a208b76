"""The drop-in for layers that are made of two real batch norms."""

import warnings
from collections.abc import Sequence
from typing import Any

import torch.distributed as dist
from torch import nn

from .._core.call import Call, Settings, Update
from .._core.checks import Input, check_eps
from .._core.collectives import GroupHandle
from .._core.torch_private import constant_when_compiled
from .._libraries.state_formats import COUNTER, PER_PART, ROLES
from .._routes.normalize import normalize
from .layer import DropIn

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
        return getattr(layer._state_owners()[0], name)

    def set_(layer: "SplitDropIn", value: Any) -> None:
        for part in layer._state_owners():
            setattr(part, name, value)

    return property(get, set_)


@constant_when_compiled
def _warn_if_there_are_other_ranks() -> bool:
    global _warned_of_no_sync
    if not _warned_of_no_sync and _EVERYONE.group_to_sync_with() is not None:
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

    def _state_owners(self) -> Sequence[nn.Module]:
        modules: Any = self._modules
        return modules[self._parts[0]], modules[self._parts[1]]

    def _normalize(self, input: Input, layout: str | None) -> Any:
        tensors, code, channel_dim = self._checked_input(input, layout)
        re, im = self._state_owners()
        if settings_of(re) != settings_of(im):
            raise ValueError(
                f"{' and '.join(self._parts)} must agree on training, eps, momentum and "
                f"track_running_stats, got {settings_of(re)} and {settings_of(im)}"
            )
        learning, eps, momentum, tracks = settings_of(re)
        weight, bias, mean, cov, counters = map(self._stored, ROLES)
        has_statistics = bool(mean and cov)
        if self.use_global_stats:
            self._check_can_freeze(has_statistics)
            learning = False
        settings = Settings(
            layout=code,
            channel_dim=channel_dim,
            # Unlike the others, torch's layer uses statistics that it has stopped tracking.
            batch_statistics=learning or not has_statistics,
            eps=check_eps(eps),
            whiten=False,
        )
        call = Call(tensors, settings, weight=weight, bias=bias, packings=PER_PART.packings)
        if has_statistics:
            call.running_mean, call.running_cov = mean, cov
        if learning:
            settings.process_group = self._group_to_sync_with()
            if has_statistics and tracks:
                call.update = Update(momentum, counters)
        return normalize(call)

    def _group_to_sync_with(self) -> dist.ProcessGroup | None:
        if self._sync is not None:
            return self._sync.group_to_sync_with()
        if self._converted:
            _warn_if_there_are_other_ranks()
        return None

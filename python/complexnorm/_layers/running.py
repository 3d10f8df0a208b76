"""What all batch norms do about their running statistics, be they native, drop-in or converted."""

import sys
from collections.abc import Callable, Iterator
from types import FrameType
from typing import Any

import torch
from torch import nn

from .._core.call import BATCH, Conventions, Spec, State, Update
from .._core.checks import check_can_freeze, check_eps
from .._core.collectives import GroupHandle
from .._core.packing import NATIVE, Packings
from .._core.torch_private import RealBatchNorm
from .base import widen_statistics

COUNTER = "num_batches_tracked"
_OURS = Conventions()
_DECOY = "_decoy_for_sync_converters"


class PoolsOverBatch:
    """Is mixed into the batch norms that have no real norm inside, for tools that look for those.

    The sync converters of torch, Lightning, timm and mmengine go through `named_children()`, and
    hand back a SyncBatchNorm for each real batch norm. So they are shown a decoy, which is
    registered nowhere. What comes back in its place turns synchronising on or off.
    """

    _sync: GroupHandle | None = None

    def named_children(self) -> Iterator[tuple[str, nn.Module]]:
        children: Iterator[tuple[str, nn.Module]] = super().named_children()  # type: ignore[misc]
        # Any other caller would take the decoy for a child, or this layer for a container.
        if torch.compiler.is_compiling() or not _is_sync_converter(sys._getframe(1)):
            return children
        kind = RealBatchNorm if self._sync is None else nn.SyncBatchNorm
        return iter([*children, (_DECOY, kind(1, affine=False, track_running_stats=False))])

    def add_module(self, name: str, module: nn.Module | None) -> None:
        if name != _DECOY:
            super().add_module(name, module)  # type: ignore[misc]
        elif not isinstance(module, nn.SyncBatchNorm):
            self._sync = None
        elif self._sync is None or module.process_group is not None:
            self._sync = GroupHandle(module.process_group)

    def __setattr__(self, name: str, value: Any) -> None:
        if name == _DECOY:
            self.add_module(name, value)
        else:
            super().__setattr__(name, value)

    def register_forward_hook(self, hook: Callable[..., Any], **options: Any) -> Any:
        refuse_opacus(hook)
        return super().register_forward_hook(hook, **options)  # type: ignore[misc]


def _is_sync_converter(caller: FrameType) -> bool:
    is_lightnings = caller.f_globals.get("__name__", "").endswith(".layer_sync")
    return is_lightnings or "sync" in caller.f_code.co_name.lower().replace("async", "")


def refuse_opacus(hook: Callable[..., Any]) -> None:
    """Opacus finds batch norms by their class or their buffers, and hooks whatever it accepts."""
    if str(getattr(hook, "__module__", "")).startswith("opacus."):
        raise ValueError(
            "complexnorm: a batch norm mixes the samples of a batch, which voids the guarantee of "
            "Opacus. Use a group, instance, layer or RMS norm."
        )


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
    has_statistics = len(state.running_mean) > 0 and len(state.running_cov) > 0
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

"""Turns synchronised statistics on and off throughout a model."""

import warnings

import torch.distributed as dist
from torch import nn

from .._core.collectives import GroupHandle
from .._core.torch_private import RealBatchNorm
from .._drop_ins.children import AnyRankBatchNorm, warn_left_unsynchronised
from .._layers.batch_norm import UNSYNCHRONISED_LAYERS, ComplexBatchNorm, SyncComplexBatchNorm
from .._layers.tracking import TrackingNorm
from .tree import replace_modules

_CLASS_BEFORE = "_class_before_sync"


def convert_sync_batchnorm(
    model: nn.Module, process_group: dist.ProcessGroup | None = None
) -> nn.Module:
    """Synchronise every batch norm in ``model``: ours, drop-ins and torch's real ones.

    Parameters, buffers and the training mode stay the same objects and values. Returns the model,
    or its replacement if it is itself a real batch norm.
    """
    handle = GroupHandle(process_group)

    def synchronised(module: nn.Module) -> nn.Module | None:
        if isinstance(module, TrackingNorm):
            if (
                type(module) in UNSYNCHRONISED_LAYERS
            ):  # a subclass keeps its class, and so its behaviour
                ranks = module._ranks
                module.__class__ = SyncComplexBatchNorm  # in place, so that hooks stay bound to it
                module._ranks = ranks
            module._set_sync(handle)
            return module
        if isinstance(module, RealBatchNorm):
            if type(module).forward not in (RealBatchNorm.forward, nn.SyncBatchNorm.forward):
                if isinstance(module, nn.SyncBatchNorm):
                    module.process_group = process_group
                else:
                    warn_left_unsynchronised(module)
                return module
            converted: nn.Module = nn.SyncBatchNorm.convert_sync_batchnorm(module, process_group)
            before = getattr(module, _CLASS_BEFORE, type(module))
            if before in (nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d):
                setattr(converted, _CLASS_BEFORE, before)
            return converted
        return None

    return replace_modules(model, synchronised)


def revert_sync_batchnorm(model: nn.Module) -> nn.Module:
    """Undo :func:`convert_sync_batchnorm`, also for layers that were built synchronised."""
    for module in model.modules():
        if type(module) is SyncComplexBatchNorm:
            by_ranks = {layer._ranks: layer for layer in UNSYNCHRONISED_LAYERS}
            module.__class__ = by_ranks.get(module._ranks, ComplexBatchNorm)  # type: ignore[assignment]
        elif type(module) is nn.SyncBatchNorm:
            module.__class__ = vars(module).pop(_CLASS_BEFORE, AnyRankBatchNorm)
            del module.process_group
        elif isinstance(module, nn.SyncBatchNorm):
            warnings.warn(
                f"complexnorm left a {type(module).__name__} synchronised: it is a subclass of "
                "SyncBatchNorm, whose own behaviour an ordinary layer would lose.",
                stacklevel=2,
            )
        if isinstance(module, TrackingNorm):
            module._set_sync(None)
    return model

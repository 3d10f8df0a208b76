"""Turns synchronised statistics on and off throughout a model."""

import copy

import torch.distributed as dist
from torch import Tensor, nn

from ._base import Norm
from ._collectives import GroupHandle
from ._modules import PLAIN_LAYERS, ComplexBatchNorm, SyncComplexBatchNorm
from ._torch_private import RealBatchNorm
from ._tree import replace_modules

_PLAIN_CLASS = "_class_before_sync"


class AnyRankBatchNorm(RealBatchNorm):
    """What a real SyncBatchNorm of unknown origin reverts to. Pickles name it: do not move it."""

    def _check_input_dim(self, input: Tensor) -> None:
        if input.ndim < 2:
            raise ValueError(f"expected at least 2D input (got {input.ndim}D input)")


def _twin(module: nn.Module, cls: type[nn.Module]) -> nn.Module:
    """A module of another class with the same tensors, settings and hooks."""
    twin = cls.__new__(cls)
    for name, value in vars(module).items():
        vars(twin)[name] = copy.copy(value) if isinstance(value, dict | set) else value
    return twin


def convert_sync_batchnorm(
    model: nn.Module, process_group: dist.ProcessGroup | None = None
) -> nn.Module:
    """Synchronise every batch norm in ``model``: ours, drop-ins and torch's real ones.

    Parameters, buffers and the training mode stay the same objects and values. Returns the model,
    or its replacement if it is itself a batch norm.
    """
    handle = GroupHandle(process_group)

    def synchronised(module: nn.Module) -> nn.Module | None:
        if isinstance(module, Norm):
            if type(module) in PLAIN_LAYERS:  # a subclass keeps its class, and so its behaviour
                ranks = module._ranks
                module = _twin(module, SyncComplexBatchNorm)
                module._ranks = ranks
            module._sync = handle  # type: ignore[assignment]
            return module
        if isinstance(module, RealBatchNorm):
            converted: nn.Module = nn.SyncBatchNorm.convert_sync_batchnorm(module, process_group)
            plain = getattr(module, _PLAIN_CLASS, type(module))
            if plain in (nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d):
                setattr(converted, _PLAIN_CLASS, plain)
            return converted
        return None

    return replace_modules(model, synchronised)


def revert_sync_batchnorm(model: nn.Module) -> nn.Module:
    """Undo :func:`convert_sync_batchnorm`, also for layers that were built synchronised."""

    def plain(module: nn.Module) -> nn.Module | None:
        if type(module) is SyncComplexBatchNorm:
            by_ranks = {layer._ranks: layer for layer in PLAIN_LAYERS}
            module = _twin(module, by_ranks.get(module._ranks, ComplexBatchNorm))
        elif isinstance(module, nn.SyncBatchNorm):
            module = _twin(module, getattr(module, _PLAIN_CLASS, AnyRankBatchNorm))
        elif not isinstance(module, Norm):
            return None
        for name in ("_sync", "process_group", _PLAIN_CLASS):
            vars(module).pop(name, None)
        return module

    return replace_modules(model, plain)

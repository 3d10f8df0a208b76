"""Turns synchronised statistics on and off throughout a model."""

import warnings
from collections.abc import Callable

import torch.distributed as dist
from torch import nn

from .._core.collectives import GroupHandle
from .._core.torch_private import RealBatchNorm
from .._layers.batch_norm import UNSYNCHRONISED_LAYERS, ComplexBatchNorm, SyncComplexBatchNorm
from ..compat._convert.converted import Converted
from ..compat._drop_ins.layers import DropIn
from ..compat._drop_ins.libraries import LIBRARIES
from ..compat._drop_ins.two_norms import (
    CHILD_CLASSES,
    AnyRankBatchNorm,
    ChildBatchNorm,
    SplitDropIn,
)

_CLASS_BEFORE = "_class_before_sync"


def convert_sync_batchnorm(
    model: nn.Module, process_group: dist.ProcessGroup | None = None
) -> nn.Module:
    """Synchronise every batch norm in ``model``: ours, drop-ins and torch's real ones.

    Parameters, buffers and the training mode stay the same objects and values. Returns the model,
    or its replacement if it is itself a real batch norm.

    Example:
        >>> type(cn.convert_sync_batchnorm(cn.ComplexBatchNorm2d(4))).__name__
        'SyncComplexBatchNorm'
    """
    handle = GroupHandle(process_group)

    def synchronised(module: nn.Module) -> nn.Module | None:
        if is_our_batch_norm(module):
            # A subclass keeps its class, and so its behaviour.
            if type(module) in UNSYNCHRONISED_LAYERS:
                ranks = module._ranks
                module.__class__ = SyncComplexBatchNorm  # in place, so that hooks stay bound to it
                module._ranks = ranks
            set_sync(module, handle)
            return module
        if isinstance(module, RealBatchNorm):
            if type(module).forward not in (RealBatchNorm.forward, nn.SyncBatchNorm.forward):
                if isinstance(module, nn.SyncBatchNorm):
                    module.process_group = process_group
                else:
                    _warn_left_unsynchronised(module)
                return module
            converted: nn.Module = nn.SyncBatchNorm.convert_sync_batchnorm(module, process_group)
            before = getattr(module, _CLASS_BEFORE, type(module))
            if before in (nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d):
                setattr(converted, _CLASS_BEFORE, before)
            return converted
        return None

    return replace_modules(model, synchronised)


def revert_sync_batchnorm(model: nn.Module) -> nn.Module:
    """Undo :func:`convert_sync_batchnorm`, also for layers that were built synchronised.

    Example:
        >>> type(cn.revert_sync_batchnorm(cn.SyncComplexBatchNorm(4))).__name__
        'ComplexBatchNorm'
    """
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
        if is_our_batch_norm(module):
            set_sync(module, None)
    return model


def is_our_batch_norm(module: nn.Module) -> bool:
    """Tell whether it is a native batch norm, a drop-in for one, or a converted one."""
    if isinstance(module, Converted):
        return module._complexnorm.norm is not None and module._complexnorm.norm.kind == "batch"
    if isinstance(module, DropIn):
        return LIBRARIES[module._library].kind == "batch"
    return isinstance(module, ComplexBatchNorm)


def set_sync(norm: nn.Module, handle: GroupHandle | None) -> None:
    """Turn synchronising on or off in one of our batch norms."""
    if isinstance(norm, SplitDropIn):
        for child in norm._norm.owners(norm):
            for member in child.modules():
                _set_sync_of_real(member, handle)
    else:
        vars(norm)["_sync"] = handle


def _set_sync_of_real(module: nn.Module, handle: GroupHandle | None) -> None:
    """Whatever now stands in the place of a split drop-in's child synchronises itself."""
    if type(module) in (nn.SyncBatchNorm, nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d):
        alike = [kind for kind in CHILD_CLASSES if issubclass(kind, type(module))]
        module.__class__ = alike[0] if alike else ChildBatchNorm  # so that hooks stay bound to it
        vars(module).pop("process_group", None)
    if isinstance(module, ChildBatchNorm):
        module._sync = handle
    elif isinstance(module, RealBatchNorm) and handle is not None:
        _warn_left_unsynchronised(module)


def _warn_left_unsynchronised(module: nn.Module) -> None:
    warnings.warn(
        f"complexnorm left a {type(module).__name__} as it is: it is a subclass of a real batch "
        "norm, whose own behaviour SyncBatchNorm would lose.",
        stacklevel=2,
    )


Replacement = Callable[[nn.Module], nn.Module | None]


def replace_modules(model: nn.Module, replacement: Replacement) -> nn.Module:
    """Put replacement(module) in each module's place, or look inside it if that gives None.

    A module that occurs several times is asked about once, and stays shared.
    """
    return _visit(model, replacement, done={})


# Not a closure: one that calls itself is a cycle, and would keep the model alive.
def _visit(
    module: nn.Module, replacement: Replacement, done: dict[nn.Module, nn.Module]
) -> nn.Module:
    if module not in done:
        new = replacement(module)
        done[module] = module if new is None else new
        if new is None:
            # Not named_children(), which lists a repeated child only once.
            for name, child in module._modules.items():
                if child is not None:
                    module._modules[name] = _visit(child, replacement, done)
    return done[module]

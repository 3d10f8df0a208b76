"""Recomputes running statistics, as after weight averaging."""

from collections.abc import Iterable
from typing import Any

import torch
from torch import nn

from .._core.torch_private import RealBatchNorm
from .._drop_ins.two_norms import SplitDropIn
from .._layers.tracking import TrackingNorm


@torch.no_grad()
def update_bn(
    loader: Iterable[Any], model: nn.Module, device: torch.device | str | int | None = None
) -> None:
    """``torch.optim.swa_utils.update_bn`` for complex and real batch norms together.

    Running statistics become the plain mean over the batches of ``loader``; of a list or tuple, the
    first item is the input. Frozen layers keep theirs. If a batch raises, nothing has changed.
    """
    frozen = {
        member
        for module in model.modules()
        if isinstance(module, TrackingNorm | RealBatchNorm)
        and getattr(module, "use_global_stats", False)
        for member in module.modules()
    }
    layers = [
        module
        for module in model.modules()
        if isinstance(module, TrackingNorm | RealBatchNorm)
        and not isinstance(module, SplitDropIn)  # its children are among the real ones
        and module.track_running_stats
        and module not in frozen
    ]
    if not layers:
        return
    modes = {module: module.training for module in model.modules()}
    momenta = {layer: layer.momentum for layer in layers}
    backups = [
        (layer, name, buffer.clone()) for layer in layers for name, buffer in layer.named_buffers()
    ]
    try:
        for layer in layers:
            layer.reset_running_stats()
            layer.momentum = None
        model.train()
        batches = 0
        for batch in loader:
            input = batch[0] if isinstance(batch, list | tuple) else batch
            model(input if device is None else _to(input, device))
            batches += 1
        if batches == 0:
            raise ValueError("loader must yield at least one batch, got none")
    except BaseException:
        for layer, name, backup in backups:  # by name, as a 16-bit buffer has been replaced
            layer.get_buffer(name).copy_(backup)
        raise
    finally:
        for layer, momentum in momenta.items():
            layer.momentum = momentum
        for module, training in modes.items():
            module.training = training


def _to(input: Any, device: torch.device | str | int) -> Any:
    if isinstance(input, list | tuple):  # a pair (re, im)
        return tuple(part.to(device) for part in input)
    return input.to(device)

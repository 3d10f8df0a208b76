"""Recomputes running statistics, as after weight averaging."""

from collections.abc import Iterable
from typing import Any

import torch
from torch import nn

from .._core.torch_private import RealBatchNorm
from ..compat._convert.converted import Converted
from ..compat._convert.guard import AVERAGES
from .sync import is_our_batch_norm


@torch.no_grad()
def update_bn(
    loader: Iterable[Any], model: nn.Module, device: torch.device | str | int | None = None
) -> None:
    """``torch.optim.swa_utils.update_bn`` for complex and real batch norms together.

    Running statistics become the plain mean over the batches of ``loader``; of a list or tuple, the
    first item is the input. Frozen layers keep theirs. If a batch raises, nothing has changed.

    Example:
        >>> norm = cn.ComplexBatchNorm1d(4)
        >>> cn.update_bn(torch.randn(3, 8, 4, dtype=torch.complex64), norm)
        >>> norm.num_batches_tracked
        tensor(3)
    """
    norms = [m for m in model.modules() if isinstance(m, RealBatchNorm) or is_our_batch_norm(m)]
    frozen = {
        m for norm in norms if getattr(norm, "use_global_stats", False) for m in norm.modules()
    }
    # A split layer has no buffers of its own, and its children are among the real norms.
    layers: list[Any] = [
        norm
        for norm in norms
        if list(norm.buffers(recurse=False))
        and getattr(norm, "track_running_stats", True)
        and norm not in frozen
    ]
    converted = [norm for norm in norms if isinstance(norm, Converted)]
    if not layers:
        return
    modes = {module: module.training for module in model.modules()}
    momenta = {layer: layer.momentum for layer in layers}
    backups = [
        (layer, name, buffer.clone()) for layer in layers for name, buffer in layer.named_buffers()
    ]
    try:
        for layer in layers:
            if isinstance(layer, Converted):  # its own method, if any, may spare the counter
                layer._complexnorm.norm.reset_running_stats(layer)  # type: ignore[union-attr,arg-type]
            else:
                layer.reset_running_stats()
            layer.momentum = None
        for norm in converted:
            vars(norm)[AVERAGES] = True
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
        for norm in converted:
            vars(norm).pop(AVERAGES, None)
        for layer, momentum in momenta.items():
            layer.momentum = momentum
        for module, training in modes.items():
            module.training = training


def _to(input: Any, device: torch.device | str | int) -> Any:
    if isinstance(input, list | tuple):  # a pair (re, im)
        return tuple(part.to(device) for part in input)
    return input.to(device)

"""Each drop-in beside the native layer in the same input form."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

import complexnorm as cn
from complexnorm._libraries.table import LIBRARIES

from .cases import MEDIUM
from .timing import Step


class Cplx(NamedTuple):
    real: Tensor
    imag: Tensor


def _build_drop_in(name: str, channels: int) -> nn.Module:
    if name == "speechbrain":
        return cn.compat.drop_in(name, input_size=2 * channels, track_running_stats=True)
    features = 2 * channels if name == "dccrn" else channels
    return cn.compat.drop_in(name, features, track_running_stats=True)


def _sample(form: str, channel_dim: int, device: torch.device) -> tuple[Tensor, ...]:
    z = torch.complex(*MEDIUM.sample(device)).movedim(1, channel_dim).contiguous()
    if form == "complex":
        return (z,)
    if form == "last":
        return (torch.view_as_real(z),)
    parts = z.real.contiguous(), z.imag.contiguous()
    return (torch.cat(parts, channel_dim),) if form == "halves" else parts


def _training_step(
    layer: nn.Module,
    forward: Callable[[], Any],
    inputs: tuple[Tensor, ...],
    grads: tuple[Tensor, ...],
) -> Step:
    wanted = [*inputs, *layer.parameters()]
    return lambda: torch.autograd.grad(forward(), wanted, grads)


def drop_in_steps(name: str, device: torch.device) -> dict[str, Step]:
    library, channel_dim = LIBRARIES[name], -1 if name == "speechbrain" else 1
    inputs = tuple(
        part.requires_grad_() for part in _sample(library.call_style, channel_dim, device)
    )
    grads = _sample(library.call_style, channel_dim, device)
    drop_in = _build_drop_in(name, MEDIUM.channels).to(device)
    native = cn.ComplexBatchNorm(
        MEDIUM.channels,
        device=device,
        whiten=not library.children,
        layout=library.call_style if library.call_style in ("last", "halves") else None,
        channel_dim=channel_dim,
    )
    arguments = (Cplx(*inputs),) if library.call_style == "object" else inputs
    argument = inputs if len(inputs) == 2 else inputs[0]
    return {
        "native": _training_step(native, lambda: native(argument), inputs, grads),
        "drop-in": _training_step(drop_in, lambda: drop_in(*arguments), inputs, grads),
    }

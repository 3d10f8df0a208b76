"""Each drop-in beside the native layer in the same input form."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

import complexnorm as cn
from complexnorm.compat._drop_ins.libraries import LIBRARIES

from .cases import Case
from .timing import Step

BATCH_NORMS = [name for name, library in LIBRARIES.items() if library.kind == "batch"]


class Cplx(NamedTuple):
    real: Tensor
    imag: Tensor


def _build_drop_in(name: str, channels: int) -> nn.Module:
    if name == "speechbrain":
        return cn.compat.drop_in(name, input_size=2 * channels, track_running_stats=True)
    features = 2 * channels if name == "dccrn" else channels
    return cn.compat.drop_in(name, features, track_running_stats=True)


def _build_native(name: str, channels: int, channel_dim: int) -> nn.Module:
    library = LIBRARIES[name]
    layout = library.call_style if library.call_style in ("last", "halves") else None
    return cn.ComplexBatchNorm(
        channels, whiten=not library.children, layout=layout, channel_dim=channel_dim
    )


def _sample(case: Case, style: str, channel_dim: int, device: torch.device) -> tuple[Tensor, ...]:
    z = torch.complex(*case.sample(device)).movedim(1, channel_dim).contiguous()
    if style == "complex":
        return (z,)
    if style == "last":
        return (torch.view_as_real(z),)
    parts = z.real.contiguous(), z.imag.contiguous()
    return (torch.cat(parts, channel_dim),) if style == "halves" else parts


def drop_in_steps(name: str, case: Case, training: bool, device: torch.device) -> dict[str, Step]:
    style, channel_dim = LIBRARIES[name].call_style, -1 if name == "speechbrain" else 1
    inputs = tuple(part.requires_grad_() for part in _sample(case, style, channel_dim, device))
    grads = _sample(case, style, channel_dim, device)
    argument = Cplx(*inputs) if style == "object" else inputs if style == "pair" else inputs[0]

    def step(build: Callable[[], nn.Module], unpacks: bool) -> Step:
        layers = [build().to(device).train(training) for _ in range(case.chain)]
        wanted = [*inputs, *(parameter for layer in layers for parameter in layer.parameters())]

        def forward() -> Any:
            y: Any = argument
            for layer in layers:
                y = layer(*y) if unpacks else layer(y)
            return y

        if training:
            return lambda: torch.autograd.grad(forward(), wanted, grads)
        return torch.no_grad()(forward)

    return {
        "native": step(lambda: _build_native(name, case.channels, channel_dim), unpacks=False),
        "drop-in": step(lambda: _build_drop_in(name, case.channels), unpacks=style == "pair"),
    }

"""Times each drop-in beside the native layer in the same input form."""

import argparse
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

import complexnorm as cn
from complexnorm._compat.libraries import LIBRARIES

from .timing import Step, measure

SHAPE = (4, 32, 257, 65)  # "medium": the first layer of DCUNet-10


class Cplx(NamedTuple):
    real: Tensor
    imag: Tensor


def build_drop_in(name: str, channels: int) -> nn.Module:
    if name == "speechbrain":
        return cn.compat.drop_in(name, input_size=2 * channels, track_running_stats=True)
    features = 2 * channels if name == "dccrn" else channels
    return cn.compat.drop_in(name, features, track_running_stats=True)


def sample(form: str, channel_dim: int) -> tuple[Tensor, ...]:
    z = torch.randn(SHAPE, dtype=torch.complex64).movedim(1, channel_dim).contiguous()
    if form == "complex":
        return (z,)
    if form == "last":
        return (torch.view_as_real(z),)
    parts = z.real.contiguous(), z.imag.contiguous()
    return (torch.cat(parts, channel_dim),) if form == "halves" else parts


def training_step(
    layer: nn.Module,
    forward: Callable[[], Any],
    inputs: tuple[Tensor, ...],
    grads: tuple[Tensor, ...],
) -> Step:
    wanted = [*inputs, *layer.parameters()]
    return lambda: torch.autograd.grad(forward(), wanted, grads)


def contenders(name: str) -> dict[str, Step]:
    library, channel_dim = LIBRARIES[name], -1 if name == "speechbrain" else 1
    inputs = tuple(part.requires_grad_() for part in sample(library.form, channel_dim))
    grads = sample(library.form, channel_dim)
    drop_in = build_drop_in(name, SHAPE[1])
    native = cn.ComplexBatchNorm(
        SHAPE[1],
        whiten=not library.parts,
        layout=library.form if library.form in ("last", "halves") else None,
        channel_dim=channel_dim,
    )
    arguments = (Cplx(*inputs),) if library.form == "object" else inputs
    argument = inputs if len(inputs) == 2 else inputs[0]
    return {
        "native": training_step(native, lambda: native(argument), inputs, grads),
        "drop-in": training_step(drop_in, lambda: drop_in(*arguments), inputs, grads),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=float, default=3.0, help="spent on each library")
    seconds = parser.parse_args().seconds
    print(f"Forward and backward on {SHAPE}, float32, {torch.get_num_threads()} threads\n")
    print("| Drop-in | Native, ms | Drop-in, ms | Ratio |\n|---|---|---|---|")
    for name in cn.compat.names():
        native, drop_in = (t.median for t in measure(contenders(name), seconds).values())
        print(f"| {name} | {1e3 * native:.2f} | {1e3 * drop_in:.2f} | {drop_in / native:.2f} |")


if __name__ == "__main__":
    main()

"""What `convert` gains on a whole model, asteroid's DCUNet: `make bench-conversion`."""

import copy
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn

import complexnorm as cn
from complexnorm._tools.tree import replace_modules

from .report import markdown
from .timing import Step, measure


class _NoNorm(nn.Module):
    def forward(self, *parts: Any) -> Any:
        return parts[0] if len(parts) == 1 else parts


def without_norms(converted: nn.Module) -> nn.Module:
    return replace_modules(
        copy.deepcopy(converted), lambda m: _NoNorm() if isinstance(m, cn.ComplexNorm) else None
    )


def saved_bytes(model: nn.Module, x: Tensor) -> int:
    saved = {}

    def record(tensor: Tensor) -> Tensor:
        saved[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage()
        return tensor.detach()

    with torch.autograd.graph.saved_tensors_hooks(record, lambda tensor: tensor):
        model(x)
    return sum(storage.nbytes() for storage in saved.values())


def _step(model: nn.Module, x: Tensor) -> Step:
    parameters = [p for p in model.parameters() if p.requires_grad]
    return lambda: torch.autograd.grad(model(x).abs().mean(), parameters, allow_unused=True)


def rows(name: str, original: nn.Module, x: Tensor, seconds: float) -> Iterator[list[str]]:
    converted = cn.convert(copy.deepcopy(original))
    variants = {
        "as it was": original,
        "`convert`": converted,
        "`convert` with `example`": cn.convert(copy.deepcopy(original), example=(x,)),
        "without norms": without_norms(converted),
    }
    timings = measure({key: _step(model, x) for key, model in variants.items()}, seconds)
    for key, model in variants.items():
        yield [
            f"{name}, {key}",
            f"{saved_bytes(model, x) / 2**20:.1f}",
            f"{1e3 * timings[key].median:.0f}",
        ]


if __name__ == "__main__":
    from asteroid.models import DCUNet

    torch.manual_seed(0)
    dcunet = DCUNet("DCUNet-10", fix_length_mode="pad")
    table = rows("DCUNet-10", dcunet, torch.randn(2, 1, 16_000), seconds=30)
    print(markdown(["Model", "Saved for backward, MiB", "Step, ms"], table))

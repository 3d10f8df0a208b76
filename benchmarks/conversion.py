"""What `convert` gains on a whole model, asteroid's DCUNet: `make bench-conversion`."""

import copy
from collections.abc import Iterator

import torch
from torch import Tensor, nn

import complexnorm as cn

from .allocations import alive_after, allocations_of
from .report import markdown
from .timing import Step, measure


def _step(model: nn.Module, x: Tensor) -> Step:
    parameters = [p for p in model.parameters() if p.requires_grad]
    return lambda: torch.autograd.grad(model(x).abs().mean(), parameters, allow_unused=True)


def rows(name: str, original: nn.Module, x: Tensor, seconds: float) -> Iterator[list[str]]:
    variants = {
        "as it was": original,
        "`convert`": cn.convert(copy.deepcopy(original)),
        "`convert` with `example`": cn.convert(copy.deepcopy(original), example=(x,)),
    }
    steps = {key: _step(model, x) for key, model in variants.items()}
    timings = measure(steps, seconds)
    for key, model in variants.items():
        sizes = alive_after(model, x), allocations_of(steps[key]).peak
        milliseconds = f"{1e3 * timings[key].median:.0f}"
        yield [f"{name}, {key}", *(f"{size / 2**20:.1f}" for size in sizes), milliseconds]


if __name__ == "__main__":
    from asteroid.models import DCUNet

    torch.manual_seed(0)
    dcunet = DCUNet("DCUNet-10", fix_length_mode="pad")
    table = rows("DCUNet-10", dcunet, torch.randn(2, 1, 16_000), seconds=30)
    print(markdown(["Model", "Alive after forward, MiB", "Peak, MiB", "Step, ms"], table))

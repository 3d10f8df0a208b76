"""What `convert` gains on whole models: `make bench-conversion`."""

import copy
import warnings

import torch
from torch import Tensor, nn

import complexnorm as cn

from .allocations import alive_after, allocations_of
from .models import MODELS
from .report import markdown
from .timing import Step, measure


def _step(model: nn.Module, x: Tensor) -> Step:
    parameters = [p for p in model.parameters() if p.requires_grad]
    return lambda: torch.autograd.grad(model(x).abs().mean(), parameters, allow_unused=True)


def row(original: nn.Module, x: Tensor, seconds: float) -> list[str]:
    """Each cell has the model as it was, after `convert`, and after `convert` with an example."""
    models = [original, *(cn.convert(copy.deepcopy(original), example=e) for e in (None, (x,)))]
    steps = [_step(model, x) for model in models]
    first, *rest = measure({str(k): step for k, step in enumerate(steps)}, seconds).values()
    return [
        " / ".join(f"{timing.median / first.median:.2f}" for timing in (first, *rest)),
        " / ".join(f"{alive_after(model, x) / 2**20:.1f}" for model in models),
        " / ".join(f"{allocations_of(step).peak / 2**20:.1f}" for step in steps),
    ]


if __name__ == "__main__":
    torch.manual_seed(0)
    warnings.filterwarnings("ignore", "complexnorm.convert found no")  # rules need the example
    table = [[name, *row(*build(), seconds=30)] for name, build in MODELS.items()]
    print(markdown(["Model", "Time of a step", "Alive after forward, MiB", "Peak, MiB"], table))

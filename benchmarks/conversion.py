"""What `convert` gains on whole models and on small calls: `make bench-conversion`."""

import copy
import time
import warnings
from collections.abc import Callable
from functools import partial

import complextorch.nn
import torch
import torchcvnn.nn
from complexPyTorch import complexLayers
from torch import Tensor, nn

import complexnorm as cn

from .allocations import alive_after, allocations_of
from .cases import FRAME, TINY
from .models import MODELS
from .report import markdown
from .timing import Step, measure

_CHAIN = 10
# Each is built from the complex shape of its input.
_LAYERS: dict[str, Callable[[tuple[int, ...]], nn.Module]] = {
    "complexPyTorch's batch norm": lambda shape: complexLayers.ComplexBatchNorm2d(shape[1]),
    "torchcvnn's batch norm": lambda shape: torchcvnn.nn.BatchNorm2d(shape[1]),
    "complextorch's batch norm": lambda shape: complextorch.nn.BatchNorm2d(shape[1]),
    "complextorch's split batch norm": lambda shape: complextorch.nn.NaiveBatchNorm2d(shape[1]),
    "complextorch's layer norm": lambda shape: complextorch.nn.LayerNorm(list(shape[2:])),
    "complextorch's RMS norm": lambda shape: complextorch.nn.RMSNorm(list(shape[2:])),
    "torchcvnn's modReLU": lambda shape: torchcvnn.nn.modReLU(),
    "torchcvnn's GELU": lambda shape: torchcvnn.nn.CGELU(),
    "complextorch's GELU": lambda shape: complextorch.nn.CGELU(),
    "complexPyTorch's ReLU": lambda shape: complexLayers.ComplexReLU(),
}


def _step(model: nn.Module, x: Tensor) -> Step:
    parameters = [p for p in model.parameters() if p.requires_grad]
    return lambda: torch.autograd.grad(model(x).abs().mean(), parameters, allow_unused=True)


def model_rows(name: str, original: nn.Module, x: Tensor, seconds: float) -> list[list[str]]:
    models = {"As it is": original}
    models["Converted"] = cn.convert(copy.deepcopy(original))
    models["With an example"] = cn.convert(copy.deepcopy(original), example=(x,))
    steps = {title: _step(model, x) for title, model in models.items()}
    timings = measure(steps, seconds)
    return [
        [
            name,
            title,
            f"{timings[title].median / timings['As it is'].median:.2f}",
            f"{alive_after(model, x) / 2**20:.1f}",
            f"{allocations_of(steps[title]).peak / 2**20:.1f}",
        ]
        for title, model in models.items()
    ]


def _speed_ups(
    ours: nn.Module, x: Tensor, other: nn.Module, y: Tensor, seconds: float
) -> list[str]:
    """Time a step and an eval of both, each on its own input."""

    def work(model: nn.Module, x: Tensor, training: bool) -> Step:
        model, x = copy.deepcopy(model).train(training), x.detach().requires_grad_(training)
        if not training:
            return partial(torch.no_grad()(model), x)
        wanted, gradient = [x, *model.parameters()], torch.randn_like(x)
        return lambda: torch.autograd.grad(model(x), wanted, gradient)

    ratios = []
    for training in (True, False):
        timings = measure(
            {"ours": work(ours, x, training), "other": work(other, y, training)}, seconds
        )
        ratios.append(f"{timings['other'].median / timings['ours'].median:.2f}")
    return ratios


def small_call_row(name: str, seconds: float) -> list[str]:
    """Give the seconds to convert, and the speed-ups on a frame and, of a batch norm, on tiny."""
    z = torch.randn(FRAME.shape, dtype=torch.complex64)
    original = nn.Sequential(*(_LAYERS[name](FRAME.shape) for _ in range(_CHAIN)))
    converted, start = copy.deepcopy(original), time.perf_counter()
    cn.convert(converted, example=(z,), strict=True)
    cells = [f"{time.perf_counter() - start:.2f}", *_speed_ups(converted, z, original, z, seconds)]
    if "batch norm" not in name:
        return [name, *cells, "", ""]
    z = torch.randn(TINY.shape, dtype=torch.complex64)
    converted = nn.Sequential(*(_LAYERS[name](TINY.shape) for _ in range(_CHAIN)))
    cn.convert(converted)
    real = nn.Sequential(*(nn.BatchNorm2d(2 * TINY.channels) for _ in range(_CHAIN)))
    return [name, *cells, *_speed_ups(converted, z, real, torch.cat((z.real, z.imag), 1), seconds)]


if __name__ == "__main__":
    torch.manual_seed(0)
    warnings.filterwarnings("ignore", "complexnorm.convert")  # some layers need the example
    header = ["Layer", "Seconds to convert", "Step over original", "Eval over original"]
    header += ["Step over real", "Eval over real"]
    print(markdown(header, [small_call_row(name, seconds=1) for name in _LAYERS]), end="\n\n")
    rows = [row for name, build in MODELS.items() for row in model_rows(name, *build(), seconds=15)]
    print(
        markdown(["Model", "Form", "Time of a step", "Kept for backward, MiB", "Peak, MiB"], rows)
    )

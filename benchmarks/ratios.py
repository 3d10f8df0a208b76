"""Single ratios beside the table: fused activations, drop-ins, scaling and a whole network."""

from collections.abc import Callable, Iterator
from dataclasses import replace

import torch
from torch import nn

import complexnorm as cn
from complexnorm._libraries.table import libraries_of

from . import contenders
from .cases import CASES, FRAME, MEDIUM, Case
from .drop_ins import drop_in_steps
from .encoder import encoder_steps
from .timing import Step, measure

Ratios = Iterator[tuple[str, float]]


def _over_first(steps: dict[str, Step], seconds: float) -> dict[str, float]:
    first, *_ = (timings := measure(steps, seconds)).values()
    return {name: timing.median / first.median for name, timing in list(timings.items())[1:]}


def _step(case: Case, device: torch.device, activation: nn.Module | None = None) -> Step:
    layer = contenders.ours(case, activation=activation)
    return layer.step(case.sample(device), case.sample(device))


def fused_activation(device: torch.device, seconds: float) -> Ratios:
    activations = {
        "none": None,
        "ReLU": nn.ReLU(),
        "LeakyReLU": nn.LeakyReLU(),
        "PReLU": nn.PReLU(),
    }
    steps = {name: _step(MEDIUM, device, activation) for name, activation in activations.items()}
    for name, ratio in _over_first(steps, seconds).items():
        yield f"medium: step with fused {name} / without", ratio


def drop_ins(device: torch.device, seconds: float) -> Ratios:
    for case, training in ((MEDIUM, True), (FRAME, True), (FRAME, False)):
        for name in libraries_of("batch"):
            steps = drop_in_steps(name, case, training, device)
            work = "step" if training else "eval"
            ratio = _over_first(steps, seconds / 4)["drop-in"]
            yield f"{case.name}: {work} of the {name} drop-in / native", ratio


def size_scaling(device: torch.device, seconds: float) -> Ratios:
    large, huge = CASES["large"], replace(MEDIUM, shape=(10 * MEDIUM.shape[0], *MEDIUM.shape[1:]))
    steps = {"large": _step(large, device), "huge": _step(huge, device)}
    peaks = []
    for step in steps.values():
        cn.scratch.reset_peak()
        step()
        peaks.append(cn.scratch.stats()["peak"] or 0)
    growth = huge.nbytes / large.nbytes
    yield "10 x medium: time per byte / large", _over_first(steps, seconds)["huge"] / growth
    yield "10 x medium: scratch per byte / large", peaks[1] / peaks[0] / growth


def thread_scaling(device: torch.device, seconds: float) -> Ratios:
    if device.type != "cpu":
        return
    before, step = torch.get_num_threads(), _step(CASES["small"], device)

    def on(threads: int) -> Step:
        def run() -> None:
            if torch.get_num_threads() != threads:
                torch.set_num_threads(threads)
            step()

        return run

    ratio = _over_first({"two": on(2), "one": on(1)}, seconds)["one"]
    torch.set_num_threads(before)
    yield "small: step on one thread / on two", ratio


def whole_encoder(device: torch.device, seconds: float) -> Ratios:
    for name, ratio in _over_first(encoder_steps(device), 10 * seconds).items():
        yield f"DCCRN encoder: step with {name} / with no norm", ratio


ALL: tuple[Callable[[torch.device, float], Ratios], ...] = (
    fused_activation,
    drop_ins,
    size_scaling,
    thread_scaling,
    whole_encoder,
)

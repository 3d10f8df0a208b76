"""Single ratios beside the table: activations, drop-ins, scaling and a whole network."""

from collections.abc import Callable, Iterator
from dataclasses import replace

import torch
from torch import nn

import complexnorm as cn

from . import contenders
from .cases import CASES, MEDIUM, PER_SAMPLE_CASES, Case
from .drop_ins import BATCH_NORMS, drop_in_steps
from .encoder import encoder_steps
from .timing import Step, measure

Ratios = Iterator[tuple[str, float]]


def _over_first(steps: dict[str, Step], seconds: float) -> dict[str, float]:
    first, *_ = (timings := measure(steps, seconds)).values()
    return {name: timing.median / first.median for name, timing in list(timings.items())[1:]}


def _step(case: Case, device: torch.device, **options: object) -> Step:
    layer = contenders.ours(case, **options)
    return layer.step(case.sample(device), case.sample(device))


def fused_activation(device: torch.device, seconds: float) -> Ratios:
    activations = {
        "none": None,
        "ReLU": nn.ReLU(),
        "LeakyReLU": nn.LeakyReLU(),
        "PReLU": nn.PReLU(),
    }
    steps = {
        name: _step(MEDIUM, device, activation=activation)
        for name, activation in activations.items()
    }
    for name, ratio in _over_first(steps, seconds).items():
        yield f"medium: step with fused {name} / without", ratio


def activations(device: torch.device, seconds: float) -> Ratios:
    from torchcvnn.nn import CGELU

    x, g = MEDIUM.sample(device), MEDIUM.sample(device)
    mod_relu = contenders.Contender(cn.ModReLU(MEDIUM.channels, -0.5), "complex")
    steps = {"floor": contenders.floor(x, g), "ours": mod_relu.step(x, g)}
    yield "medium: step of modReLU / floor", _over_first(steps, seconds)["ours"]
    gelu = cn.convert(CGELU(), example=(torch.complex(*x),))
    steps = {
        "real": contenders.Contender(nn.GELU(), "halves").step(x, g),
        "ours": contenders.Contender(gelu, "complex").step(x, g),
    }
    yield "medium: step of a converted GELU / real", _over_first(steps, seconds)["ours"]


def drop_ins(device: torch.device, seconds: float) -> Ratios:
    for name in BATCH_NORMS:
        ratio = _over_first(drop_in_steps(name, MEDIUM, True, device), seconds / 4)["drop-in"]
        yield f"medium: step of the {name} drop-in / native", ratio


def _ten_times(case: Case) -> Case:
    return replace(case, name=f"10 x {case.name}", shape=(10 * case.shape[0], *case.shape[1:]))


def size_scaling(device: torch.device, seconds: float) -> Ratios:
    """The floor shows how much of a change comes from leaving the cache."""
    pairs = [(CASES["large"], _ten_times(MEDIUM))]
    pairs += [(case, _ten_times(case)) for case in PER_SAMPLE_CASES.values()]
    for base, huge in pairs:
        steps = {"base": _step(base, device), "huge": _step(huge, device)}
        peaks = []
        for step in steps.values():
            cn.scratch.reset_peak()
            step()
            peaks.append(cn.scratch.stats()["peak"] or 0)
        for name, case in (("base floor", base), ("huge floor", huge)):
            steps[name] = contenders.floor(case.sample(device), case.sample(device))
        growth, times = huge.nbytes / base.nbytes, _over_first(steps, seconds)
        floor_growth = times["huge floor"] / times["base floor"]
        yield f"{huge.name}: time per byte / {base.name}", times["huge"] / growth
        yield f"{huge.name}: the floor's time per byte / {base.name}", floor_growth / growth
        yield f"{huge.name}: scratch per byte / {base.name}", peaks[1] / peaks[0] / growth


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
    activations,
    drop_ins,
    size_scaling,
    thread_scaling,
    whole_encoder,
)

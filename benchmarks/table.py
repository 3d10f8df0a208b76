"""The main table: a training step against every baseline, and eval against torch's layer."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import torch

from . import contenders
from .cases import Case
from .contenders import Contender, Judge, chained
from .timing import Step, Timing, measure, time_calls


@dataclass(frozen=True)
class Row:
    case: str
    nbytes: int
    eager: str  # which eager layer was the fastest
    timings: dict[str, Timing]  # for each layer

    def speedup(self, baseline: str) -> float | None:
        timing = self.timings.get(baseline)
        return timing.median / self.timings["ours"].median if timing else None

    @property
    def eval_speedup(self) -> float:
        return self.timings["real, eval"].median / self.timings["ours, eval"].median

    @property
    def bandwidth(self) -> float:
        """In GB/s, counting the eight tensor sizes that our four passes read and write."""
        return 8 * self.nbytes / self.timings["ours"].median / 1e9


Make = Callable[[], Contender]


def _fastest_eager(case: Case, checked_step: Callable[[Make], Step]) -> tuple[str, Step]:
    rivals: dict[str, Make] = {
        "plain": partial(contenders.plain, case),
        **contenders.other_libraries(case),
    }
    steps = {name: checked_step(make) for name, make in rivals.items()}
    fastest = min(steps, key=lambda name: min(time_calls(steps[name]) for _ in range(2)))
    return fastest, steps[fastest]


def measure_case(case: Case, device: torch.device, short: bool) -> Row:
    """The short form leaves out torch.compile and the other complex layers."""
    x, g = case.sample(device), case.sample(device)
    judge = Judge(case, x, g)

    def checked_step(make: Make) -> Step:
        step = judge.checked_step(make())
        return step if case.chain == 1 else chained(make, case.chain).step(x, g)

    rivals = {"ours": partial(contenders.ours, case), "real": partial(contenders.real, case)}
    steps = {name: checked_step(make) for name, make in rivals.items()}
    steps["floor"] = contenders.floor(x, g, case.chain)
    for name, make in rivals.items():
        judge.check_evaluation(make())
        steps[f"{name}, eval"] = chained(make, case.chain).evaluation(x)
    eager = "-"
    if not short:
        eager, steps["eager"] = _fastest_eager(case, checked_step)
        torch.compiler.reset()
        steps["compiled"] = checked_step(partial(contenders.compiled, case))
    judge.expected.clear()  # its float64 results are large
    timings = measure(steps, seconds=2 if short else 6)
    per_layer = {name: Timing(t.median / case.chain, t.spread) for name, t in timings.items()}
    return Row(case.name, case.nbytes, eager, per_layer)

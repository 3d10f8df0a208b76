"""The main table: a training step against every baseline."""

from dataclasses import dataclass

import torch

from . import contenders
from .cases import Case
from .contenders import Judge
from .timing import Step, Timing, measure, time_calls


@dataclass(frozen=True)
class Row:
    case: str
    nbytes: int
    eager: str  # which eager layer was the fastest
    timings: dict[str, Timing]

    def speedup(self, baseline: str) -> float | None:
        timing = self.timings.get(baseline)
        return timing.median / self.timings["ours"].median if timing else None

    @property
    def bandwidth(self) -> float:
        """In GB/s, counting the eight tensor sizes that our four passes read and write."""
        return 8 * self.nbytes / self.timings["ours"].median / 1e9


def _fastest_eager(case: Case, judge: Judge, libraries: bool) -> tuple[str, Step]:
    steps = {"plain": judge.checked_step(contenders.plain(case))}
    if libraries and case.form == "complex":
        for name in contenders.LIBRARIES:
            if name == "complextorch" and case.channels == 1:
                continue  # it raises
            steps[name] = judge.checked_step(
                contenders.library(name, case.channels, len(case.shape))
            )
    fastest = min(steps, key=lambda name: min(time_calls(steps[name]) for _ in range(2)))
    return fastest, steps[fastest]


def measure_case(case: Case, device: torch.device, short: bool) -> Row:
    """The short form leaves out torch.compile and other libraries."""
    x, g = case.sample(device), case.sample(device)
    judge = Judge(case, x, g)
    eager, eager_step = _fastest_eager(case, judge, libraries=not short)
    steps = {
        "ours": judge.checked_step(contenders.ours(case)),
        "real": judge.checked_step(contenders.real(case)),
        "floor": contenders.floor(x, g),
        "eager": eager_step,
    }
    if not short:
        steps["compiled"] = judge.checked_step(contenders.compiled(case))
    del judge  # its float64 results are large
    return Row(case.name, case.nbytes, eager, measure(steps, seconds=1 if short else 5))

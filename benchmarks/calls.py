"""The cost of a call: small layers in a chain of ten, as speed-ups over torch's real layer."""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial

import torch

from . import contenders, report
from .cases import FRAME, TINY, Case
from .drop_ins import BATCH_NORMS, drop_in_steps
from .timing import Step, measure

_NATIVE = (
    TINY,
    FRAME,
    replace(TINY, name="tiny, pair", form="pair"),
    Case("tiny layer norm", (2, 16, 64), norm="layer", chain=10),
)

Steps = tuple[Step, Step]  # of training and of eval


def _steps(case: Case, device: torch.device, real: bool, compiled: bool = False) -> Steps:
    x, g = case.sample(device), case.sample(device)
    make = partial(contenders.real if real else contenders.ours, case)
    chain = contenders.chained(make, case.chain)
    evaluation = chain.evaluation(x, compiled)
    if compiled:
        chain = replace(chain, layer=torch.compile(chain.layer, fullgraph=True))  # type: ignore[arg-type]
    return chain.step(x, g), evaluation


def _pairs(device: torch.device) -> Iterator[tuple[str, Steps, Steps]]:
    for case in _NATIVE:
        yield case.name, _steps(case, device, real=False), _steps(case, device, real=True)
    for name in BATCH_NORMS:
        step, evaluation = (
            drop_in_steps(name, TINY, mode, device)["drop-in"] for mode in (True, False)
        )
        yield f"tiny, {name} drop-in", (step, evaluation), _steps(TINY, device, real=True)
    ours, real = (_steps(TINY, device, real, compiled=True) for real in (False, True))
    yield "tiny, both compiled", ours, real


def speed_ups(device: torch.device, seconds: float = 1.0) -> dict[str, list[float]]:
    results: dict[str, list[float]] = {}
    for name, ours, real in _pairs(device):
        timings = [
            measure({"ours": a, "real": b}, seconds) for a, b in zip(ours, real, strict=True)
        ]
        results[name] = [each["real"].median / each["ours"].median for each in timings]
    return results


def table(results: dict[str, list[float]]) -> str:
    rows = [(name, *[f"{ratio:.2f}" for ratio in ratios]) for name, ratios in results.items()]
    return report.markdown(["Small call", "Step", "Eval"], rows)


if __name__ == "__main__":
    print(table(speed_ups(torch.device("cpu"))))

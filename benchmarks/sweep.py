"""Times random layers on random shapes against torch's real layers, to find what nobody tuned."""

import argparse
import json
import math
import os
import random
import statistics
import subprocess
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import torch

import complexnorm as cn

from . import contenders, report
from .cases import Case
from .timing import measure, use_warm_memory

_SHARES = {"batch": 40, "group": 23, "instance": 10, "layer": 18, "rms": 8}
_FEWEST_SAMPLES, _MOST_SAMPLES, _FEWEST_IN_SET = 100_000, 3_000_000, 8
_MAPS = (
    (),
    (),
    (8,),
    (37,),
    (200,),
    (3, 3),
    (4, 4),
    (5, 33),
    (16, 16),
    (65, 17),
    (64, 64),
    (257, 63),
)


class Outcome(NamedTuple):
    case: str
    norm: str
    step: float  # speed-up over the real layer
    eval: float
    scratch: float  # as a share of the input plus four times the parameters


def _size(generator: random.Random, least: int, most: int) -> int:
    """Draw evenly on a logarithmic scale. Half of the sizes are powers of two, as in models."""
    exponent = generator.uniform(math.log2(least), math.log2(most))
    return int(2 ** round(exponent)) if generator.random() < 0.5 else round(2**exponent)


def _draw(generator: random.Random, norm: str) -> Case | None:
    """Return None for a draw that is out of bounds."""
    samples = math.exp(generator.uniform(math.log(_FEWEST_SAMPLES), math.log(_MOST_SAMPLES)))
    has_rows = norm in ("layer", "rms")
    channels = _size(generator, 8, 262_144) if has_rows else _size(generator, 2, 1024)
    extent = () if has_rows else generator.choice(_MAPS)
    shape = (round(samples / channels / math.prod(extent)), channels, *extent)
    divisors = [n for n in range(1, min(channels, 33)) if channels % n == 0]
    groups = {"group": generator.choice(divisors), "instance": channels}.get(norm, 1)
    in_set = math.prod(shape) // channels if norm == "batch" else math.prod(shape[1:]) // groups
    if not (_FEWEST_SAMPLES <= math.prod(shape) <= _MOST_SAMPLES and in_set >= _FEWEST_IN_SET):
        return None
    is_16_bit, is_last = generator.random() < 0.25, len(extent) == 2 and generator.random() < 0.5
    words = [norm, str(shape), *[f"in {groups}"] * (norm == "group")]
    words += ["bfloat16"] * is_16_bit + ["channels last"] * is_last
    form, dtype = ("halves", torch.bfloat16) if is_16_bit else ("complex", torch.float32)
    kind = "group" if norm == "instance" else norm
    return Case(" ".join(words), shape, form, dtype, is_last, norm=kind, groups=groups)


def cases(seed: int, count: int) -> Iterator[Case]:
    generator = random.Random(seed)
    norms = [norm for norm, share in _SHARES.items() for _ in range(share)]
    for norm in (norms[i * len(norms) // count] for i in range(count)):
        while (case := _draw(generator, norm)) is None:
            pass
        yield case


def measure_case(case: Case) -> Outcome:
    x, g = case.sample(torch.device("cpu")), case.sample(torch.device("cpu"))
    ours, real = contenders.ours(case), contenders.real(case)
    steps = {"ours": contenders.Judge(case, x, g).checked_step(ours), "real": real.step(x, g)}
    steps |= {"ours, eval": ours.evaluation(x), "real, eval": real.evaluation(x)}
    cn.scratch.reset_peak()
    times = {name: timing.median for name, timing in measure(steps, 0.2, 0.005).items()}
    allowed = case.nbytes + 4 * sum(parameter.nbytes for parameter in ours.layer.parameters())
    speed_ups = times["real"] / times["ours"], times["real, eval"] / times["ours, eval"]
    norm = case.name.split()[0]
    return Outcome(case.name, norm, *speed_ups, (cn.scratch.stats()["peak"] or 0) / allowed)


def _spread(values: Sequence[float]) -> list[str]:
    tenth = sorted(values)[len(values) // 10]
    return [f"{value:.2f}" for value in (min(values), tenth, statistics.median(values))]


def summary(outcomes: Sequence[Outcome]) -> str:
    rows = []
    for norm in ("all", *_SHARES):
        if chosen := [each for each in outcomes if norm in ("all", each.norm)]:
            steps, evals = [each.step for each in chosen], [each.eval for each in chosen]
            rows.append([norm, str(len(chosen)), *_spread(steps), *_spread(evals)])
    columns = [f"{work}, {of}" for work in ("Step", "Eval") for of in ("least", "tenth", "median")]
    worst = sorted(outcomes, key=lambda each: min(each.step, 1.2 * each.eval))[:15]
    lines = [(each.case, f"{each.step:.2f}", f"{each.eval:.2f}") for each in worst]
    greediest = max(outcomes, key=lambda each: each.scratch)
    return "\n\n".join(
        [
            report.markdown(["Norm", "Cases", *columns], rows),
            report.markdown(["Worst cases", "Step", "Eval"], lines),
            f"Most scratch: {greediest.scratch:.2f} of the allowance, on {greediest.case}",
        ]
    )


def comparison(outcomes: Sequence[Outcome], others: Sequence[Outcome]) -> str:
    pairs = zip(outcomes, others, strict=True)
    gains = [(a.case, a.step / b.step, a.eval / b.eval) for a, b in pairs]
    steps, evals = [step for _, step, _ in gains], [evaluation for *_, evaluation in gains]
    rows = [("median", statistics.median(steps), statistics.median(evals))]
    rows += sorted(gains, key=lambda gain: min(gain[1:]))[:10]
    lines = [(name, f"{step:.2f}", f"{evaluation:.2f}") for name, step, evaluation in rows]
    return report.markdown(["Over the other checkout", "Step", "Eval"], lines)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.sweep", description=__doc__)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--count", type=int, default=120)
    parser.add_argument("--only", default="", help="a word that a case's name must hold")
    parser.add_argument("--against", type=Path, help="another checkout, which has been built")
    parser.add_argument("--out", type=Path, default="out/sweep.json")
    arguments = parser.parse_args()
    use_warm_memory()
    chosen = [
        case for case in cases(arguments.seed, arguments.count) if arguments.only in case.name
    ]
    outcomes = list(map(measure_case, chosen))
    arguments.out.parent.mkdir(parents=True, exist_ok=True)
    arguments.out.write_text(json.dumps(outcomes))
    print(summary(outcomes))
    if arguments.against:
        theirs = arguments.out.with_suffix(".other.json")
        same = [f"--{name}={getattr(arguments, name)}" for name in ("seed", "count", "only")]
        subprocess.run(
            [sys.executable, "-m", "benchmarks.sweep", *same, f"--out={theirs}"],
            env={**os.environ, "PYTHONPATH": str(arguments.against / "python")},
            stdout=subprocess.DEVNULL,
            check=True,
        )
        others = [Outcome(*fields) for fields in json.loads(theirs.read_text())]
        print(f"\n{comparison(outcomes, others)}")


if __name__ == "__main__":
    main()

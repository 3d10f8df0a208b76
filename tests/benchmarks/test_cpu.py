"""The benchmarks run, and would not time a wrong result. Nothing here depends on a time."""

import collections
import json
import math
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import pytest
import torch

from benchmarks import contenders, memory, sweep
from benchmarks.cases import CASES, PER_SAMPLE_CASES

pytestmark = pytest.mark.slow


def test_short_run_writes_table_json_and_chart(tmp_path):
    command = [sys.executable, "-m", "benchmarks", "--short", "--cases", "tiny", "--out", tmp_path]
    printed = subprocess.check_output(command, cwd=Path(__file__).parents[2], text=True)
    assert "| tiny |" in printed
    (row,) = json.loads((tmp_path / "benchmark.json").read_text())["table"]
    assert set(row["timings"]) == {"ours", "real", "floor", "ours, eval", "real, eval"}
    assert (tmp_path / "benchmark.png").read_bytes().startswith(b"\x89PNG")


def test_every_rival_passes_the_check_and_a_layer_that_does_not_whiten_fails_it():
    case, cpu = CASES["tiny"], torch.device("cpu")
    judge = contenders.Judge(case, case.sample(cpu), case.sample(cpu))
    for name in contenders.LIBRARIES:
        judge.checked_step(contenders.library(name, case.channels, rank=4))
    with pytest.raises(ArithmeticError):
        judge.checked_step(contenders.ours(case, whiten=False))


@pytest.mark.parametrize("name", ["instance", "group", "layer", "rms"])
def test_every_rival_of_a_per_sample_norm_passes_the_check(name):
    case, cpu = PER_SAMPLE_CASES[name], torch.device("cpu")
    case = replace(case, shape=(2, case.channels, 5, 6) if case.dim == 1 else (2, 3, 40))
    judge = contenders.Judge(case, case.sample(cpu), case.sample(cpu))
    others = [make() for make in contenders.other_libraries(case).values()]
    for contender in (contenders.ours(case), contenders.real(case), *others):
        judge.checked_step(contender)


def test_in_place_saves_over_a_third_of_what_the_demo_keeps_for_backward(monkeypatch):
    monkeypatch.setattr(memory, "WAVES", (4, 16_000))
    saved = {name: sizes[0] for name, sizes in memory.measure_memory().items()}
    assert saved.pop("ours, fused and in place") < 0.65 * min(saved.values())


def test_sweep_draws_the_stated_mixture_within_its_bounds():
    cases = list(sweep.cases(seed=3, count=99))
    assert cases == list(sweep.cases(seed=3, count=99)) != list(sweep.cases(seed=4, count=99))
    kinds = collections.Counter(case.name.split()[0] for case in cases)
    assert kinds == {"batch": 40, "group": 23, "instance": 10, "layer": 18, "rms": 8}
    assert all(1e5 <= math.prod(case.shape) <= 3e6 for case in cases)


def test_sweep_compares_with_another_checkout(tmp_path):
    root, out = Path(__file__).parents[2], tmp_path / "sweep.json"
    command = [sys.executable, "-m", "benchmarks.sweep", "--count=3", f"--out={out}", "--against=."]
    printed = subprocess.check_output(command, cwd=root, text=True)
    assert "| all | 3 |" in printed
    assert "| median |" in printed

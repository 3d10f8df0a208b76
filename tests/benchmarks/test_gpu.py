"""The parts of the GPU benchmark that run without a GPU. Nothing here depends on a time."""

import contextlib
import json
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from benchmarks.gpu import clocks, plan, tables, workloads
from benchmarks.gpu.worker import Worker

pytestmark = pytest.mark.slow

CPU = torch.device("cpu")


def test_rehearsal_gives_every_figure_and_says_that_it_is_one(tmp_path):
    command = [sys.executable, "-m", "benchmarks.gpu", "--rehearse", "--cases", "medium"]
    subprocess.run([*command, "--out", tmp_path], cwd=Path(__file__).parents[2], check=True)
    rows = json.loads((tmp_path / "gpu-benchmark.json").read_text())["results"]
    results = {(row["figure"], row["contender"]): row for row in rows}
    assert len(results) == 13
    for contender, runs_our_ops in ((plan.OURS, True), (plan.FALLBACK, False)):
        names = [kernel["name"] for kernel in results["kernels", contender]["kernels"]]
        assert ("complexnorm::forward" in names) == runs_our_ops
    text = (tmp_path / "gpu-benchmark.md").read_text()
    assert "not GPU figures" in text.splitlines()[0]
    assert "| medium: fallback |" in text


@pytest.mark.parametrize("contender", [plan.OURS, plan.FUSED, plan.REAL, plan.COPY])
@pytest.mark.parametrize("name", ["medium", "medium, pair", "medium, bfloat16", "dense"])
def test_a_wrong_result_is_not_timed(name, contender, monkeypatch):
    monkeypatch.setattr(workloads, "_CHECKED_BYTES", 1)  # one channel at a time
    work = workloads.make(contender, plan.case_for(name, CPU), CPU)
    results = work.run()
    work.check(results)
    results[-1][(-1,) if contender == plan.COPY else (slice(None), -1)] *= 1.2
    monkeypatch.setattr(work, "run", lambda: [result.clone() for result in results])
    for clock in (clocks.device_time, clocks.eager_time, clocks.kernel_times):
        with pytest.raises(ArithmeticError):
            clock(work, CPU)


@pytest.mark.parametrize("contender", [plan.OURS, plan.REAL])
@pytest.mark.parametrize("name", ["instance", "group, channels last", "layer", "rms"])
def test_per_sample_norms_are_checked_too(name, contender, monkeypatch):
    monkeypatch.setattr(workloads, "_CHECKED_BYTES", 1)  # one entry of the batch at a time
    work = workloads.make(contender, plan.case_for(name, CPU), CPU)
    work.check(results := work.run())
    results[-1][-1] *= 1.2
    with pytest.raises(ArithmeticError):
        work.check(results)


def test_a_failed_row_does_not_stop_the_next():
    tasks = [plan.Task("device", name, plan.OURS) for name in ("no such case", "tiny")]
    with contextlib.closing(Worker(CPU)) as worker:
        results = {task: worker.run(task) for task in tasks}
    assert tables.failures(results) == [
        "FAILED: no such case, ours, device: KeyError: 'no such case'"
    ]
    assert "| no such case | failed |" in tables.step_table(results)
    assert results[tasks[1]]["seconds"] > 0


def test_kernel_table_gives_the_bandwidth_of_each_pass():
    prefix = "void complexnorm::cuda::(anonymous namespace)::"
    names = [f"{prefix}forward_kernel<a::Planes<float> >(a::Wave)", f"{prefix}finish_kernel(int)"]
    launch = {"grid": [64, 1, 1], "registers per thread": 40}
    events = [{"name": n, "ts": t, "dur": 10, "args": launch} for t, n in enumerate(2 * names)]
    result = {"kernels": clocks.summarize_kernels(events, steps=2), "nbytes": 10**7}
    table = tables.kernel_table({plan.Task("kernels", "medium", plan.OURS): result})
    assert table.splitlines()[2:] == [
        "| medium | forward_kernel | 1 | 10.0 | 2000 | [64, 1, 1] | 40 |",
        "| medium | finish_kernel | 1 | 10.0 | - | [64, 1, 1] | 40 |",
    ]

"""The GPU check fails when it has checked nothing, and keeps to its time limit."""

import fcntl
import importlib.metadata
import os
import sys
import time

import pytest

from . import jobs, machine, steps
from .__main__ import verdict_of

pytestmark = pytest.mark.slow

GPU = machine.Machine("cuda", "9.0", 16, "a card")
REHEARSAL = GPU._replace(device="cpu")


def python_job(folder, name, code):
    return jobs.Job(name, [sys.executable, "-c", code], folder / f"{name}.log")


def test_limit_kills_a_jobs_children_and_spares_the_verdicts_before_it(tmp_path, monkeypatch):
    monkeypatch.setattr(jobs, "GRACE_SECONDS", 0.1)
    lock = tmp_path / "lock"
    stubborn = f"""if True:
        import fcntl, os, signal, time
        signal.signal(signal.SIGINT, signal.SIG_IGN)
        file = open({str(lock)!r}, "w")
        fcntl.flock(file, fcntl.LOCK_EX)
        if os.fork() == 0:
            print("forked")
        time.sleep(60)
    """
    codes = {"good": "", "bad": "raise SystemExit(3)", "stubborn": stubborn, "late": ""}
    outcomes = jobs.run([python_job(tmp_path, *item) for item in codes.items()], 1, limit=3)
    assert outcomes == [
        (jobs.PASSED, ""),
        (jobs.FAILED, "exit status 3"),
        (jobs.FAILED, "stopped at the limit of 3 s"),
        (jobs.FAILED, "not started within the limit of 3 s"),
    ]
    assert "forked" in (tmp_path / "stubborn.log").read_text()
    start = time.monotonic()
    with lock.open() as file:
        fcntl.flock(file, fcntl.LOCK_EX)  # the child holds it for as long as it lives
    assert time.monotonic() - start < 20


@pytest.mark.parametrize("script", ["exit 0", None], ids=["starts nothing", "is missing"])
def test_sanitizer_that_runs_no_test_fails_despite_an_old_report(script, tmp_path, monkeypatch):
    tool = tmp_path / "compute-sanitizer"
    if script:
        tool.write_text(f"#!/bin/sh\n{script}\n")
        tool.chmod(0o755)
    monkeypatch.setattr(steps, "find_sanitizer", lambda: tool)
    planned = steps.jobs_of("sanitizers", GPU, [], tmp_path)
    for job in planned:
        job.junit.write_text("<testsuite><testcase/></testsuite>")
    assert [outcome.verdict for outcome in jobs.run(planned, 4, 60)] == [jobs.FAILED] * 4


def test_tests_that_were_all_skipped_fail_unless_it_is_a_rehearsal(tmp_path):
    junit, xml = tmp_path / "report.xml", "<testsuite><testcase><skipped/></testcase></testsuite>"
    job = python_job(tmp_path, "skips", f"open({str(junit)!r}, 'w').write({xml!r})")
    job.junit = junit
    outcomes = jobs.run([job], 1, 60)
    assert verdict_of(outcomes, GPU) == jobs.FAILED
    assert verdict_of(outcomes, REHEARSAL) == jobs.SKIPPED


def test_old_setuptools_is_named(monkeypatch):
    assert machine.missing_packages() == []
    monkeypatch.setattr(importlib.metadata, "version", lambda name: "65.5.0")
    assert machine.missing_packages() == ["setuptools>=77"]


def test_sanitizer_of_the_chosen_toolkit_comes_first(tmp_path, monkeypatch):
    tools = [tmp_path / folder / "compute-sanitizer" for folder in ("bin", "other")]
    for tool in tools:
        tool.parent.mkdir()
        tool.touch(0o755)
    monkeypatch.setenv("CUDA_HOME", str(tmp_path))
    monkeypatch.setenv("PATH", str(tools[1].parent), prepend=os.pathsep)
    assert machine.find_sanitizer() == str(tools[0])

"""Runs commands side by side under one time limit, and judges how each ended."""

import contextlib
import os
import signal
import subprocess
import time
from collections import Counter
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple
from xml.etree import ElementTree

ROOT = Path(__file__).resolve().parents[2]
PASSED, SKIPPED, FAILED = "passed", "skipped", "FAILED"
GRACE_SECONDS = 5


@dataclass
class Job:
    name: str
    command: list
    log: Path
    variables: dict = field(default_factory=dict)
    junit: Path | None = None  # for pytest: the job fails unless this shows that tests ran


class Outcome(NamedTuple):
    verdict: str
    detail: str


def run(jobs, at_once, limit):
    """Return the outcome of each job. No process of theirs outlives this call."""
    for job in jobs:  # an earlier run's files must not speak for this one
        job.log.write_text("")
        if job.junit:
            job.junit.unlink(missing_ok=True)
    deadline = time.monotonic() + limit
    waiting, running, outcomes = list(enumerate(jobs)), {}, {}
    try:
        while (waiting or running) and time.monotonic() < deadline:
            while waiting and len(running) < at_once:
                index, job = waiting.pop(0)
                try:
                    running[index] = _start(job)
                except OSError as error:
                    outcomes[index] = Outcome(FAILED, f"cannot start: {error}")
            time.sleep(0.05)
            for index in [index for index in running if running[index].poll() is not None]:
                process = running.pop(index)
                _signal_group(process, signal.SIGKILL)
                outcomes[index] = _judge(jobs[index], process.returncode)
    finally:
        _stop(running.values())
    for index in running:
        outcomes[index] = Outcome(FAILED, f"stopped at the limit of {limit:g} s")
    for index, _ in waiting:
        outcomes[index] = Outcome(FAILED, f"not started within the limit of {limit:g} s")
    return [outcomes[index] for index in range(len(jobs))]


def _start(job):
    with job.log.open("w") as log:
        return subprocess.Popen(
            job.command,
            cwd=ROOT,
            env={**os.environ, "PYTHONUNBUFFERED": "1", **job.variables},
            stdin=subprocess.DEVNULL,
            stdout=log,
            stderr=subprocess.STDOUT,
            start_new_session=True,
        )


def _stop(processes):
    # An interrupt comes first. It lets pytest print its failures so far, and lets ninja stop its
    # compilers, which are in process groups of their own.
    for process in processes:
        _signal_group(process, signal.SIGINT)
    deadline = time.monotonic() + GRACE_SECONDS
    for process in processes:
        with contextlib.suppress(subprocess.TimeoutExpired):
            process.wait(max(0, deadline - time.monotonic()))
        _signal_group(process, signal.SIGKILL)
        process.wait()


def _signal_group(process, number):
    with contextlib.suppress(ProcessLookupError):
        os.killpg(process.pid, number)


def _judge(job, status):
    if job.junit is None:
        return Outcome(FAILED, f"exit status {status}") if status else Outcome(PASSED, "")
    counts = _count_tests(job.junit)
    # compute-sanitizer also exits with 0 when it has failed to start its program.
    if not counts:
        return Outcome(FAILED, f"no test ran, exit status {status}")
    detail = ", ".join(f"{count} {result}" for result, count in sorted(counts.items()))
    if status or counts["failed"]:
        return Outcome(FAILED, f"{detail}, exit status {status}")
    return Outcome(PASSED if counts["passed"] else SKIPPED, detail)


def _count_tests(junit):
    def result(test):
        tags = {child.tag for child in test}
        if tags & {"failure", "error"}:
            return "failed"
        return "skipped" if "skipped" in tags else "passed"

    try:
        return Counter(map(result, ElementTree.parse(junit).iter("testcase")))
    except (OSError, ElementTree.ParseError):
        return Counter()

"""Builds for the card at hand, then tests, times and sanitizes the kernels on it.

It needs no network, and uses the Python that runs it. Only a failed build stops the later steps.
"""

import argparse
import shlex
import signal
import sys
import time
from pathlib import Path

from . import jobs, package, steps
from .machine import inspect, missing_packages

SHOWN_LINES = 30  # the end of a failed job's output, or the benchmark's table


def step_names(text):
    names = text.split(",")
    if unknown := [name for name in names if name not in steps.LIMITS]:
        raise argparse.ArgumentTypeError(f"{unknown[0]!r} is not one of {', '.join(steps.LIMITS)}")
    return names


def parse_arguments():
    parser = argparse.ArgumentParser("make check-gpu", description=__doc__, allow_abbrev=False)
    add = parser.add_argument
    every_step = ",".join(steps.LIMITS)
    add("--only", type=step_names, default=every_step, metavar="STEP[,STEP]", help=every_step)
    add("--out", type=Path, default="out/gpu", metavar="DIR", help="for the reports")
    add("--time-limit", type=float, metavar="SECONDS", help="for each step, in place of its own")
    add("--rehearse", action="store_true", help="check this script without a GPU, on CPU tensors")
    add("files", nargs="+", help="files of tests that take the `device` fixture")
    return parser.parse_args()


def verdict_of(outcomes, machine):
    verdicts = {outcome.verdict for outcome in outcomes}
    if verdicts == {jobs.PASSED}:
        return jobs.PASSED
    # With a GPU at hand, a file whose tests were all skipped has checked nothing.
    return jobs.SKIPPED if verdicts == {jobs.SKIPPED} and machine.rehearsal else jobs.FAILED


def run_step(step, machine, arguments):
    """Print the verdict and write STEP.txt. Return the verdict, and a line for the summary."""
    out, start = arguments.out.resolve(), time.monotonic()
    limit = arguments.time_limit or steps.time_limit(step, machine)
    print(f"\n== {step}, for at most {limit:g} s", flush=True)
    report = out / f"{step}.txt"
    report.write_text(f"{step} did not finish. Its output so far is in {step}*.log.\n")

    planned = steps.jobs_of(step, machine, arguments.files, out)
    outcomes = jobs.run(planned, machine.cores, limit)
    verdict = verdict_of(outcomes, machine)
    summary = f"{step:12}{verdict:8}{time.monotonic() - start:5.0f} s"

    lines, sections = [], []
    for job, outcome in zip(planned, outcomes, strict=True):
        output = job.log.read_text(errors="replace")
        lines.append(f"  {job.name:28}{outcome.verdict:8}{outcome.detail}".rstrip())
        sections.append(f"\n== {job.name}: {shlex.join(map(str, job.command))}\n{output}")
        if outcome.verdict == jobs.FAILED or step == "benchmark":
            print(*output.splitlines()[-SHOWN_LINES:], sep="\n")
    report.write_text("\n".join([machine.description, summary, *lines, *sections]))
    for job in planned:
        job.log.unlink()
    print(*lines, f"{summary}   {report}", sep="\n", flush=True)
    return verdict, summary


def main():
    arguments = parse_arguments()
    if missing := missing_packages():
        sys.exit(f"{sys.executable} lacks what this needs: pip install {shlex.join(missing)}")
    # The jobs are in process groups of their own, so only this process can stop them.
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, lambda number, frame: sys.exit(128 + number))
    machine = inspect(arguments.rehearse)
    print(machine.description)
    arguments.out.mkdir(parents=True, exist_ok=True)

    results, sources = [], package.fingerprint(machine)
    if "build" in arguments.only or package.built_from() != sources:
        package.record(None)
        results.append(run_step("build", machine, arguments))
        if results[0][0] == jobs.FAILED:
            sys.exit("The other steps need the build.")
        package.record(sources)
    for step in steps.LIMITS:
        if step != "build" and step in arguments.only:
            results.append(run_step(step, machine, arguments))
    print(f"\n{machine.description}", *(summary for _, summary in results), sep="\n")
    sys.exit(any(verdict == jobs.FAILED for verdict, _ in results))


if __name__ == "__main__":
    main()

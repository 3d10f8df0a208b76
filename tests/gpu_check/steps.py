"""The commands of each step."""

import sys
from pathlib import Path

from . import package
from .jobs import Job
from .machine import find_sanitizer

# The steps in order, each with its limit in seconds on PLANNED_CORES. The limits are there to end
# a hang, and are about three times an estimate of what each step takes.
LIMITS = {"build": 300, "streams": 60, "benchmark": 240, "tests": 300, "sanitizers": 240}
PLANNED_CORES = 16

_OUR_KERNELS = ["--kernel-name", "kns=complexnorm"]
SANITIZERS = {
    # Without padding, an overrun into the next allocation would be a valid access.
    "memcheck": [*_OUR_KERNELS, "--padding", "256"],
    "racecheck": _OUR_KERNELS,
    "synccheck": _OUR_KERNELS,
    "initcheck": [],  # it has to see what torch's kernels write
}


def time_limit(step, machine):
    return round(LIMITS[step] * max(1, PLANNED_CORES / machine.cores))


def jobs_of(step, machine, files, out):
    """The jobs of a step, which may run side by side. Each names its files after the step."""
    variables = package.variables(machine)
    on_device = f"--on-device={machine.device}"

    def command_job(command):
        return Job(step, command, out / f"{step}.log", variables)

    def pytest_job(name, arguments, wrapper=(), **more_variables):
        stem = step if name == step else f"{step}-{name}"
        junit = out / f"{stem}.xml"
        # -v names each test as it starts, so the log shows which one crashed or hung.
        options = ["-v", "-rfEs", "--tb=short", "-p", "no:cacheprovider", f"--junitxml={junit}"]
        command = [*wrapper, sys.executable, "-m", "pytest", *options, *arguments]
        return Job(name, command, out / f"{stem}.log", variables | more_variables, junit)

    def threads_for_one_of(jobs):
        return {"OMP_NUM_THREADS": str(max(1, machine.cores // len(jobs)))}

    if step == "build":
        return [command_job(package.BUILD)]
    if step == "streams":
        return [pytest_job(step, ["tests/cuda/test_streams.py"])]
    if step == "benchmark":
        rehearse = ["--rehearse"] if machine.rehearsal else []
        return [command_job([sys.executable, "-m", "benchmarks.gpu", "--out", out, *rehearse])]
    if step == "tests":
        return [
            pytest_job(_name_of(file), [on_device, file], **threads_for_one_of(files))
            for file in files
        ]
    return [
        pytest_job(
            f"without-{tool}" if machine.rehearsal else tool,
            [on_device, "-m", "sanitized", "tests/cuda/test_paths.py"],
            # Without a driver, compute-sanitizer starts no program.
            () if machine.rehearsal else _sanitizer(tool),
            # With torch's cache, an overrun would land in a neighbouring tensor and go unseen.
            PYTORCH_NO_CUDA_MEMORY_CACHING="1",
            **threads_for_one_of(SANITIZERS),
        )
        for tool in SANITIZERS
    ]


def _name_of(file):
    """Includes the folders below tests/, since two of them may hold files of the same name."""
    return "-".join(Path(file).with_suffix("").parts[1:])


def _sanitizer(tool):
    command = [find_sanitizer(), "--tool", tool, "--error-exitcode", "1", *SANITIZERS[tool]]
    # Libraries probe the driver with calls that are meant to fail. Our launches check their own.
    return [*command, "--report-api-errors", "no"]

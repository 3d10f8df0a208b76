"""Builds for the card at hand, then tests, times and sanitizes the kernels on it.

It needs no network, and uses the Python that runs it. Only a failed build stops the later steps.
"""

import argparse
import importlib.util
import os
import re
import shlex
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

PACKAGES = "torch numpy setuptools pybind11 ninja pytest pytest_timeout hypothesis safetensors"
STEPS = ("build", "streams", "tests", "benchmark", "sanitizers")
BUILT = Path("build/gpu/package").resolve()
CORES = len(os.sched_getaffinity(0))
TIME_LIMIT = 300 * max(1, 16 / CORES)  # it is there to end a hang

OUR_KERNELS = ["--kernel-name", "kns=complexnorm"]
SANITIZERS = {
    # Without padding, an overrun into the next allocation would be a valid access.
    "memcheck": [*OUR_KERNELS, "--padding", "256"],
    "racecheck": OUR_KERNELS,
    "synccheck": OUR_KERNELS,
    "initcheck": [],  # it has to see what torch's kernels write
}


def commands_of(step: str, arguments: argparse.Namespace) -> dict[str, list[str]]:
    """Return the step's commands by name. They may run side by side."""
    device = "cpu" if arguments.rehearse else "cuda"
    # -v names each test as it starts, so the log shows which one crashed or hung.
    pytest = [sys.executable, "-m", "pytest", "-v", "-rfEs", "--tb=short", f"--on-device={device}"]
    if step == "build":
        folders = ["--build-base", str(BUILT.parent), "--build-lib", str(BUILT)]
        return {step: [sys.executable, "setup.py", "--quiet", "build", *folders]}
    if step == "streams":
        return {step: [*pytest, "tests/cuda/test_streams.py"]}
    if step == "tests":
        return {file: ["env", "OMP_NUM_THREADS=1", *pytest, file] for file in arguments.files}
    if step == "benchmark":
        return {step: [sys.executable, "-m", "benchmarks.gpu", f"--device={device}"]}
    tests = [*pytest, "-m", "sanitized", "tests/cuda/test_paths.py"]
    if arguments.rehearse:  # without a driver, compute-sanitizer starts no program
        return {"no sanitizer": tests}
    # With torch's cache, an overrun would land in a neighbouring tensor and go unseen.
    uncached = ["env", "OMP_NUM_THREADS=1", "PYTORCH_NO_CUDA_MEMORY_CACHING=1"]
    # Libraries probe the driver with calls that are meant to fail. Our launches check their own.
    sanitizer = ["compute-sanitizer", "--error-exitcode", "1", "--report-api-errors", "no"]
    return {
        tool: [*uncached, *sanitizer, "--tool", tool, *options, *tests]
        for tool, options in SANITIZERS.items()
    }


def run(command: list[str], deadline: float) -> tuple[bool, str]:
    """Return whether the command passed, and its output."""
    seconds = max(0.01, deadline - time.monotonic())
    # An interrupt lets pytest print its failures so far, and ninja stop its compilers.
    limited = ["timeout", "--verbose", "--signal=INT", "--kill-after=5", f"{seconds:.2f}", *command]
    result = subprocess.run(
        limited, stdin=subprocess.DEVNULL, stdout=subprocess.PIPE, stderr=subprocess.STDOUT
    )
    output = result.stdout.decode(errors="replace")
    # Exit status 0 is also what comes if all tests were skipped, or a sanitizer did not start them.
    checked_something = "pytest" not in command or re.search(r"\d+ passed", output) is not None
    return result.returncode == 0 and checked_something, output


def run_step(step: str, arguments: argparse.Namespace) -> bool:
    """Print each command's verdict, write STEP.txt, and return whether all passed."""
    commands, start = commands_of(step, arguments), time.monotonic()
    path, all_passed = arguments.out / f"{step}.txt", True
    with ThreadPoolExecutor(CORES) as pool, path.open("w") as report:
        results = pool.map(lambda each: run(each, start + arguments.time_limit), commands.values())
        for (name, command), (passed, output) in zip(commands.items(), results, strict=True):
            print(f"== {shlex.join(command)}\n{output}", file=report, flush=True)
            shown = output.splitlines()[-1 if passed else -20 :]
            print(f"{'passed' if passed else 'FAILED'}  {name}", *shown, sep="\n    ", flush=True)
            all_passed &= passed
    print(f"{step} took {time.monotonic() - start:.0f} s; see {path}\n", flush=True)
    return all_passed


def prepare_environment(rehearse: bool) -> None:
    import torch
    from torch.utils.cpp_extension import CUDA_HOME

    if not (rehearse or torch.cuda.is_available()):
        sys.exit(f"torch {torch.__version__} sees no GPU. --rehearse needs none.")
    print("A rehearsal on the CPU" if rehearse else torch.cuda.get_device_name(), torch.__version__)
    cards = {torch.cuda.get_device_capability(i) for i in range(torch.cuda.device_count())}
    os.environ.update(
        PYTHONPATH=str(BUILT),
        PYTHONUNBUFFERED="1",
        PATH=os.pathsep.join([*os.get_exec_path(), *([f"{CUDA_HOME}/bin"] if CUDA_HOME else [])]),
        TORCH_CUDA_ARCH_LIST=";".join(f"{a}.{b}" for a, b in sorted(cards)) or "9.0",
        # With this, a sanitizer's report names the source line. It changes no optimisation.
        NVCC_APPEND_FLAGS=f"{os.environ.get('NVCC_APPEND_FLAGS', '')} -lineinfo".strip(),
        # The caller's own settings must not put other code in the place of these kernels.
        COMPLEXNORM_BACKEND="",
        COMPLEXNORM_JIT="",
        COMPLEXNORM_CUDA="" if rehearse else "1",
    )


def main() -> None:
    parser = argparse.ArgumentParser("make check-gpu", description=__doc__, allow_abbrev=False)
    add = parser.add_argument
    add("--only", default=",".join(STEPS), metavar="STEP[,STEP]", help="of %(default)s")
    add("--out", type=Path, default="out/gpu", metavar="DIR", help="for the reports")
    add("--time-limit", type=float, default=TIME_LIMIT, metavar="SECONDS", help="for each step")
    add("--rehearse", action="store_true", help="check this script without a GPU, on CPU tensors")
    add("files", nargs="+", help="files of tests that take the `device` fixture")
    arguments = parser.parse_args()
    chosen = arguments.only.split(",")
    if not set(chosen) <= set(STEPS):
        parser.error(f"--only takes some of {', '.join(STEPS)}, got {arguments.only}")
    if missing := [name for name in PACKAGES.split() if importlib.util.find_spec(name) is None]:
        sys.exit(f"{sys.executable} lacks what this needs: pip install {' '.join(missing)}")
    prepare_environment(arguments.rehearse)
    arguments.out.mkdir(parents=True, exist_ok=True)

    # The build always runs, so that no step sees stale kernels. It compiles only what has changed.
    if not run_step("build", arguments):
        sys.exit("The other steps need the build.")
    failed = [step for step in STEPS[1:] if step in chosen and not run_step(step, arguments)]
    sys.exit(f"FAILED: {', '.join(failed)}" if failed else 0)


if __name__ == "__main__":
    main()

"""`make check-gpu`: builds for the card at hand, then tests, sanitizes and times the kernels on it.

It needs no network, and uses the Python that runs it. A failed check does not stop the rest.
"""

import argparse
import importlib.util
import os
import shutil
import subprocess
import sys
import time
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
PACKAGE = ROOT / "build/gpu/package"
TEST_REPORT = PACKAGE.parent / "report.xml"
REPORTING = f"--junitxml={TEST_REPORT}"
NEEDS = (
    "torch",
    "numpy",
    "setuptools",
    "pybind11",
    "ninja",
    "pytest",
    "pytest_timeout",
    "hypothesis",
    "safetensors",
)
PYTEST = [sys.executable, "-m", "pytest", "-q", REPORTING]

# Small tensors, with partial packs, in every format and both orders, in and out of place.
SANITIZED = "(every_tiling and odd) or synchronised or singular"


def parse_arguments():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--rehearse", action="store_true", help="check this script without a GPU, on CPU tensors"
    )
    parser.add_argument("tests", nargs="+", help="files of tests that take the `device` fixture")
    return parser.parse_args()


def find_sanitizer():
    from complexnorm._build import toolchain

    toolkit = toolchain.find_toolkit(toolchain.Torch.imported())
    folders = [str(toolkit / "bin"), *os.get_exec_path()]
    return shutil.which("compute-sanitizer", path=os.pathsep.join(folders)) or "compute-sanitizer"


def steps(device, tests):
    """Yield a name, a command and additions to its environment."""
    yield "tests", [*PYTEST, *tests, "-k", f"[{device} and not avx and not reference"], {}
    yield "streams and graphs", [*PYTEST, "tests/cuda/test_streams.py"], {}
    subset = [*PYTEST, "tests/cuda/test_paths.py", "-k", f"[{device} and ({SANITIZED})"]
    for tool in ("memcheck", "racecheck", "initcheck"):
        command = [find_sanitizer(), f"--tool={tool}", "--error-exitcode=1"]
        if tool != "initcheck":  # which has to see what torch's kernels write
            command += ["--kernel-name", "kns=complexnorm"]
        if device == "cpu":
            command += ["--require-cuda-init=no"]
        # With torch's cache, an overrun would land in a neighbouring tensor and go unseen.
        yield tool, command + subset, {"PYTORCH_NO_CUDA_MEMORY_CACHING": "1"}
    yield "benchmark", [sys.executable, "-m", "benchmarks", "--device", device, "--short"], {}


def run(name, command, variables):
    print(f"\n== {name}", flush=True)
    start = time.monotonic()
    environment = {**os.environ, "PYTHONPATH": str(PACKAGE), "COMPLEXNORM_CUDA": "1", **variables}
    TEST_REPORT.unlink(missing_ok=True)
    try:
        passed = subprocess.run(command, cwd=ROOT, env=environment).returncode == 0
    except FileNotFoundError:
        print(f"{command[0]} was not found")
        passed = False
    # compute-sanitizer also exits with 0 when it has failed to start its program.
    if passed and REPORTING in command and not TEST_REPORT.exists():
        print("the tests did not run")
        passed = False
    return passed, f"{name:20}{'passed' if passed else 'FAILED':8}{time.monotonic() - start:4.0f} s"


def main():
    arguments = parse_arguments()
    if missing := [name for name in NEEDS if importlib.util.find_spec(name) is None]:
        sys.exit(f"{sys.executable} lacks what this needs: pip install {' '.join(missing)}")
    import torch

    if arguments.rehearse:
        device, card, capabilities = "cpu", "no GPU (a rehearsal)", {(8, 0)}
    elif torch.cuda.is_available():
        device, card = "cuda", torch.cuda.get_device_name()
        capabilities = set(map(torch.cuda.get_device_capability, range(torch.cuda.device_count())))
    else:
        sys.exit(f"torch {torch.__version__} sees no GPU. `make test-cuda` needs none.")

    architectures = ";".join(f"{major}.{minor}" for major, minor in sorted(capabilities))
    build = [
        sys.executable,
        "setup.py",
        "--quiet",
        "build",
        "-b",
        PACKAGE.parent,
        "--build-lib",
        PACKAGE,
    ]
    results = [run("build", build, {"TORCH_CUDA_ARCH_LIST": architectures})]
    if results[0][0]:
        sys.path.insert(0, str(PACKAGE))
        results += [run(*step) for step in steps(device, arguments.tests)]
    print(f"\n{card}, torch {torch.__version__}", *(line for _, line in results), sep="\n")
    sys.exit(not all(passed for passed, _ in results))


if __name__ == "__main__":
    main()

"""Finds the compiler and the CUDA toolkit, or says what is wrong and how to cure it."""

import os
import re
import shutil
import subprocess
import sys
import sysconfig
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from .jobs import job_count

_OLDEST_TORCH = (2, 11)  # the stable ABI that manifest.json targets

# One per generation, since machine code also runs on the later GPUs of its generation.
_COMMON_ARCHITECTURES = ("7.0", "7.5", "8.0", "9.0", "10.0", "11.0", "12.0")

WITHOUT_KERNELS = "set COMPLEXNORM_BACKEND=reference to do without the kernels"


class BuildError(RuntimeError):
    """A binary cannot be built."""


class NoToolkitError(BuildError):
    """There is no CUDA toolkit that suits torch."""


class Torch(NamedTuple):
    """What a build needs to know of the torch that it is for."""

    version: str
    cuda: str | None
    location: str

    @classmethod
    def imported(cls) -> "Torch":
        import torch

        return cls(str(torch.__version__), torch.version.cuda, torch.__file__)

    def check(self) -> None:
        if tuple(map(int, re.findall(r"\d+", self.version)[:2])) < _OLDEST_TORCH:
            oldest = ".".join(map(str, _OLDEST_TORCH))
            raise ImportError(
                f"complexnorm needs torch {oldest} or newer, but this is torch {self.version}. "
                f"Upgrade it first: pip install 'torch>={oldest}'"
            )


def check_compiler() -> None:
    if sys.platform == "win32":
        raise BuildError(f"complexnorm's kernels cannot be built with MSVC; {WITHOUT_KERNELS}.")
    compiler = os.environ.get("CXX", "c++")
    if shutil.which(compiler) is None:
        raise BuildError(
            f"complexnorm needs a C++ compiler, but {compiler!r} was not found. Install GCC or "
            f"Clang (apt install g++), name one in CXX, or {WITHOUT_KERNELS}."
        )
    header = Path(sysconfig.get_path("include"), "Python.h")
    if not header.is_file():
        raise BuildError(
            f"complexnorm needs Python's headers, but {header} is missing. Install them "
            f"(apt install python3-dev), or {WITHOUT_KERNELS}."
        )


def find_toolkit(torch: Torch) -> Path:
    """The root of a CUDA toolkit of torch's major version. Whether there is a GPU plays no part."""
    if torch.cuda is None:
        raise NoToolkitError(
            f"torch {torch.version} was built without CUDA. Install a CUDA build of torch, or "
            "unset COMPLEXNORM_CUDA."
        )
    major = torch.cuda.split(".")[0]
    rejected = {}
    for home in _toolkit_candidates():
        release = _release(home)
        if release and release.split(".")[0] == major:
            return home
        rejected[home] = f"is CUDA {release}" if release else "lacks nvcc or cuda_runtime.h"
    found = "; ".join(f"{home} {reason}" for home, reason in rejected.items())
    raise NoToolkitError(
        f"torch {torch.version} needs a CUDA {major} toolkit, but {found or 'none was found'}. "
        "Install one, and put its nvcc on PATH or its root in CUDA_HOME."
    )


def environment(toolkit: Path | None) -> dict[str, str]:
    """The variables to set before torch.utils.cpp_extension is imported."""
    import ninja

    variables = {
        "MAX_JOBS": str(job_count()),
        # pip's ninja is not on PATH unless its virtual environment is activated.
        "PATH": os.pathsep.join([*os.get_exec_path(), *filter(None, [ninja.BIN_DIR])]),
    }
    if toolkit:
        variables["CUDA_HOME"] = str(toolkit)
        variables["TORCH_CUDA_ARCH_LIST"] = architectures(toolkit)
    return variables


def architectures(toolkit: Path) -> str:
    """TORCH_CUDA_ARCH_LIST, or else the common architectures, with PTX for GPUs to come."""
    if chosen := os.environ.get("TORCH_CUDA_ARCH_LIST"):
        return chosen
    known = _output(toolkit / "bin/nvcc", "--list-gpu-code").split()
    common = [name for name in _COMMON_ARCHITECTURES if f"sm_{name.replace('.', '')}" in known]
    return ";".join(common) + "+PTX"


def _toolkit_candidates() -> Iterator[Path]:
    if chosen := os.environ.get("CUDA_HOME") or os.environ.get("CUDA_PATH"):
        yield Path(chosen).absolute()
        return
    if nvcc := shutil.which("nvcc"):
        # What is on PATH may be a wrapper script, so ask nvcc itself where it lives.
        settings = _output(nvcc, "--dryrun", "-E", "-x", "cu", os.devnull)
        for top in re.findall(r"^#\$ TOP=(.+)$", settings, re.MULTILINE):
            yield Path(top).resolve()
        yield Path(nvcc).absolute().parents[1]
    yield from sorted(Path("/usr/local").glob("cuda*"))


def _release(home: Path) -> str | None:
    if not (home / "include/cuda_runtime.h").is_file():
        return None
    match = re.search(r"release (\d+\.\d+)", _output(home / "bin/nvcc", "--version"))
    return match[1] if match else None


def _output(*command: str | Path) -> str:
    try:
        result = subprocess.run(command, capture_output=True, text=True, errors="replace")
    except OSError:
        return ""
    return result.stdout + result.stderr

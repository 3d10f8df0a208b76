"""Checks torch and the C++ compiler, and says how to cure what is wrong."""

import os
import re
import shutil
import sysconfig
from pathlib import Path
from typing import NamedTuple

from .parallelism import job_count

_OLDEST_TORCH = (2, 11)  # the stable ABI that manifest.json targets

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
    architectures: tuple[int, ...] = ()  # that it has GPU code for: 86 is compute capability 8.6
    commit: str | None = None

    @classmethod
    def imported(cls) -> "Torch":
        import torch

        # torch.cuda.get_arch_list() is empty without a GPU, and asking for one starts the driver.
        flags = torch._C._cuda_getArchFlags() if torch.version.cuda else None
        architectures = tuple(map(int, re.findall(r"_(\d+)", flags or "")))
        version, commit = str(torch.__version__), torch.version.git_version
        return cls(version, torch.version.cuda, torch.__file__, architectures, commit)

    @property
    def unit(self) -> str:
        """Name the autograd unit. One for another torch might load, and then go wrong."""
        return re.sub(r"\W", "_", f"unit_{self.version}_{str(self.commit)[:8]}")

    @property
    def cuda_major(self) -> int | None:
        return int(self.cuda.partition(".")[0]) if self.cuda else None

    def check(self) -> None:
        if tuple(map(int, re.findall(r"\d+", self.version)[:2])) < _OLDEST_TORCH:
            oldest = ".".join(map(str, _OLDEST_TORCH))
            raise ImportError(
                f"complexnorm needs torch {oldest} or newer, but this is torch {self.version}. "
                f"Upgrade it first: pip install 'torch>={oldest}'"
            )


def check_compiler(for_kernels: bool = True) -> None:
    otherwise = f", or {WITHOUT_KERNELS}" if for_kernels else ""
    compiler = os.environ.get("CXX", "c++")
    if shutil.which(compiler) is None:
        raise BuildError(
            f"complexnorm needs a C++ compiler, but {compiler!r} was not found. Install GCC or "
            f"Clang (apt install g++) or name one in CXX{otherwise}."
        )
    header = Path(sysconfig.get_path("include"), "Python.h")
    if not header.is_file():
        raise BuildError(
            f"complexnorm needs Python's headers, but {header} is missing. Install them "
            f"(apt install python3-dev){otherwise}."
        )


def environment() -> dict[str, str]:
    """The variables to set before torch.utils.cpp_extension is imported."""
    import ninja

    return {
        "MAX_JOBS": str(job_count()),
        # pip's ninja is not on PATH unless its virtual environment is activated.
        "PATH": os.pathsep.join([*os.get_exec_path(), *filter(None, [ninja.BIN_DIR])]),
    }

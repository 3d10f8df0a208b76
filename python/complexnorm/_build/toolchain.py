"""Checks torch and the C++ compiler, and says how to cure what is wrong."""

import os
import re
import shutil
import sysconfig
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from . import settings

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
    def fast_path(self) -> str:
        """Name the fast path. One for another torch might load, and then go wrong."""
        return re.sub(r"\W", "_", f"fast_path_{self.version}_{str(self.commit)[:8]}")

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


MEMORY_PER_JOB = 10**9  # a test holds every file of the kernels to this


class _Cgroups(NamedTuple):
    mount: str
    limit: str
    usage: str
    reclaimable: str  # the line of memory.stat for page cache, which counts as usage


# By the controller's name in /proc/self/cgroup, which is empty in version 2.
_CGROUPS = {
    "": _Cgroups("sys/fs/cgroup", "memory.max", "memory.current", "inactive_file"),
    "memory": _Cgroups(
        "sys/fs/cgroup/memory",
        "memory.limit_in_bytes",
        "memory.usage_in_bytes",
        "total_inactive_file",
    ),
}


def job_count() -> int:
    if jobs := settings.max_jobs():
        return jobs
    memory = settings.build_memory()
    if memory is None:
        memory = available_memory()
    return max(1, min(memory // MEMORY_PER_JOB, _cores()))


def available_memory(root: Path = Path("/")) -> int:
    """The bytes that this process can still take, or two jobs' worth where nothing tells."""
    machine = _field(root / "proc/meminfo", "MemAvailable:")
    bounds = [*([] if machine is None else [1024 * machine]), *_cgroup_headroom(root)]
    return min(bounds, default=2 * MEMORY_PER_JOB)


def _cgroup_headroom(root: Path) -> Iterator[int]:
    """What is left under the limit of each control group around this process."""
    for line in _read(root / "proc/self/cgroup").splitlines():
        _, controller, path = line.split(":", 2)
        if controller not in _CGROUPS:
            continue
        cgroups, own = _CGROUPS[controller], Path(path.lstrip("/"))
        for group in (root / cgroups.mount / level for level in (own, *own.parents)):
            limit = _read(group / cgroups.limit)
            if limit.isdecimal():
                reclaimable = _field(group / "memory.stat", cgroups.reclaimable) or 0
                yield int(limit) - int(_read(group / cgroups.usage) or 0) + reclaimable


def _cores() -> int:
    if hasattr(os, "sched_getaffinity"):
        return len(os.sched_getaffinity(0))
    return os.cpu_count() or 1


def _field(path: Path, name: str) -> int | None:
    rows = (line.split() for line in _read(path).splitlines())
    return next((int(row[1]) for row in rows if row[:1] == [name]), None)


def _read(path: Path) -> str:
    try:
        return path.read_text().strip()
    except OSError:
        return ""

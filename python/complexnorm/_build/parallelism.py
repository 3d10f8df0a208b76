"""How many compilers may run at once."""

import os
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from . import variables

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
    if jobs := variables.max_jobs():
        return jobs
    memory = variables.build_memory()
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

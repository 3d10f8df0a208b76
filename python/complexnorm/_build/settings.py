"""What steers a build: the manifest, and environment variables. An empty one counts as unset."""

import json
import os
import re
import sys
from pathlib import Path
from typing import NamedTuple

# The limit lives in the environment, where worker processes inherit it.
SCRATCH_LIMIT = "COMPLEXNORM_SCRATCH_LIMIT"


def jit_forced() -> bool:
    return _choice("COMPLEXNORM_JIT", "0", "1") == "1"


def cuda_forbidden() -> bool:
    return _choice("COMPLEXNORM_CUDA", "0", "1") == "0"


def cuda_required() -> bool:
    return _choice("COMPLEXNORM_CUDA", "0", "1") == "1"


def reference_only() -> bool:
    return _choice("COMPLEXNORM_BACKEND", "reference") == "reference"


def without_kernels() -> bool:
    """By choice, or because they need GCC's or Clang's vector extensions, which MSVC lacks."""
    return reference_only() or sys.platform == "win32"


def without_fast_path() -> bool:
    """Tell whether the tests have turned the fast path off. This switch is private."""
    return bool(os.environ.get("_COMPLEXNORM_WITHOUT_FAST_PATH"))


def build_memory() -> int | None:
    return _size("COMPLEXNORM_BUILD_MEMORY")


def scratch_limit() -> int | None:
    return _size(SCRATCH_LIMIT)


def _size(name: str) -> int | None:
    value = os.environ.get(name)
    return parse_bytes(value, name) if value else None


def max_jobs() -> int | None:
    value = os.environ.get("MAX_JOBS", "").strip()
    if not value:
        return None
    if not value.isdecimal() or int(value) == 0:
        raise ValueError(f"MAX_JOBS must be a positive integer or unset, got {value!r}")
    return int(value)


def check() -> None:
    """Raise on a bad value of any of our own variables, even one that is not needed yet."""
    for read in (jit_forced, cuda_required, reference_only, build_memory):
        read()
    if sys.platform == "win32" and (jit_forced() or cuda_required()):
        name = "COMPLEXNORM_JIT" if jit_forced() else "COMPLEXNORM_CUDA"
        raise ValueError(f"{name}=1 asks for complexnorm's kernels, which need Linux or WSL")


def _choice(name: str, *allowed: str) -> str | None:
    value = os.environ.get(name) or None
    if value is not None and value not in allowed:
        raise ValueError(f"{name} must be {', '.join(allowed)} or unset, got {value!r}")
    return value


_SIZE = re.compile(r"\s*(\d+\.?\d*|\.\d+)\s*(?:([kmgt])(i)?)?b?\s*", re.IGNORECASE)


def parse_bytes(size: object, name: str) -> int:
    """Read an int, or a string such as "4096", "64MB" (powers of 1000) or "1 GiB" (of 1024)."""
    problem = f'{name} must be a number of bytes or a size such as "64MB" or "1 GiB", got {size!r}'
    if isinstance(size, bool) or not isinstance(size, int | str):
        raise TypeError(problem)
    match = _SIZE.fullmatch(str(size))
    if match is None:
        raise ValueError(problem)
    number, prefix, binary = match.groups()
    power = "kmgt".index(prefix.lower()) + 1 if prefix else 0
    return int(float(number) * (1024 if binary else 1000) ** power)


DEVICE_TYPES = ("cpu", "cuda")
_MANIFEST = "manifest.json"
_SUFFIXES = (".h", ".cuh", ".cpp", ".cu")

_PACKAGE = Path(__file__).resolve().parents[1]
SHIPPED_SOURCES = "_csrc"  # where an installed package keeps its copy of csrc
IN_CHECKOUT = _PACKAGE.parent.name == "python" and (_PACKAGE.parents[1] / "csrc").is_dir()
CSRC = _PACKAGE.parents[1] / "csrc" if IN_CHECKOUT else _PACKAGE / SHIPPED_SOURCES


class Recipe(NamedTuple):
    sources: list[str]  # relative to csrc
    cxx_flags: list[str]
    nvcc_flags: list[str]


def read_recipe(csrc: Path, name: str) -> Recipe:
    """Read the recipe of "cpu", of "cuda", or of the fast path, which has any other name."""
    manifest = json.loads((csrc / _MANIFEST).read_text(encoding="utf-8"))
    flags = manifest["flags"]
    if name not in DEVICE_TYPES:
        return Recipe(manifest["sources"]["fast_path"], flags["fast_path"], [])
    groups = ("core", f"{name}_kernels", "ops", f"{name}_ops", "python", f"{name}_module")
    sources = [
        path.relative_to(csrc).as_posix()
        for group in groups
        for pattern in manifest["sources"][group]
        for path in sorted(csrc.glob(pattern))
        if _is_source(path)
    ]
    return Recipe(sources, [*flags["cxx"], *flags["torch"]], flags["nvcc"])


def source_files(csrc: Path) -> list[str]:
    """Every file that a build may read, relative to csrc."""
    sources = (path.relative_to(csrc).as_posix() for path in csrc.rglob("*") if _is_source(path))
    return [_MANIFEST, *sorted(sources)]


def _is_source(path: Path) -> bool:
    return path.suffix in _SUFFIXES and not path.name.startswith(".")  # editors leave hidden files

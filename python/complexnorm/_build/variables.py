"""The environment variables that steer building and loading. An empty one counts as unset."""

import os
import sys

from .sizes import parse_bytes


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


def without_unit() -> bool:
    """Tell whether the tests have turned the autograd unit off. This switch is private."""
    return bool(os.environ.get("_COMPLEXNORM_WITHOUT_UNIT"))


def build_memory() -> int | None:
    value = os.environ.get("COMPLEXNORM_BUILD_MEMORY")
    return parse_bytes(value, "COMPLEXNORM_BUILD_MEMORY") if value else None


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

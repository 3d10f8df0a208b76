"""Builds a binary into the user's cache, and finds it there again.

Each configuration has a folder, in which rebuilds are incremental. A finished binary in it is
named `<sources>-<compilers>.so`, by their digests, so finding one runs no tool and takes no lock.
"""

import contextlib
import getpass
import hashlib
import json
import os
import platform
import stat
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from importlib.machinery import EXTENSION_SUFFIXES
from pathlib import Path

import pybind11

from . import cuda_toolkit, settings, toolchain
from .toolchain import BuildError, Torch

_CUDA_VARIABLES = ("CXX", "CC", "CUDA_HOME", "CUDA_PATH")
_NVCC_VARIABLES = ("TORCH_CUDA_ARCH_LIST", "NVCC_PREPEND_FLAGS", "NVCC_APPEND_FLAGS")


class Target:
    """One binary, from the sources as they are now."""

    def __init__(self, name: str, torch: Torch, csrc: Path = settings.CSRC) -> None:
        self._name, self._torch, self._csrc = name, torch, csrc
        self._recipe = settings.read_recipe(csrc, name)
        self._texts = {
            file: (csrc / file).read_text("utf-8") for file in settings.source_files(csrc)
        }
        self._compilers = list(map(os.environ.get, _CUDA_VARIABLES if name == "cuda" else ["CXX"]))
        self._folder = f"{name}-{_digest(self._configuration())}"

    def finished(self) -> Path | None:
        """An earlier build. Unless a compiler is asked for by name, any compiler's will do."""
        compilers = _digest(self._compilers) if any(self._compilers) else "*"
        pattern = f"{self._folder}/{_digest(self._texts)}-{compilers}.so"
        return next((path for root in existing_caches() for path in root.glob(pattern)), None)

    def build(self) -> Path:
        """Compile what has changed, or wait for the process that is doing so."""
        toolkit = cuda_toolkit.find(self._torch) if self._name == "cuda" else None
        has_kernels = self._name in settings.DEVICE_TYPES
        title = f"{self._name.upper()} kernels" if has_kernels else "fast path"
        toolchain.check_compiler(for_kernels=has_kernels)
        folder = writable_cache() / self._folder
        binary = folder / f"{_digest(self._texts)}-{_digest(self._compilers)}.so"
        request = {
            "name": self._name,
            "title": title,
            "is_stable": has_kernels,
            "binary": str(binary),
            "python_path": list(map(str, sys.path)),
            "csrc": str(self._csrc),
            "texts": self._texts,
            "cuda_include": toolkit and str(toolkit.include),
            "cuda_runtime_library": toolkit and str(toolkit.runtime_library),
            **self._recipe._asdict(),
        }
        cuda_variables = toolkit.environment(self._torch) if toolkit else {}
        builder = subprocess.run(
            [sys.executable, Path(__file__).with_name("builder.py")],
            input=json.dumps(request),
            stdout=subprocess.PIPE,
            env={**os.environ, **toolchain.environment(), **cuda_variables},
            text=True,
            errors="replace",
        )
        if builder.returncode != 0:
            raise BuildError(
                f"complexnorm could not build its {title} in {folder} "
                f"(exit status {builder.returncode}).\n{builder.stdout}"
            )
        return binary

    def _configuration(self) -> list[object]:
        """All that affects the binary, apart from the sources' text and the compilers."""
        configuration: list[object] = [
            self._torch,
            pybind11.__version__,
            EXTENSION_SUFFIXES[0],
            platform.machine(),
            platform.libc_ver(),
            str(self._csrc),
            self._recipe.cxx_flags,
        ]
        if self._name == "cuda":
            variables = [os.environ.get(name) or None for name in _NVCC_VARIABLES]
            # "native" means this machine's GPUs, and the cache may be shared with other machines.
            host = platform.node() if "native" in variables else None
            configuration += [self._recipe.nvcc_flags, variables, host]
        return configuration


def _digest(value: object) -> str:
    return hashlib.sha256(json.dumps(value).encode()).hexdigest()[:16]


def existing_caches() -> Iterator[Path]:
    """The folders that may hold finished builds. They need not be writable."""
    if os.path.isdir(preferred := _preferred_cache()):
        yield preferred
    with contextlib.suppress(OSError):
        if _is_private(fallback := _fallback_cache()):
            yield fallback


def writable_cache() -> Path:
    preferred = _preferred_cache()
    with contextlib.suppress(OSError):
        preferred.mkdir(parents=True, exist_ok=True)
        if os.access(preferred, os.W_OK):
            return preferred
    with contextlib.suppress(OSError):
        fallback = _fallback_cache()
        fallback.mkdir(mode=0o700, exist_ok=True)
        if _is_private(fallback):
            return fallback
    raise BuildError(
        f"complexnorm can write neither to {preferred} nor to a private temporary folder. Set "
        "TORCH_EXTENSIONS_DIR to a writable folder."
    )


def _preferred_cache() -> Path:
    caches = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
    root = os.environ.get("TORCH_EXTENSIONS_DIR") or Path(caches, "torch_extensions")
    return Path(root, _folder_name()).absolute()


def _fallback_cache() -> Path:
    return Path(tempfile.gettempdir(), _folder_name())


def _folder_name() -> str:
    # By number where there is one: a container's user often has no name.
    return f"complexnorm-{os.getuid() if hasattr(os, 'getuid') else getpass.getuser()}"


def _is_private(folder: Path) -> bool:
    """Anyone can make a folder of this name among the temporary files, and we run what is in it."""
    status = folder.lstat()
    return (
        hasattr(os, "getuid")
        and status.st_uid == os.getuid()
        and stat.S_ISDIR(status.st_mode)
        and not status.st_mode & (stat.S_IWGRP | stat.S_IWOTH)
    )

"""Finds a CUDA toolkit that works: NVIDIA's own, conda-forge's, or the one in pip's wheels."""

import os
import platform
import re
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from .toolchain import NoToolkitError, Torch

_WHEELS = "cuda-toolkit[nvcc,cccl,cudart,crt,nvvm]"
_FIRST_WITH_NVCC_WHEEL = 13

# Needs every stage of the compiler, and every header that the kernels include.
_PROBE = """
#include <cuda_bf16.h>
#include <cuda_fp16.h>
#include <cuda_runtime.h>
#include <string>
__global__ void probe() {}
"""


class Toolkit(NamedTuple):
    home: Path  # holds bin/nvcc
    include: Path
    # With its version. pip's wheels lack the plain libcudart.so that -lcudart looks for.
    runtime_library: Path

    def environment(self, torch: Torch) -> dict[str, str]:
        """The variables to set before torch.utils.cpp_extension is imported."""
        chosen = os.environ.get("TORCH_CUDA_ARCH_LIST")
        return {
            "CUDA_HOME": str(self.home),
            # torch's table of host compilers refuses some that nvcc accepts, such as conda's GCC 14
            # with CUDA 12.8. The trial kernel has shown that this one works.
            "TORCH_DONT_CHECK_COMPILER_ABI": "1",
            "TORCH_CUDA_ARCH_LIST": chosen or self._default_architectures(torch),
        }

    def _default_architectures(self, torch: Torch) -> str:
        """Those of torch that nvcc knows. The last one's PTX serves any later GPU."""
        listing = _nvcc(self.home, "--list-gpu-code").stdout
        known = set(map(int, re.findall(r"sm_(\d+)", listing)))
        numbers = sorted(known.intersection(torch.architectures) or known)
        return ";".join(f"{number // 10}.{number % 10}" for number in numbers) + "+PTX"


class _Unusable(Exception):
    """The message says what is wrong, and follows the toolkit's path in a sentence."""


def find(torch: Torch) -> Toolkit:
    """A toolkit of torch's major version of CUDA. Whether there is a GPU plays no part."""
    if torch.cuda_major is None:
        raise NoToolkitError(
            f"torch {torch.version} was built without CUDA. Install a CUDA build of torch, or "
            "unset COMPLEXNORM_CUDA."
        )
    rejected = []
    for home in dict.fromkeys(_candidates(torch.cuda_major)):
        try:
            return _probe(home, torch.cuda_major)
        except _Unusable as reason:
            rejected.append(f"{home} {reason}")
    raise NoToolkitError(
        f"torch {torch.version} needs a CUDA {torch.cuda_major} toolkit, but "
        f"{'; '.join(rejected) or 'none was found'}. To get one, {how_to_get(torch)}."
    )


def wheels_for(torch: Torch) -> str | None:
    """The requirement that brings an nvcc for this torch, where NVIDIA publishes one."""
    published = (
        sys.platform == "linux"
        and platform.machine() in ("x86_64", "aarch64")
        and platform.libc_ver()[0] == "glibc"
        and (torch.cuda_major or 0) >= _FIRST_WITH_NVCC_WHEEL
    )
    return f"{_WHEELS}=={torch.cuda}.*" if published else None


def how_to_get(torch: Torch) -> str:
    if wheels := wheels_for(torch):
        return f"run `pip install '{wheels}'`"
    return (
        f"install NVIDIA's CUDA {torch.cuda_major} toolkit or conda-forge's cuda-nvcc="
        f"{torch.cuda}, and put its nvcc on PATH or its root in CUDA_HOME"
    )


def _candidates(major: int) -> Iterator[Path]:
    if chosen := os.environ.get("CUDA_HOME") or os.environ.get("CUDA_PATH"):
        yield Path(chosen).absolute()
    else:
        yield from _on_path()
        yield from sorted(Path("/usr/local").glob("cuda*"))
    wheels = (Path(folder, "nvidia", f"cu{major}").absolute() for folder in sys.path)
    # torch's own requirements fill this folder too, but bring no compiler.
    yield from (home for home in wheels if (home / "bin/nvcc").exists())


def _on_path() -> Iterator[Path]:
    if nvcc := shutil.which("nvcc"):
        # It may be a wrapper script, so ask nvcc itself where it lives.
        settings = _run(nvcc, "--dryrun", "-E", "-x", "cu", os.devnull).stdout
        for folder in re.findall(r"^#\$ _HERE_=(.+)$", settings, re.MULTILINE):
            yield Path(folder).resolve().parent
        yield Path(nvcc).absolute().parents[1]


def _probe(home: Path, major: int) -> Toolkit:
    release = re.search(r"release (\d+)\.\d+", _nvcc(home, "--version").stdout)
    if release is None:
        raise _Unusable("lacks nvcc")
    if int(release[1]) != major:
        raise _Unusable(f"is CUDA {release[0].split()[1]}")
    header = _locate(home, "cuda_runtime.h", "include", "targets/*/include")
    library = _locate(home, f"libcudart.so.{major}", "lib64", "lib", "lib/*", "targets/*/lib")
    with tempfile.TemporaryDirectory() as folder:
        source = Path(folder, "probe.cu")
        source.write_text(_PROBE)
        host_compiler = (
            ["-ccbin", os.environ["CC"]] if os.environ.get("CC") else []
        )  # as torch does
        result = _nvcc(home, *host_compiler, "-std=c++17", "-c", source, "-o", f"{source}.o")
    if result.returncode != 0:
        raise _Unusable(f"cannot compile a kernel: {result.stdout.strip()}")
    return Toolkit(home, header.parent, library)


def _locate(home: Path, name: str, *folders: str) -> Path:
    for folder in folders:
        for path in sorted(home.glob(f"{folder}/{name}")):
            return path
    raise _Unusable(f"lacks {name}")


def _nvcc(home: Path, *arguments: str | Path) -> subprocess.CompletedProcess[str]:
    return _run(home / "bin/nvcc", *arguments)


def _run(*command: str | Path) -> subprocess.CompletedProcess[str]:
    try:
        return subprocess.run(
            command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, errors="replace"
        )
    except OSError as error:
        return subprocess.CompletedProcess(command, 1, str(error))

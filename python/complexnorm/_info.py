"""What was built, and what runs."""

import platform
from typing import Any

import torch

from . import _native

VERSION = "0.1.0"


def build_info() -> dict[str, Any]:
    """Return versions, the instruction set, the CUDA architectures and the binaries' source."""
    cpu = _native.binary("cpu")
    cuda = _native.already_built("cuda")
    return {
        "version": VERSION,
        "torch": str(torch.__version__),
        "python": platform.python_version(),
        "compiler": cpu.compiler if cpu else None,
        "cpu_isa": cpu.isa() if cpu else None,
        "cuda": cuda.architectures if cuda else None,
        "source": "installed" if cpu is None or _native.is_installed(cpu) else "jit",
    }

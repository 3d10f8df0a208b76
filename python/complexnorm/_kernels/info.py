"""What was built, and what runs."""

import platform
from typing import Any

import torch

from . import loader

VERSION = "0.1.0"


def build_info() -> dict[str, Any]:
    """Return versions, the instruction set, the CUDA architectures and the binaries' source."""
    cpu = loader.binary("cpu")
    cuda = loader.already_built("cuda")
    return {
        "version": VERSION,
        "torch": str(torch.__version__),
        "python": platform.python_version(),
        "compiler": cpu.compiler if cpu else None,
        "cpu_isa": cpu.isa() if cpu else None,
        "cuda": cuda.architectures if cuda else None,
        "source": "installed" if cpu is None or loader.is_installed(cpu) else "jit",
    }

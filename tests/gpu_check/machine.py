"""What the check needs of this machine, and what it finds there."""

import importlib.metadata
import importlib.util
import os
import platform
import shutil
import sys
from pathlib import Path
from typing import NamedTuple

MODULES = (
    "torch",
    "numpy",
    "setuptools",
    "pybind11",
    "ninja",
    "pytest",
    "pytest_timeout",
    "hypothesis",
    "safetensors",
)
OLDEST_SETUPTOOLS = 77  # older ones reject the licence fields of pyproject.toml


class Machine(NamedTuple):
    device: str  # "cpu" in a rehearsal
    architectures: str
    cores: int
    description: str

    @property
    def rehearsal(self):
        return self.device == "cpu"


def missing_packages():
    missing = [name for name in MODULES if importlib.util.find_spec(name) is None]
    if "setuptools" not in missing:
        major = int(importlib.metadata.version("setuptools").split(".")[0])
        if major < OLDEST_SETUPTOOLS:
            missing.append(f"setuptools>={OLDEST_SETUPTOOLS}")
    return missing


def inspect(rehearse):
    import torch

    if rehearse:
        device, card, capabilities = "cpu", "A rehearsal on CPU tensors, with no GPU", {(8, 0)}
    elif torch.cuda.is_available():
        device, card = "cuda", torch.cuda.get_device_name()
        capabilities = set(map(torch.cuda.get_device_capability, range(torch.cuda.device_count())))
    else:
        sys.exit(f"torch {torch.__version__} sees no GPU. --rehearse needs none.")
    architectures = ";".join(f"{major}.{minor}" for major, minor in sorted(capabilities))
    cores = len(os.sched_getaffinity(0))
    versions = f"torch {torch.__version__}, Python {platform.python_version()}"
    return Machine(device, architectures, cores, f"{card}; {cores} cores, {versions}")


def find_sanitizer():
    """Its path, or else its bare name, so that the step reports what is missing."""
    chosen, nvcc = os.environ.get("CUDA_HOME"), shutil.which("nvcc")
    folders = [
        *([Path(chosen, "bin")] if chosen else []),
        *os.get_exec_path(),
        *([Path(nvcc).resolve().parent] if nvcc else []),
        "/usr/local/cuda/bin",
    ]
    name = "compute-sanitizer"
    return shutil.which(name, path=os.pathsep.join(map(str, folders))) or name

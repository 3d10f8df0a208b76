"""What an isolated build has to fetch, given the torch and the CUDA toolkit that the user has."""

import ast
import importlib.util
import os
import shutil
import subprocess
import sys
from collections.abc import Iterator
from importlib.machinery import EXTENSION_SUFFIXES
from pathlib import Path

import pybind11

from . import cuda_toolkit, settings
from .toolchain import NoToolkitError, Torch

# The torch that pip picks by itself. It pins cuda-toolkit, which settles the minor version of CUDA.
_DEFAULT_TORCH = Torch(version="", cuda="13", location="")

_DESCRIBE_PYTHON = (
    "import sys, importlib.machinery as m; print(ascii((m.EXTENSION_SUFFIXES, sys.path[1:])))"
)


def missing() -> Iterator[str]:
    settings.check()
    if settings.without_kernels():
        return
    if find_torch():
        torch = Torch.imported()
        torch.check()
    else:
        torch = _DEFAULT_TORCH
        yield "torch>=2.11"
    if not settings.cuda_forbidden() and (wheels := cuda_toolkit.wheels_for(torch)):
        try:
            cuda_toolkit.find(torch)
        except NoToolkitError:
            yield wheels


def find_torch() -> bool:
    """Make the user's torch importable, although installers hide it from the build."""
    for python in _users_pythons():
        if importlib.util.find_spec("torch") is None:
            sys.path += _import_path(python)
    return importlib.util.find_spec("torch") is not None


def _users_pythons() -> Iterator[str]:
    # pip runs the user's Python, and isolates it by environment variables.
    yield sys.executable
    # uv installs the build's requirements into a virtual environment of their own. It overwrites
    # VIRTUAL_ENV, so only PATH still names the environment that the user has activated.
    if Path(pybind11.__file__).is_relative_to(sys.prefix):
        others = [
            folder for folder in os.get_exec_path() if Path(folder).parent != Path(sys.prefix)
        ]
        if activated := shutil.which("python", path=os.pathsep.join(others)):
            yield activated


def _import_path(python: str) -> list[str]:
    """Where `python` finds its packages, whatever the environment variables say.

    Nowhere if it is another version of Python, whose torch could not be imported here.
    """
    answer = subprocess.run([python, "-E", "-c", _DESCRIBE_PYTHON], capture_output=True, text=True)
    if answer.returncode != 0:
        return []
    suffixes, path = ast.literal_eval(answer.stdout.splitlines()[-1])
    return list(path) if suffixes == EXTENSION_SUFFIXES else []

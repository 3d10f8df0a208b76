"""What setup.py hands to setuptools."""

import ast
import importlib.util
import os
import shutil
import subprocess
import sys
from pathlib import Path
from typing import Any

import pybind11
from setuptools import Extension
from setuptools.command.build_ext import build_ext
from setuptools.command.build_py import build_py

from . import recipe, settings, toolchain
from .toolchain import BuildError, NoToolkitError, Torch


def setup_arguments() -> dict[str, Any]:
    settings.check()
    commands: dict[str, type] = {"build_py": _BuildPackage}
    if settings.reference_only():
        return {"cmdclass": commands}
    if not _find_torch():
        # pip installs it into the build's own environment, and then runs setup.py again.
        return {
            "setup_requires": ["torch>=2.11"],
            "ext_modules": [Extension("complexnorm._cpu", [])],
            "cmdclass": {**commands, "build_ext": _RefuseWithoutTorch},
        }
    torch = Torch.imported()
    torch.check()
    toolkit = _toolkit(torch)
    os.environ.update(toolchain.environment(toolkit))
    return {
        "ext_modules": [_extension("cpu"), *([_extension("cuda")] if toolkit else [])],
        "cmdclass": {**commands, "build_ext": _build_binaries_command()},
    }


def _find_torch() -> bool:
    """Make the user's torch importable, although pip hides it from the build."""
    if importlib.util.find_spec("torch") is None:
        # pip isolates by environment variables, which -E ignores.
        ask = [sys.executable, "-E", "-c", "import sys; print(ascii(sys.path[1:]))"]
        sys.path += ast.literal_eval(subprocess.check_output(ask, text=True).splitlines()[-1])
    return importlib.util.find_spec("torch") is not None


def _toolkit(torch: Torch) -> Path | None:
    if settings.cuda_forbidden():
        return None
    try:
        return toolchain.find_toolkit(torch)
    except NoToolkitError as error:
        if settings.cuda_required():
            raise
        if torch.cuda:
            print(f"complexnorm: leaving out the CUDA kernels. {error}", file=sys.stderr)
        return None


def _extension(device_type: str) -> Extension:
    from torch.utils.cpp_extension import CppExtension, CUDAExtension, include_paths

    sources, cxx_flags, nvcc_flags = recipe.read(recipe.CSRC, device_type)
    # pybind11 comes first, because torch's own copy refuses the stable ABI.
    headers = [pybind11.get_include(), *include_paths(device_type)]
    extension: Extension = (CUDAExtension if device_type == "cuda" else CppExtension)(
        f"complexnorm._{device_type}",
        [f"csrc/{source}" for source in sources],
        include_dirs=[str(recipe.CSRC)],
        # nvcc gets no paths here: torch drops the architectures if any flag contains "arch".
        extra_compile_args={
            "cxx": [*cxx_flags, "-g0", *(f"-isystem{path}" for path in headers)],
            "nvcc": nvcc_flags,
        },
    )
    # Only the libraries of the stable ABI, so that the binary loads on other versions of torch.
    unstable = {"c10", "c10_cuda", "torch", "torch_python"}
    extension.libraries = [name for name in extension.libraries if name not in unstable]
    return extension


def _build_binaries_command() -> type:
    from torch.utils.cpp_extension import BuildExtension

    class BuildBinaries(BuildExtension):
        build_temp: str

        def run(self) -> None:
            toolchain.check_compiler()
            self.parallel = None  # ninja runs the jobs, within the memory that there is
            super().run()

        def build_extension(self, ext: Extension) -> None:
            # The binaries share sources but not flags, so in one folder each would undo the other.
            shared, self.build_temp = self.build_temp, os.path.join(self.build_temp, ext.name)
            try:
                super().build_extension(ext)
            finally:
                self.build_temp = shared

    return BuildBinaries


class _RefuseWithoutTorch(build_ext):  # type: ignore[misc]
    def run(self) -> None:
        raise BuildError("complexnorm is built against torch. Install it, or build with pip.")


class _BuildPackage(build_py):  # type: ignore[misc]
    """Ships the C++ sources inside the package, so that a binary can be built later."""

    def run(self) -> None:
        if self.editable_mode:
            super().run()
            return
        package = Path(self.build_lib, "complexnorm")
        shutil.rmtree(package, ignore_errors=True)  # an earlier build may have had other settings
        super().run()
        for name in recipe.files(recipe.CSRC):
            copy = package / recipe.SHIPPED_SOURCES / name
            copy.parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(recipe.CSRC / name, copy)

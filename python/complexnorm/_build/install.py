"""What setup.py hands to setuptools."""

import os
import shutil
import sys
from pathlib import Path
from typing import Any

import pybind11
from setuptools import Extension
from setuptools.command.build_ext import build_ext
from setuptools.command.build_py import build_py

from . import cuda_toolkit, settings, toolchain
from .cuda_toolkit import Toolkit
from .requirements import find_torch
from .toolchain import BuildError, NoToolkitError, Torch


def setup_arguments() -> dict[str, Any]:
    settings.check()
    commands: dict[str, type] = {"build_py": _BuildPackage}
    if settings.without_kernels():
        return {"cmdclass": commands}
    if not find_torch():  # which an sdist can do without
        return {
            "ext_modules": [Extension("complexnorm._cpu", [])],
            "cmdclass": {**commands, "build_ext": _RefuseWithoutTorch},
        }
    torch = Torch.imported()
    torch.check()
    toolkit = _toolkit(torch)
    os.environ.update(toolchain.environment(), **(toolkit.environment(torch) if toolkit else {}))
    cuda = [_cuda_extension(toolkit)] if toolkit else []
    return {
        "ext_modules": [_extension("cpu"), _extension(torch.fast_path), *cuda],
        "cmdclass": {**commands, "build_ext": _build_binaries_command()},
    }


def _toolkit(torch: Torch) -> Toolkit | None:
    if settings.cuda_forbidden():
        return None
    try:
        toolkit = cuda_toolkit.find(torch)
    except NoToolkitError as error:
        if settings.cuda_required():
            raise
        if torch.cuda:
            _report_missing("cuda", error)
        return None
    print(f"complexnorm: using the CUDA toolkit in {toolkit.home}", file=sys.stderr)
    return toolkit


def _report_missing(name: str, error: Exception) -> None:
    title = "CUDA kernels" if name.endswith("cuda") else "fast path"
    print(f"complexnorm: leaving out the {title}. {error}", file=sys.stderr)


def _extension(name: str, *more_headers: Path) -> Extension:
    from torch.utils.cpp_extension import CppExtension, CUDAExtension, include_paths

    sources, cxx_flags, nvcc_flags = settings.read_recipe(settings.CSRC, name)
    is_stable = name in settings.DEVICE_TYPES
    headers = [*include_paths("cuda" if name == "cuda" else "cpu"), *more_headers]
    if is_stable:  # torch's own copy of pybind11 refuses the stable ABI
        headers.insert(0, pybind11.get_include())
    extension: Extension = (CUDAExtension if name == "cuda" else CppExtension)(
        f"complexnorm._{name}",
        [f"csrc/{source}" for source in sources],
        include_dirs=[str(settings.CSRC)],
        # nvcc gets no paths here: torch drops the architectures if any flag contains "arch".
        extra_compile_args={
            "cxx": [*cxx_flags, "-g0", *(f"-isystem{path}" for path in headers)],
            "nvcc": nvcc_flags,
        },
        optional=not is_stable,  # without the fast path, small layers are only slower
    )
    if is_stable:  # so that the binary loads on other versions of torch
        unstable = {"c10", "c10_cuda", "torch", "torch_python"}
        extension.libraries = [each for each in extension.libraries if each not in unstable]
    return extension


def _cuda_extension(toolkit: Toolkit) -> Extension:
    extension = _extension("cuda", toolkit.include)
    extension.libraries.remove("cudart")
    extension.extra_objects.append(str(toolkit.runtime_library))
    extension.optional = not settings.cuda_required()
    return extension


def _build_binaries_command() -> type:
    from torch.utils.cpp_extension import BuildExtension

    class BuildBinaries(BuildExtension):
        build_temp: str
        extensions: list[Extension]

        def run(self) -> None:
            toolchain.check_compiler()
            self.parallel = None  # ninja runs the jobs, within the memory that there is
            super().run()

        def build_extensions(self) -> None:
            # One at a time, because torch's checks of CUDA would stop the CPU binary as well.
            extensions = self.extensions
            for extension in extensions:
                self.extensions = [extension]
                try:
                    super().build_extensions()
                except Exception as error:
                    if not extension.optional:
                        raise
                    _report_missing(extension.name, error)
            self.extensions = extensions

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
        for name in settings.source_files(settings.CSRC):
            copy = package / settings.SHIPPED_SOURCES / name
            copy.parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(settings.CSRC / name, copy)

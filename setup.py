"""Builds the kernels against the installed torch, on its stable ABI."""

from pathlib import Path

import pybind11
from setuptools import setup
from torch.utils.cpp_extension import BuildExtension, CppExtension, include_paths

CSRC = Path("csrc")
SOURCES = [
    path
    for folder in ("cpu", "core", "binding")
    for path in sorted((CSRC / folder).glob("*.cpp"))
    if not path.name.startswith("cuda")
]
FLAGS = [
    "-std=c++17",
    "-O2",
    "-g0",
    "-ffp-contract=off",  # every fused multiply-add is explicit, so that results are repeatable
    "-fno-math-errno",
    "-fvisibility=hidden",
    "-Wall",
    "-Wextra",
    "-DTORCH_TARGET_VERSION=0x020b000000000000",
]

extension = CppExtension(
    "complexnorm._cpu",
    [str(path) for path in SOURCES],
    # torch's own copy of pybind11 refuses the stable ABI, so ours must come first.
    include_dirs=[pybind11.get_include(), str(CSRC.resolve())],
    depends=[str(path) for path in CSRC.rglob("*.h")],
    extra_compile_args=[*FLAGS, *(f"-isystem{path}" for path in include_paths())],
)
extension.libraries = ["torch_cpu"]

setup(
    package_dir={"": "python"},
    ext_modules=[extension],
    cmdclass={"build_ext": BuildExtension},
)

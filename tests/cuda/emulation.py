"""Builds the emulator, and reads its log.

`python -m tests.cuda.emulation FOLDER` makes FOLDER/complexnorm: the package, with the emulated
CUDA kernels in place of the CPU ones. With FOLDER on PYTHONPATH, any test of CPU tensors runs on
the emulator, by the same route as on a GPU.
"""

import ctypes
import functools
import os
import shlex
import subprocess
import sys
import sysconfig
from pathlib import Path
from typing import NamedTuple

import ninja
import pybind11
from torch.utils.cpp_extension import COMMON_NVCC_FLAGS, include_paths, library_paths

from complexnorm._backends import loader
from complexnorm._build import cuda_toolkit, settings, toolchain

ROOT = Path(__file__).resolve().parents[2]
EMULATOR = ROOT / "tests/cuda/emulator"
RUNTIME = [
    EMULATOR / f"{name}.cpp" for name in ("block", "fiber", "instrumentation", "launch", "memory")
]

# The fibers switch stacks, which shadow stacks and fortified jumps would take for an attack.
RUNTIME_FLAGS = ["-fcf-protection=none", "-U_FORTIFY_SOURCE"]
DEVICE_FLAGS = [
    *("-x", "c++", "-include", str(EMULATOR / "device.h")),
    "-O1",  # keeps loads as they were written, where -O2 would merge them
    "-march=native",  # for fused multiply-adds in hardware
    "-fno-strict-aliasing",
    "-fvisibility=default",  # for the kernels' names in the log
    "-fno-semantic-interposition",
    "-Wno-unknown-pragmas",
    "-Werror",
    "-D__CUDA_ARCH_LIST__=0",
    *(flag for flag in COMMON_NVCC_FLAGS if flag.startswith("-D")),
    # See emulator/instrumentation.cpp.
    "-fsanitize=thread,alignment,bounds,signed-integer-overflow,integer-divide-by-zero",
    "-fno-sanitize-recover=all",
    "--param=tsan-instrument-func-entry-exit=0",
]


def toolkit():
    return cuda_toolkit.find(toolchain.Torch.imported())


def build_library(library, sources, csrc=ROOT / "csrc", link_flags=()):
    """Compile the .cu files among `sources` for the emulator, and link them all with it."""
    headers = [
        pybind11.get_include(),
        *include_paths(),
        sysconfig.get_path("include"),
        toolkit().include,
    ]
    flags = [*settings.read_recipe(csrc, "cpu").cxx_flags, "-fPIC", f"-I{csrc}", *RUNTIME_FLAGS]
    flags += [f"-isystem{path}" for path in headers]
    folder = library.parent
    folder.mkdir(parents=True, exist_ok=True)
    with open(folder / "build.ninja", "w") as file:
        writer = ninja.Writer(file)
        compile_command = "g++ $flags -MMD -MF $out.d -c $in -o $out"
        writer.rule("compile", compile_command, depfile="$out.d", deps="gcc")
        writer.rule("link", f"g++ -shared -Wl,-Bsymbolic $in {shlex.join(link_flags)} -o $out")
        objects = []
        # The runtime comes first, so that the linker keeps its uninstrumented inline functions.
        for source in [*RUNTIME, *sources]:
            own = [*flags, *(DEVICE_FLAGS if source.suffix == ".cu" else [])]
            objects += writer.build(
                f"{source.parent.name}_{source.stem}.o",
                "compile",
                str(source),
                variables={"flags": shlex.join(own)},
            )
        writer.build(library.name, "link", objects)
    command = [Path(ninja.BIN_DIR, "ninja"), "--quiet", f"-j{toolchain.job_count()}"]
    subprocess.run(command, cwd=folder, check=True)
    return library


def build_package(folder, csrc=ROOT / "csrc"):
    cpu, cuda = (settings.read_recipe(csrc, device_type).sources for device_type in ("cpu", "cuda"))
    names = [name for name in cpu if not name.startswith("cpu/") and name != "binding/cpu.cpp"]
    names += [name for name in cuda if name.endswith(".cu")]
    sources = [EMULATOR / "binding.cpp", *(csrc / name for name in names)]
    link_flags = [*(f"-L{path}" for path in library_paths()), "-ltorch_cpu"]
    name = f"_cpu{sysconfig.get_config_var('EXT_SUFFIX')}"
    library = build_library(folder / "objects" / name, sources, csrc, link_flags)

    package = folder / "complexnorm"
    package.mkdir(exist_ok=True)
    for link in package.iterdir():
        if link.is_symlink():
            link.unlink()
    for entry in (ROOT / "python/complexnorm").iterdir():
        if entry.suffix != ".so" and entry.name != "__pycache__":
            os.symlink(entry, package / entry.name)
    os.symlink(library, package / name)


class Launch(NamedTuple):
    kernel: str
    blocks: int
    on_given_stream: int
    # Bytes, moved as whole vectors or as anything smaller.
    vector_read: int
    scalar_read: int
    vector_written: int
    scalar_written: int
    # See Traffic in emulator/memory.h.
    sectors_read: int
    threads_reading: int
    most_scalar_read: int

    @property
    def bytes(self):
        return sum(self[3:7])


@functools.cache
def _take_launches():
    function = ctypes.CDLL(loader.binary("cpu").__file__).take_launches
    function.restype = ctypes.c_char_p
    return function


def launches_of(action):
    """Run `action` on the emulator, and return its result and the launches that it made."""
    _take_launches()()
    result = action()
    rows = (line.split("\t") for line in _take_launches()().decode().splitlines())
    return result, [Launch(kernel, *map(int, numbers)) for kernel, *numbers in rows]


if __name__ == "__main__":
    build_package(Path(sys.argv[1]).resolve())

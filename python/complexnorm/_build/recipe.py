"""The sources and flags of each binary, read from csrc/manifest.json."""

import json
from pathlib import Path
from typing import NamedTuple

DEVICE_TYPES = ("cpu", "cuda")
_MANIFEST = "manifest.json"
_SUFFIXES = (".h", ".cuh", ".cpp", ".cu")

_PACKAGE = Path(__file__).resolve().parents[1]
SHIPPED_SOURCES = "_csrc"  # where an installed package keeps its copy of csrc
IN_CHECKOUT = _PACKAGE.parent.name == "python" and (_PACKAGE.parents[1] / "csrc").is_dir()
CSRC = _PACKAGE.parents[1] / "csrc" if IN_CHECKOUT else _PACKAGE / SHIPPED_SOURCES


class Recipe(NamedTuple):
    sources: list[str]  # relative to csrc
    cxx_flags: list[str]
    nvcc_flags: list[str]


def read(csrc: Path, name: str) -> Recipe:
    """Read the recipe of "cpu", of "cuda", or of the autograd unit, which has any other name."""
    manifest = json.loads((csrc / _MANIFEST).read_text(encoding="utf-8"))
    flags = manifest["flags"]
    if name not in DEVICE_TYPES:
        return Recipe(manifest["sources"]["unit"], flags["unit"], [])
    groups = ("core", f"{name}_kernels", "ops", f"{name}_ops", "python", f"{name}_module")
    sources = [
        path.relative_to(csrc).as_posix()
        for group in groups
        for pattern in manifest["sources"][group]
        for path in sorted(csrc.glob(pattern))
        if _is_source(path)
    ]
    return Recipe(sources, [*flags["cxx"], *flags["torch"]], flags["nvcc"])


def files(csrc: Path) -> list[str]:
    """Every file that a build may read, relative to csrc."""
    sources = (path.relative_to(csrc).as_posix() for path in csrc.rglob("*") if _is_source(path))
    return [_MANIFEST, *sorted(sources)]


def _is_source(path: Path) -> bool:
    return path.suffix in _SUFFIXES and not path.name.startswith(".")  # editors leave hidden files

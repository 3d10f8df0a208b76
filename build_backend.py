"""setuptools' build backend, plus the requirements that depend on the user's torch."""

import importlib
import sys
from pathlib import Path
from types import ModuleType

from setuptools.build_meta import *  # noqa: F403


def build_module(name: str) -> ModuleType:
    """Import a module of complexnorm._build without the package's __init__, which needs torch."""
    package = sys.modules.setdefault("complexnorm", ModuleType("complexnorm"))
    package.__path__ = [str(Path(__file__).resolve().parent / "python" / "complexnorm")]
    return importlib.import_module(f"complexnorm._build.{name}")


def get_requires_for_build_wheel(config_settings: object = None) -> list[str]:
    return list(build_module("requirements").missing())


get_requires_for_build_editable = get_requires_for_build_wheel

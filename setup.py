"""Builds the kernels against the installed torch. The work is in python/complexnorm/_build."""

import importlib
import sys
from pathlib import Path
from types import ModuleType

from setuptools import setup

# An empty stand-in for the package, whose __init__ needs torch and loads the binaries.
package = sys.modules["complexnorm"] = ModuleType("complexnorm")
package.__path__ = [str(Path(__file__).resolve().parent / "python" / "complexnorm")]

setup(**importlib.import_module("complexnorm._build.install").setup_arguments())

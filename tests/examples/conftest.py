"""Lets these tests import the example's modules, as running its script does."""

import sys
from pathlib import Path

sys.path.append(str(Path(__file__).parents[2] / "examples"))

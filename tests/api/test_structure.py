"""Each folder of the package imports only from those below it, in the order that the docs give."""

import ast
import importlib.util
import re
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
PACKAGE = ROOT / "python/complexnorm"


def our_imports(source, folder):
    """The package's top-level names that a file in `folder` imports, in any spelling."""
    names = []
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Import):
            names += [alias.name for alias in node.names]
        elif isinstance(node, ast.ImportFrom):
            relative = "." * node.level + (node.module or "")
            module = importlib.util.resolve_name(relative, f"complexnorm.{folder}")
            names += [f"{module}.{alias.name}" for alias in node.names]
    paths = [name.split(".") for name in names]
    return {path[:2][-1] for path in paths if path[0] == "complexnorm"}


@pytest.mark.parametrize(
    "source",
    [
        "from .._tools.sync import x",
        "from .. import _tools",
        "from complexnorm._tools import sync",
        "def f():\n    import complexnorm._tools.sync",
    ],
)
def test_every_spelling_of_an_import_is_seen(source):
    assert our_imports(source, "_core") == {"_tools"}


def test_folders_import_only_from_those_listed_below_them():
    listed = re.findall(
        r"^\| `(_\w+|compat)/` \|", (ROOT / "docs/contributing.md").read_text(), re.M
    )
    assert sorted(listed) == sorted(path.parent.name for path in PACKAGE.glob("*/__init__.py"))
    for place, folder in enumerate(listed):
        for file in (PACKAGE / folder).rglob("*.py"):
            package = ".".join(file.parent.relative_to(PACKAGE).parts)
            # A native layer words the error for another library's checkpoint.
            allowed = {*listed[place:], *["compat"] * (file.name == "native.py")}
            assert our_imports(file.read_text(), package) <= allowed, file

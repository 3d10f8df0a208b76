"""Each folder of the package imports only from those below it in FOLDERS."""

import ast
import importlib.util
from pathlib import Path

import pytest

import complexnorm as cn

ROOT = Path(__file__).parents[2]
PACKAGE = ROOT / "python/complexnorm"
FOLDERS = ["_tools", "compat", "_layers", "_dispatch", "_backends", "_core", "_build"]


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
    assert sorted(FOLDERS) == sorted(path.parent.name for path in PACKAGE.glob("*/__init__.py"))
    for place, folder in enumerate(FOLDERS):
        for file in (PACKAGE / folder).rglob("*.py"):
            package = ".".join(file.parent.relative_to(PACKAGE).parts)
            # A native layer words the error for another library's checkpoint.
            allowed = {*FOLDERS[place:]}
            allowed |= {"compat"} if file.name == "native.py" else set()
            allowed |= {"ops"} if folder == "compat" else set()  # which needs only _dispatch
            assert our_imports(file.read_text(), package) <= allowed, file


def depth(kind):
    ours = [base for base in kind.__bases__ if base.__module__.startswith("complexnorm")]
    return 1 + max(map(depth, ours), default=0)


def test_no_layer_is_more_than_four_of_our_classes_deep():
    layers = [kind for kind in vars(cn).values() if isinstance(kind, type)]
    layers += [type(cn.compat.drop_in(name, 4)) for name in ("dccrn", "frcrn")]
    assert max(map(depth, layers)) == 4

"""Each folder of the package imports only from those below it, in the order that the docs give."""

import ast
import re
from pathlib import Path

ROOT = Path(__file__).parents[2]
PACKAGE = ROOT / "python/complexnorm"


def test_folders_import_only_from_those_listed_below_them():
    listed = re.findall(r"^\| `(_\w+)/` \|", (ROOT / "docs/contributing.md").read_text(), re.M)
    assert sorted(listed) == sorted(path.parent.name for path in PACKAGE.glob("*/__init__.py"))
    for place, folder in enumerate(listed):
        for file in (PACKAGE / folder).glob("*.py"):
            for node in ast.walk(ast.parse(file.read_text())):
                if isinstance(node, ast.ImportFrom) and node.level == 2:
                    assert node.module.partition(".")[0] in listed[place + 1 :], file

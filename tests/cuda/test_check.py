"""`make check-gpu` fails when it has checked nothing, and keeps to its time limit."""

import sys
import time

import pytest

from . import check


@pytest.mark.parametrize(
    ("code", "passes"),
    [("pass", True), ("pytest.skip()", False), ("assert False", False)],
)
def test_pytest_passes_only_if_a_test_did(code, passes, tmp_path):
    (file := tmp_path / "test_one.py").write_text(f"import pytest\ndef test_one(): {code}")
    command = [sys.executable, "-m", "pytest", f"--rootdir={tmp_path}", str(file)]
    assert check.run(command, time.monotonic() + 600)[0] == passes


@pytest.mark.parametrize("sanitizer", ["true", "no-such-sanitizer"])
def test_a_sanitizer_that_starts_no_test_fails(sanitizer):
    assert not check.run([sanitizer, "pytest"], time.monotonic() + 600)[0]


def test_the_limit_also_ends_a_commands_children():
    """One that lived on would hold the output open, and this test would not end."""
    passed, output = check.run(["sh", "-c", "sleep 9999; true"], time.monotonic() + 0.2)
    assert not passed
    assert "sending signal INT" in output

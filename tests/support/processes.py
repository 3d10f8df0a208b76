"""Runs Python in a fresh process."""

import os
import subprocess
import sys
import textwrap


def run_python(code, check=True, **environment):
    result = subprocess.run(
        [sys.executable, "-c", textwrap.dedent(code)],
        env={**os.environ, **environment},
        capture_output=True,
        text=True,
        timeout=300,
    )
    assert not check or result.returncode == 0, result.stderr
    return result

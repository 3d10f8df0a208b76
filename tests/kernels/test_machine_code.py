"""What the compiler made of the CPU kernels."""

import re
import subprocess

from complexnorm._kernels import loader


def test_every_loop_body_is_inlined():
    """A body that is left as a call gives the same results, in up to twice the time."""
    command = ["nm", "--defined-only", loader.binary("cpu").__file__]
    symbols = subprocess.check_output(command, text=True).splitlines()
    of_passes = [name for name in symbols if re.search(r"3cpu(6Planes|7Columns|4Rows)I", name)]
    assert of_passes
    # In a mangled name, _ZZ opens something that is local to a function, as a lambda is.
    assert [name for name in of_passes if " _ZZ" in name] == []

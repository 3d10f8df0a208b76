"""What the compiler made of the CPU kernels. These faults change no result, only the speed."""

import re
import subprocess

import pytest

from complexnorm._backends import loader

# In mangled names, each identifier comes after its length.
LOOPS = r"11complexnorm3cpu(6Planes|7Columns|4Rows)I"
PASSES = r"(7moments|7forward|13gradient_sumsI|4sums|8backward)"


@pytest.fixture(scope="module")
def functions():
    command = ["objdump", "--disassemble", "--no-show-raw-insn", loader.binary("cpu").__file__]
    listing = subprocess.check_output(command, text=True)
    return dict(re.findall(r"^[0-9a-f]+ <(\S+)>:\n((?:.+\n)*)", listing, re.MULTILINE))


def test_every_loop_body_is_inlined(functions):
    of_loops = [name for name in functions if re.search(LOOPS, name)]
    assert of_loops
    # _ZZ opens the name of something that is local to a function, as a lambda is.
    assert [name for name in of_loops if name.startswith("_ZZ")] == []


def test_every_pass_keeps_its_prefetches(functions):
    passes = [name for name in functions if re.match(f"_ZN{LOOPS}.*{PASSES}", name)]
    assert passes
    assert [name for name in passes if not re.search(r"\t(prefetch|prfm)", functions[name])] == []

"""`--on-device` and `--emulated` go by what a test takes, whatever its id looks like."""

import subprocess
import sys
from pathlib import Path

import pytest

pytestmark = pytest.mark.slow

FILES = {
    "pytest.ini": "[pytest]\nmarkers = cpu_kernels\npythonpath = {tests}",
    "conftest.py": """
import pytest
from tests.support.selection import add_options, select
def pytest_addoption(parser): add_options(parser)
def pytest_collection_modifyitems(config, items): select(config, items)
@pytest.fixture
def reference(): pass
""",
    "test_some.py": """
import pytest
@pytest.mark.parametrize("device", ["cpu", "cuda"])
@pytest.mark.parametrize("isa", ["baseline", "avx2"])
@pytest.mark.parametrize("backend", ["kernels", "reference"])
def test_all(device, isa, backend): pass
def test_plain(reference): pass
@pytest.mark.cpu_kernels
def test_threads(): pass
def test_cuda_and_reference_in_the_name(): pass
""",
    "test_none.py": "def test_cuda(): pass",
}


@pytest.fixture
def collect(tmp_path):
    for name, text in FILES.items():
        (tmp_path / name).write_text(text.format(tests=Path(__file__).parents[2].as_posix()))

    def run(*arguments):
        command = [sys.executable, "-m", "pytest", "--collect-only", "-q", *arguments]
        result = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
        names = {line.partition("::")[2] for line in result.stdout.splitlines() if "::" in line}
        return result, names

    return run


def test_device_is_found_at_any_place_in_the_id_and_with_either_backend(collect):
    result, names = collect("--on-device=cuda", "test_some.py")
    assert result.returncode == 0
    assert names == {"test_all[kernels-baseline-cuda]", "test_all[reference-baseline-cuda]"}


def test_a_listed_file_without_such_a_test_is_an_error(collect):
    result, _ = collect("--on-device=cuda", "test_some.py", "test_none.py")
    assert result.returncode == pytest.ExitCode.USAGE_ERROR
    assert "test_none.py has no test to run on cuda" in result.stderr


def test_emulator_gets_only_what_reaches_the_cuda_kernels(collect):
    assert collect("--emulated", "test_some.py")[1] == {
        "test_all[kernels-baseline-cpu]",
        "test_all[kernels-baseline-cuda]",
        "test_cuda_and_reference_in_the_name",
    }

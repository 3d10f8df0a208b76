"""The GPU benchmark, rehearsed on the CPU. Nothing here depends on a time."""

from dataclasses import replace

import pytest

from benchmarks import gpu

pytestmark = pytest.mark.slow


@pytest.fixture(autouse=True)
def _arguments(monkeypatch):
    monkeypatch.setattr("sys.argv", ["gpu", "--device=cpu", "--cases", "medium", "huge layer"])


def test_rehearsal_gives_both_tables_and_says_that_it_is_one(capsys):
    gpu.main()
    lines = capsys.readouterr().out.splitlines()
    assert sum(line.startswith("| huge layer |") for line in lines) == 2
    assert lines[-1].startswith("A rehearsal")


def test_a_wrong_result_is_not_timed(monkeypatch):
    right = gpu.contenders.ours
    monkeypatch.setattr(gpu.contenders, "ours", lambda *a, **k: replace(right(*a, **k), gain=1.2))
    with pytest.raises(ArithmeticError):
        gpu.main()

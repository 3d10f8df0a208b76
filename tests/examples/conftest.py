import sys

import pytest


@pytest.fixture
def run_example(monkeypatch, capsys, tmp_path):
    """Runs an example's command line in this process, and gives its exit status and output."""

    def call(example, *arguments):
        words = [example.__file__, "--out", tmp_path, *arguments]
        monkeypatch.setattr(sys, "argv", list(map(str, words)))
        with pytest.raises(SystemExit) as stop:
            sys.exit(example.main())
        return stop.value.code, capsys.readouterr()

    return call

import os

import pytest

from . import scaffold


@pytest.fixture(autouse=True)
def _default_settings(monkeypatch, tmp_path):
    """No setting of the developer's counts, and no test sees or touches the user's cache."""
    for name in filter(scaffold.is_setting, list(os.environ)):
        monkeypatch.delenv(name)
    (tmp_path / "tmp").mkdir()
    monkeypatch.setenv("TORCH_EXTENSIONS_DIR", str(tmp_path / "the cache"))
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "caches"))
    monkeypatch.setenv("TMPDIR", str(tmp_path / "tmp"))
    monkeypatch.setattr("tempfile.tempdir", None)


@pytest.fixture
def stand_in(tmp_path):
    return scaffold.copy_checkout(tmp_path / "a checkout", stand_in=True)


@pytest.fixture
def compiler(tmp_path, monkeypatch):
    watched = scaffold.WatchedCompiler(tmp_path / "compiler")
    monkeypatch.setenv("CXX", str(watched.path))
    yield watched
    watched.hold.unlink(missing_ok=True)

"""Where this user's builds are kept."""

import contextlib
import getpass
import os
import stat
import tempfile
from collections.abc import Iterator
from pathlib import Path

from .toolchain import BuildError


def existing() -> Iterator[Path]:
    """The folders that may hold finished builds. They need not be writable."""
    if os.path.isdir(preferred := _preferred()):
        yield preferred
    with contextlib.suppress(OSError):
        if _is_private(fallback := _fallback()):
            yield fallback


def writable() -> Path:
    preferred = _preferred()
    with contextlib.suppress(OSError):
        preferred.mkdir(parents=True, exist_ok=True)
        if os.access(preferred, os.W_OK):
            return preferred
    with contextlib.suppress(OSError):
        fallback = _fallback()
        fallback.mkdir(mode=0o700, exist_ok=True)
        if _is_private(fallback):
            return fallback
    raise BuildError(
        f"complexnorm can write neither to {preferred} nor to a private temporary folder. Set "
        "TORCH_EXTENSIONS_DIR to a writable folder."
    )


def _preferred() -> Path:
    caches = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
    root = os.environ.get("TORCH_EXTENSIONS_DIR") or Path(caches, "torch_extensions")
    return Path(root, _folder_name()).absolute()


def _fallback() -> Path:
    return Path(tempfile.gettempdir(), _folder_name())


def _folder_name() -> str:
    # By number where there is one: a container's user often has no name.
    return f"complexnorm-{os.getuid() if hasattr(os, 'getuid') else getpass.getuser()}"


def _is_private(folder: Path) -> bool:
    """Anyone can make a folder of this name among the temporary files, and we run what is in it."""
    status = folder.lstat()
    return (
        hasattr(os, "getuid")
        and status.st_uid == os.getuid()
        and stat.S_ISDIR(status.st_mode)
        and not status.st_mode & (stat.S_IWGRP | stat.S_IWOTH)
    )

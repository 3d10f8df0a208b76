"""Statistics and the limit of the kernels' scratch memory."""

import os
from types import ModuleType

from .._build.sizes import parse_bytes

# The limit lives in the environment, where worker processes inherit it.
_VARIABLE = "COMPLEXNORM_SCRATCH_LIMIT"
_LARGEST_LIMIT = 2**63 - 1

_binary: ModuleType | None = None
_limit_of_binary: int | None = None


def attach(binary: ModuleType) -> None:
    """Take charge of a freshly loaded CPU binary. Until then, nothing can have been used."""
    global _binary, _limit_of_binary
    limit = _limit()
    binary.set_scratch_limit(-1 if limit is None else min(limit, _LARGEST_LIMIT))
    _binary, _limit_of_binary = binary, limit


def _limit() -> int | None:
    setting = os.environ.get(_VARIABLE)
    return parse_bytes(setting, _VARIABLE) if setting else None


def stats() -> dict[str, int | None]:
    """Return bytes of scratch.

    ``in_use`` and ``peak`` count all calls in this process. ``cached`` is kept between calls, and
    ``limit`` is the most that one call may hold, or None.
    """
    usage = _binary.scratch_usage() if _binary else {"in_use": 0, "peak": 0, "cached": 0}
    return {**usage, "limit": _limit_of_binary if _binary else _limit()}


def set_limit(n: int | str | None) -> None:
    """Limit the scratch of each call, here and in processes that are started from now on.

    ``n`` is a number of bytes, a string such as ``"64MB"`` or ``"1 GiB"``, or None for no limit.
    Results do not depend on the limit. A call that cannot fit even one set raises.
    """
    if n is None:
        os.environ.pop(_VARIABLE, None)
    else:
        os.environ[_VARIABLE] = str(parse_bytes(n, "the scratch limit"))
    if _binary:
        attach(_binary)


def reset_peak() -> None:
    """Start measuring ``peak`` afresh."""
    if _binary:
        _binary.reset_scratch_peak()

"""The temporary memory that the kernels use during a call."""

import os

from ._backends import loader
from ._build.settings import SCRATCH_LIMIT, parse_bytes, scratch_limit

__all__ = ["reset_peak", "set_limit", "stats"]


def stats() -> dict[str, int | None]:
    """Return bytes of scratch.

    ``in_use`` and ``peak`` count all calls in this process. ``cached`` is kept between calls, and
    ``limit`` is the most that one call may hold, or None.

    Example:
        >>> cn.scratch.stats()["in_use"]
        0
    """
    if cpu := loader.already_built("cpu"):
        return {**cpu.scratch_usage(), "limit": loader.scratch_limit}
    return {"in_use": 0, "peak": 0, "cached": 0, "limit": scratch_limit()}


def set_limit(n: int | str | None) -> None:
    """Limit the scratch of each call, here and in processes that are started from now on.

    ``n`` is a number of bytes, a string such as ``"64MB"`` or ``"1 GiB"``, or None for no limit.
    Results do not depend on the limit. A call that cannot fit even one set raises.

    Example:
        >>> cn.scratch.set_limit("64MB")
        >>> cn.scratch.stats()["limit"]
        64000000
        >>> cn.scratch.set_limit(None)
    """
    if n is None:
        os.environ.pop(SCRATCH_LIMIT, None)
    else:
        os.environ[SCRATCH_LIMIT] = str(parse_bytes(n, "the scratch limit"))
    if cpu := loader.already_built("cpu"):
        loader.apply_scratch_limit(cpu)


def reset_peak() -> None:
    """Start measuring ``peak`` afresh.

    Example:
        >>> cn.scratch.reset_peak()
        >>> cn.scratch.stats()["peak"]
        0
    """
    if cpu := loader.already_built("cpu"):
        cpu.reset_scratch_peak()

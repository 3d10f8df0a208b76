"""Sizes in bytes, as people write them."""

import re

_SIZE = re.compile(r"\s*(\d+\.?\d*|\.\d+)\s*(?:([kmgt])(i)?)?b?\s*", re.IGNORECASE)


def parse_bytes(size: object, name: str) -> int:
    """Read an int, or a string such as "4096", "64MB" (powers of 1000) or "1 GiB" (of 1024)."""
    problem = f'{name} must be a number of bytes or a size such as "64MB" or "1 GiB", got {size!r}'
    if isinstance(size, bool) or not isinstance(size, int | str):
        raise TypeError(problem)
    match = _SIZE.fullmatch(str(size))
    if match is None:
        raise ValueError(problem)
    number, prefix, binary = match.groups()
    power = "kmgt".index(prefix.lower()) + 1 if prefix else 0
    return int(float(number) * (1024 if binary else 1000) ** power)

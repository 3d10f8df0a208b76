"""The table that `convert(verbose=True)` prints."""

from collections.abc import Sequence
from typing import NamedTuple


class Row(NamedTuple):
    layer: str
    taken_for: str
    outcome: str


def table(rows: Sequence[Row]) -> str:
    lines = [Row("Layer", "Taken for", "Outcome"), *rows]
    layers, kinds = (max(len(line[column]) for line in lines) for column in range(2))
    return "\n".join(f"{a:{layers}}  {b:{kinds}}  {c}" for a, b, c in lines)

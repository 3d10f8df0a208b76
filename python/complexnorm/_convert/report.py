"""The table that `convert(verbose=True)` prints."""

from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

SWAPPED, BY_RULE, OURS, LEFT = VERDICTS = "swapped", "given a rule", "ours already", "left alone"


class Row(NamedTuple):
    layer: str
    taken_for: str
    verdict: str
    detail: str  # the reason to leave it alone, or else whether it recomputes

    def outcome(self) -> str:
        joint = ", because " if self.verdict == LEFT else "; "
        return self.verdict + (self.detail and joint + self.detail)


def table(rows: Sequence[Row]) -> str:
    lines = [("Layer", "Taken for", "Outcome"), *[(*row[:2], row.outcome()) for row in rows]]
    layers, kinds = (max(len(line[column]) for line in lines) for column in range(2))
    counts = Counter(row.verdict for row in rows)
    total = ", ".join(f"{counts[verdict]} {verdict}" for verdict in VERDICTS if counts[verdict])
    return "\n".join(
        [*[f"{a:{layers}}  {b:{kinds}}  {c}" for a, b, c in lines], f"In all: {total}"]
    )

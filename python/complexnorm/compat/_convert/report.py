"""What `convert` tells its caller: a table, and complaints."""

from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

CONVERTED, OURS, LEFT = VERDICTS = "converted", "ours already", "left alone"


class Row(NamedTuple):
    path: str
    kind: str
    verdict: str
    detail: str = ""  # the name of its rule, or the reason to leave it alone
    is_expected: bool = False  # to be converted, as it looks like a complex norm or has a rule
    has_own_rule: bool = False

    def outcome(self) -> str:
        joint = ", because " if self.verdict == LEFT else " as "
        return self.verdict + (joint + self.detail if self.detail else "")


def _grouped(rows: Sequence[Row]) -> list[Row]:
    """Merge the rows that differ only in their paths."""
    groups: dict[Row, list[str]] = {}
    for row in rows:
        groups.setdefault(row._replace(path=""), []).append(row.path)
    return [
        row._replace(path=f"{first} and {len(others)} more" if others else first)
        for row, (first, *others) in groups.items()
    ]


def _how_to_vouch(rows: Sequence[Row]) -> str:
    rules = ", ".join(dict.fromkeys(f"{row.kind}: rule" for row in rows))
    return f"To vouch for a rule of your own, pass an example and rules={{{rules}}}."


def complaints(rows: Sequence[Row], unused_rules: Sequence[type]) -> list[str]:
    found = [
        f"rules has one for {k.__name__}, but no module is of exactly that class"
        for k in unused_rules
    ]
    for row in _grouped([row for row in rows if row.verdict == LEFT and row.is_expected]):
        advice = "Your rule is not used." if row.has_own_rule else _how_to_vouch([row])
        found.append(f"{row.path} ({row.kind}) is {row.outcome()}. {advice}")
    return found


def table(rows: Sequence[Row]) -> str:
    if not rows:
        return "complexnorm.convert found no complex norm"
    cells = [
        ("Module", "Class", "Outcome"),
        *((r.path, r.kind, r.outcome()) for r in _grouped(rows)),
    ]
    paths, kinds = (max(len(line[column]) for line in cells) for column in range(2))
    lines = [f"{path:{paths}}  {kind:{kinds}}  {outcome}" for path, kind, outcome in cells]
    if left := [row for row in rows if row.verdict == LEFT]:
        lines.append(_how_to_vouch(left))
    counts = Counter(row.verdict for row in rows)
    total = ", ".join(f"{counts[verdict]} {verdict}" for verdict in VERDICTS if counts[verdict])
    return "\n".join([*lines, f"In all: {total}"])

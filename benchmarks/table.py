"""The table that a run prints."""

from collections.abc import Iterable
from typing import NamedTuple


class Row(NamedTuple):
    description: str
    result: str
    limit: str = ""
    is_within_limit: bool = True


def format_markdown(rows: Iterable[Row]) -> str:
    lines = [("measurement", "result", "limit", "")]
    lines += [(*row[:3], row.limit and ("ok" if row.is_within_limit else "EXCEEDED")) for row in rows]
    widths = [max(3, *map(len, column)) for column in zip(*lines, strict=True)]
    lines.insert(1, tuple("-" * width for width in widths))
    return "\n".join(f"| {' | '.join(map(str.ljust, line, widths, strict=True))} |" for line in lines)

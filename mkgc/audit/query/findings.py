"""The results of --verify."""

from collections import Counter
from collections.abc import Iterable, Iterator
from enum import StrEnum

from msgspec import Struct

from mkgc.audit.query.reader import MAX_LISTED


class FindingType(StrEnum):
    MISSING = "missing"
    REORDERED = "reordered"
    EDITED = "edited"
    DAMAGED = "damaged"
    TORN = "torn"
    NOT_GIVEN = "not_given"
    UNVERIFIED = "unverified"
    NO_OUTCOME = "no_outcome"
    UNFINISHED = "unfinished"
    STREAM_END = "stream_end"


BREAKS = frozenset({FindingType.MISSING, FindingType.REORDERED, FindingType.EDITED, FindingType.DAMAGED})


class LogFinding(Struct):
    """The field names are the keys of the JSON and CSV output."""

    finding: FindingType
    file: str
    line: int
    detail: str

    def __str__(self) -> str:
        return f"{self.file}:{self.line}: {self.finding}: {self.detail}"


def limit_findings(findings: Iterable[LogFinding]) -> Iterator[LogFinding]:
    """Consume `findings`, and yield the first MAX_LISTED of each type."""
    counts: Counter[FindingType] = Counter()
    for finding in findings:
        counts[finding.finding] += 1
        if counts[finding.finding] <= MAX_LISTED:
            yield finding

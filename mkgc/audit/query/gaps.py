"""Decides whether records that the input lacks were removed by retention, were not passed, or are missing."""

import math
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator
from contextlib import suppress
from datetime import datetime
from enum import StrEnum
from pathlib import Path
from typing import NamedTuple

import msgspec

from mkgc.audit.files import FILE_NAME
from mkgc.audit.query.reader import parse_record_time
from mkgc.audit.query.sources import Source
from mkgc.audit.record import FORMAT, Record


class GapCause(StrEnum):
    """Each value is a template for the range of seq numbers."""

    RETENTION = "retention removed {}"
    PRESUMED_RETENTION = "retention removed {}, or the first part of it: log_removed has no lastSeq"
    NOT_PASSED = "the input lacks {}"
    UNEXPLAINED = "{} should come before this line"


class Gap(NamedTuple):
    cause: GapCause
    start: int
    end: int

    def __str__(self) -> str:
        last = f" to {self.end - 1}" if self.end > self.start + 1 else ""
        return self.cause.format(f"seq {self.start}{last}")


class _RemovedRange(NamedTuple):
    start: int
    end: float
    """Exclusive. Only an upper bound unless `is_exact`."""
    is_exact: bool
    removal_time: float


def match_file_name(name: str) -> re.Match[str] | None:
    """Match the name that the writer gave a file, also with a suffix such as .gz."""
    return FILE_NAME.search(name.rpartition("/")[2])


def get_stream_id(stream: str) -> str:
    return stream.rpartition("/")[2]


class GapClassifier:
    def __init__(self, sources: Iterable[Source]) -> None:
        self._paths = {source.path for source in sources}
        self._complete_directories: dict[Path, bool] = {}
        self._removed_ranges: defaultdict[str, list[_RemovedRange]] = defaultdict(list)
        self.horizon = 0.0
        """Retention may have removed any record before this time, `log_removed` records included."""

    def add_removal(self, record: Record) -> None:
        if not record.file or not (match := match_file_name(record.file.name)):
            return
        file, start = record.file, int(match["seq"])
        if file.last_seq is not msgspec.UNSET:
            end: float = file.last_seq + 1
        else:
            # Records of version 0.1 have no lastSeq, but the file's size limits its record count.
            end = start + (file.size // _get_min_line_size(match["stream"]) or math.inf)
        removal_time = parse_record_time(record.time).timestamp()
        self._removed_ranges[match["stream"]].append(
            _RemovedRange(start, end, bool(file.last_seq), removal_time)
        )
        with suppress(ValueError):
            last_time = datetime.fromisoformat(file.last_time or match[0].split("-")[1])
            self.horizon = max(self.horizon, last_time.timestamp())

    def is_directory_complete(self, source: Source) -> bool:
        """Return whether `source` is one of the writer's files, and the input has all others beside it."""
        if not source.path or not match_file_name(source.name):
            return False
        directory = source.path.parent
        if directory not in self._complete_directories:
            log_paths = {path for path in directory.glob("mkgc-*") if match_file_name(path.name)}
            self._complete_directories[directory] = bool(log_paths) and log_paths <= self._paths
        return self._complete_directories[directory]

    def classify_gap(self, stream: str, start: int, end: int, *, is_expected: bool) -> Iterator[Gap]:
        """Classify the absent records from seq `start` up to, but excluding, `end`.

        `is_expected` says whether they are missing if no `log_removed` record refers to any of them.
        """
        ranges = sorted(
            item for item in self._removed_ranges[get_stream_id(stream)] if start <= item.start < end
        )
        if not ranges:
            yield Gap(GapCause.UNEXPLAINED if is_expected else GapCause.NOT_PASSED, start, end)
            return
        if start < ranges[0].start:
            # Retention removes the oldest file first, and in time also the file that recorded that.
            is_explained = start == 1 or self.horizon > ranges[0].removal_time
            yield Gap(GapCause.NOT_PASSED if is_explained else GapCause.UNEXPLAINED, start, ranges[0].start)
        start, is_exact = ranges[0].start, True
        for item, next_start in zip(ranges, [*(item.start for item in ranges[1:]), end], strict=True):
            is_exact &= item.is_exact
            if item.end < next_start or next_start == end:
                removed_end = int(min(item.end, end))
                yield Gap(GapCause.RETENTION if is_exact else GapCause.PRESUMED_RETENTION, start, removed_end)
                if removed_end < next_start:
                    # A replica that shares the directory may have recorded it in a file that is now removed.
                    cause = GapCause.NOT_PASSED if item.removal_time < self.horizon else GapCause.UNEXPLAINED
                    yield Gap(cause, removed_end, next_start)
                start, is_exact = next_start, True


def _get_min_line_size(stream_id: str) -> int:
    record = Record(
        audit=FORMAT, time="2000-01-01T00:00:00.000Z", stream=stream_id, seq=1, prev="0" * 64, event=""
    )
    return len(msgspec.json.encode(record))

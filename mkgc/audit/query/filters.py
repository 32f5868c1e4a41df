"""The record filters."""

import math
import re
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from datetime import UTC, date, datetime

from mkgc.audit.names import matches_name
from mkgc.audit.query.extractor import has_complete_documents
from mkgc.audit.query.reader import HEADER_DECODER, Batch, RecordReader, decode_projections
from mkgc.audit.query.scanner import Scanner, Segment
from mkgc.audit.query.sources import align_to_lines
from mkgc.audit.record import Record
from mkgc.errors import MkgcError, SettingsError
from mkgc.units import parse_duration

DAY = 86400
_OBJECT_NAME = re.compile(r"[\w.-]+", re.ASCII)

type WorkloadKey = tuple[str, str]
"""A namespace and a Workload name."""


def parse_time(flag: str, text: str, now: float, *, end_of_day: bool = False) -> float:
    with suppress(ValueError):
        return now - parse_duration(text)
    with suppress(ValueError):
        start = _parse_date(text)
        return math.nextafter(start + DAY, 0) if end_of_day else start
    with suppress(ValueError):
        time = datetime.fromisoformat(text.upper())
        return time.replace(tzinfo=time.tzinfo or UTC).timestamp()
    raise SettingsError(
        f'{flag}: "{text}" is not a time. Pass an age such as 2h or 7d, a date such as 2027-01-04, '
        "or a time such as 2027-01-04T10:15:00Z."
    )


def _parse_date(text: str) -> float:
    return datetime.combine(date.fromisoformat(text), datetime.min.time(), UTC).timestamp()


def get_workload_name(record: Record) -> str | None:
    if record.workload:
        return record.workload.name
    return record.object.name if record.object and record.object.kind == "Workload" else None


@dataclass
class RecordFilter:
    """A record must match every filter that is set, by any of that filter's values."""

    jobs: frozenset[str] = frozenset()
    workloads: frozenset[str] = frozenset()
    namespaces: frozenset[str] = frozenset()
    clusters: frozenset[str] = frozenset()
    reasons: frozenset[str] = frozenset()
    events: frozenset[str] = frozenset()
    since: float = -math.inf
    until: float = math.inf
    _job_workloads: set[WorkloadKey] = field(default_factory=set, init=False)

    def __post_init__(self) -> None:
        self._job_names = {job.rpartition("/")[2] for job in self.jobs}

    def may_match_day(self, day: str) -> bool:
        """Return whether the UTC date `day` overlaps --since and --until."""
        with suppress(ValueError):
            return self.since - DAY < _parse_date(day) <= self.until
        return True

    def resolve_jobs(self, scanner: Scanner) -> dict[int, int]:
        """Find the Workloads of `jobs`. Return the record count of each segment that a scan can skip.

        This is a separate pass, because a record that names only the Workload can precede one that names
        the job.
        """
        if not self.jobs:
            return {}
        segments = {
            index: segment for index, segment in enumerate(scanner.segments) if segment.source.is_file
        }
        record_counts = {}
        results = scanner.map(self._search_segment, segments.values())
        for index, (record_count, workloads) in zip(segments, results, strict=True):
            self._job_workloads |= workloads
            if record_count:
                record_counts[index] = record_count
        # Kueue derives a Workload's name from its job's, but a prebuilt Workload can have any name.
        names_contain_job = all(
            any(job in name for job in self._job_names) for _, name in self._job_workloads
        )
        return record_counts if names_contain_job else {}

    def apply(self, batches: Iterable[Batch]) -> Iterator[Batch]:
        predicates: list[tuple[object, Callable[[Record], object]]] = [
            (self.jobs, self._matches_job),
            (self.clusters, lambda record: record.cluster in self.clusters),
            (self.reasons, lambda record: record.reason in self.reasons),
            (self.events, lambda record: record.event in self.events),
            (self.namespaces, lambda record: record.object and record.object.namespace in self.namespaces),
            (self.workloads, self._matches_workload),
        ]
        for batch in batches:
            for values, predicate in predicates:
                if values:
                    batch = batch.select(list(map(predicate, batch.records)))
            if (self.since, self.until) != (-math.inf, math.inf):
                batch = batch.select([self.since <= time.timestamp() <= self.until for time in batch.times])
            yield batch

    def _search_segment(self, segment: Segment) -> tuple[int | None, set[WorkloadKey]]:
        """Return the record count, if all are valid and none contains a job's name, and the Workloads."""
        # JSON may escape a character that no Kubernetes name has. The empty pattern matches any bytes.
        patterns = [name.encode() if _OBJECT_NAME.fullmatch(name) else b"" for name in self._job_names]
        record_count = 0 if segment.byte_range else None

        def select_chunks() -> Iterator[bytes]:
            nonlocal record_count
            for chunk in (
                segment.read_chunks() if segment.byte_range else align_to_lines(segment.read_chunks())
            ):
                # For short patterns, rfind is a quarter faster than `in`.
                found_patterns = [pattern for pattern in patterns if chunk.rfind(pattern) >= 0]
                if (
                    record_count is not None
                    and not found_patterns
                    and (headers := decode_projections(chunk, HEADER_DECODER))
                ):
                    record_count += len(headers)
                    continue
                record_count = None
                # The name must end a string: with a quote, or with an escaped quote in a nested record.
                if not has_complete_documents(chunk) or any(
                    pattern + end in chunk for pattern in found_patterns for end in (b'"', b"\\")
                ):
                    yield chunk

        # The main pass raises the same error, with the correct line number.
        with suppress(MkgcError):
            for batch in RecordReader(segment.source.name).read_batches(select_chunks()):
                for record in batch.records:
                    self._matches_job(record)
            return record_count, self._job_workloads
        return None, self._job_workloads

    def _matches_workload(self, record: Record) -> bool:
        target = record.object
        return target is not None and matches_name(
            self.workloads, target.namespace, get_workload_name(record)
        )

    def _matches_job(self, record: Record) -> bool:
        """Also remembers the Workload of a record that names one of `jobs`."""
        target, workload, names = record.object, record.workload, self._job_names
        if target is None:
            return False
        if (
            target.namespace,
            workload.name if workload else get_workload_name(record),
        ) in self._job_workloads:
            return True
        job = workload.job if workload else None
        if job not in names and target.name not in names:
            return False
        if not matches_name(self.jobs, target.namespace, job) and (
            target.kind == "Workload" or not matches_name(self.jobs, target.namespace, target.name)
        ):
            return False
        if workload:
            self._job_workloads.add((target.namespace, workload.name))
        return True

"""The part of a record that the summary needs."""

from collections.abc import Iterable
from datetime import datetime
from functools import lru_cache

import msgspec
from msgspec import Raw, Struct

from mkgc.audit.query.reader import Batch, RecordHeader, decode_projections
from mkgc.audit.query.scanner import Segment
from mkgc.audit.record import Event

REMAINING_EVENTS = (Event.TERMINATING, Event.STUCK, Event.FAILED, Event.HELD)
"""The events after which the mirror still exists."""
_COUNTED_EVENTS = frozenset({Event.DELETED, Event.ABSENT, Event.WOULD_DELETE, *REMAINING_EVENTS})


class MirrorEvent(Struct, array_like=True, gc=False):
    time: datetime
    event: str
    uid: str
    is_workload: bool
    namespace: str
    workload: str
    workload_uid: str | None
    local_queue: str | None
    cluster: str | None
    reason: str | None
    garbage_since: datetime | None
    requests: bytes
    """JSON text. Empty unless the mirror was admitted."""


class _ObjectFields(Struct, gc=False):
    kind: str
    namespace: str
    name: str
    uid: str


class _WorkloadFields(Struct, rename="camel", gc=False):
    name: str
    uid: str | None = None
    local_queue: str | None = None


class _RecordFields(RecordHeader, rename="camel", gc=False):
    """A projection of Record, which decodes a third faster."""

    reason: str | None = None
    cluster: str | None = None
    object: _ObjectFields | None = None
    workload: _WorkloadFields | None = None
    garbage_since: str | None = None
    admitted: bool | None = None
    requests: Raw = Raw()


_DECODER = msgspec.json.Decoder(_RecordFields)


def read_segment_events(segment: Segment) -> tuple[list[MirrorEvent], int]:
    """Return the events and the record count, or a count of 0 if `segment` has anything but valid records."""
    events, record_count = [], 0
    for chunk in segment.read_chunks():
        if not (records := decode_projections(chunk, _DECODER)):
            return [], 0
        events += _create_events(records)
        record_count += len(records)
    return events, record_count


def read_batch_events(batches: Iterable[Batch]) -> list[MirrorEvent]:
    return _create_events(
        _DECODER.decode(line)
        for batch in batches
        for record, line in zip(batch.records, batch.lines, strict=True)
        if record.event in _COUNTED_EVENTS
    )


def _create_events(records: Iterable[_RecordFields]) -> list[MirrorEvent]:
    return [
        MirrorEvent(
            record.time,
            record.event,
            target.uid,
            is_workload := target.kind == "Workload",
            target.namespace,
            workload.name if (workload := record.workload) else target.name if is_workload else target.uid,
            workload.uid if workload else None,
            workload.local_queue if workload else None,
            record.cluster,
            record.reason,
            _parse_garbage_since(record.garbage_since),
            bytes(record.requests) if record.admitted else b"",
        )
        for record in records
        if record.event in _COUNTED_EVENTS and (target := record.object)
    ]


@lru_cache(maxsize=64)
def _parse_garbage_since(text: str | None) -> datetime | None:
    try:
        time = datetime.fromisoformat(text or "")
    except ValueError:
        return None
    return time if time.tzinfo and 1970 < time.year < 9999 else None

"""Each record once, in time order, however the inputs overlap."""

from collections.abc import Callable, Iterable, Iterator
from datetime import datetime
from typing import Any

from mkgc.audit.query.reader import Batch, decode_record
from mkgc.audit.query.sorter import ExternalSorter
from mkgc.audit.record import Record

MAX_REMEMBERED_REJECTIONS = 100_000

type RecordRow = tuple[float, str, int, str, Any]
"""Time, stream, seq, rejection ID and payload. The payload is the JSON text, or a rendering of the record."""


def create_rows(batches: Iterable[Batch], render: Callable[[Record], Any] | None = None) -> list[RecordRow]:
    return [
        (time, record.stream, record.seq, record.rejection_id or "", payload)
        for batch in batches
        for time, record, payload in zip(
            map(datetime.timestamp, batch.times),
            batch.records,
            map(render, batch.records) if render else map(bytes.strip, batch.lines),
            strict=True,
        )
    ]


class RecordOrder:
    def __init__(self, *, keep_repeated_rejections: bool = False) -> None:
        """A restarted process records each rejection again. By default, only the first record is kept."""
        self.record_count = 0
        self._keep_repeated_rejections = keep_repeated_rejections
        self._rejection_ids: set[str] = set()
        self._older_rejection_ids: set[str] = set()

    def sort_rows(self, row_groups: Iterable[list[RecordRow]]) -> Iterator[Any]:
        """Yield the payloads. All of `row_groups` is consumed before the first is yielded."""
        with ExternalSorter[RecordRow]() as sorter:
            for rows in row_groups:
                sorter.add_rows(rows, len(rows) * 700)
            current_key, payloads = None, []
            for time, stream, seq, rejection_id, payload in sorter:
                if current_key != (seq, time, stream):
                    current_key, payloads = (seq, time, stream), [payload]
                    if rejection_id and not self._keep_repeated_rejections and self._is_repeat(rejection_id):
                        continue
                elif any(_is_same_record(payload, other) for other in payloads):
                    continue
                else:
                    # An edited copy is shown beside the original.
                    payloads.append(payload)
                self.record_count += 1
                yield payload

    def _is_repeat(self, rejection_id: str) -> bool:
        is_repeat = rejection_id in self._rejection_ids or rejection_id in self._older_rejection_ids
        if len(self._rejection_ids) >= MAX_REMEMBERED_REJECTIONS:
            self._older_rejection_ids, self._rejection_ids = self._rejection_ids, set()
        self._rejection_ids.add(rejection_id)
        return is_repeat


def _is_same_record(payload: Any, other: Any) -> bool:
    """JSON texts are compared by value, because a log store may change spacing and key order."""
    return bool(
        payload == other or (isinstance(payload, bytes) and decode_record(payload) == decode_record(other))
    )

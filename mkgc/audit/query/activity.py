"""For the report: the most recently active Workloads, and the problems that no later record resolves."""

import heapq
from array import array
from collections.abc import Iterable
from operator import attrgetter
from typing import NamedTuple

from msgspec import Struct

from mkgc.audit.query.filters import WorkloadKey, get_workload_name
from mkgc.audit.query.reader import Batch
from mkgc.audit.query.scanner import Scanner, get_segment_index
from mkgc.audit.query.sorter import PackedRows, Shuffle
from mkgc.audit.record import Event, Record

NO_WORKLOAD = ("", "")
"""The key of the records about mkgc itself and about workers."""
_PROBLEMS = frozenset(
    {
        Event.FAILED,
        Event.STUCK,
        Event.HELD,
        Event.ANOMALY,
        Event.QUOTA_STRANDED,
        Event.QUOTA_FAILED,
        Event.WORKER_DOWN,
    }
)
_DELETIONS = frozenset({Event.DELETED, Event.ABSENT})
_STATE_EVENTS = (
    _PROBLEMS
    | _DELETIONS
    | {
        Event.SPARED,
        Event.TERMINATING,
        Event.QUOTA_RELEASED,
        Event.QUOTA_UNCHANGED,
        Event.WORKER_UP,
        Event.WORKER_REMOVED,
    }
)


class StateChange(Struct, array_like=True, order=True, gc=False):
    time: float
    seq: int
    event: str
    subject: str
    """The object's UID, or the worker's name."""
    anomaly: str
    line: bytes
    """Empty unless the event is a problem."""


class WorkloadActivity(Struct, array_like=True, gc=False):
    key: WorkloadKey
    first_time: float
    last_time: float
    changes: list[StateChange]


class ActivityInput(NamedTuple):
    rows: PackedRows
    segment_index: int
    key_hashes: array[int]


class ActivitySummary(Struct):
    workload_count: int = 0
    problem_count: int = 0
    times: list[float] = []
    """The first and the last record time, if there is a record."""
    newest_workloads: list[tuple[float, WorkloadKey]] = []
    newest_problems: list[StateChange] = []

    def merge(self, other: ActivitySummary, limit: int) -> None:
        self.workload_count += other.workload_count
        self.problem_count += other.problem_count
        if times := self.times + other.times:
            self.times = [min(times), max(times)]
        self.newest_workloads = heapq.nlargest(limit, self.newest_workloads + other.newest_workloads)
        self.newest_problems = heapq.nlargest(limit, self.newest_problems + other.newest_problems)


def get_workload_key(record: Record) -> WorkloadKey:
    if not record.object:
        return NO_WORKLOAD
    return (record.object.namespace, get_workload_name(record) or record.object.name)


class ActivityTracker(Shuffle[WorkloadActivity]):
    def __init__(self, scanner: Scanner, limit: int) -> None:
        """The summary lists at most `limit` Workloads and `limit` problems."""
        super().__init__(WorkloadActivity)
        self._scanner = scanner
        self._limit = limit
        self._key_hashes: list[tuple[int, array[int]]] = []

    def pack_batches(self, batches: Iterable[Batch]) -> ActivityInput:
        activities: dict[WorkloadKey, WorkloadActivity] = {}
        segment_index = 0
        for batch in filter(lambda batch: batch.records, batches):
            segment_index = get_segment_index(batch.positions[0])
            for record, record_time, line in zip(batch.records, batch.times, batch.lines, strict=True):
                key, time, event = get_workload_key(record), record_time.timestamp(), record.event
                if not (activity := activities.get(key)):
                    activity = activities[key] = WorkloadActivity(key, time, time, [])
                elif time > activity.last_time:
                    activity.last_time = time
                elif time < activity.first_time:
                    activity.first_time = time
                if event in _STATE_EVENTS:
                    subject = record.object.uid if record.object else record.cluster or ""
                    text = line if event in _PROBLEMS else b""
                    activity.changes.append(
                        StateChange(time, record.seq, event, subject, record.anomaly or "", text)
                    )
        partition_count = self._scanner.partition_count
        key_hashes = array("q", map(hash, activities))
        rows = self.pack_rows([value % partition_count for value in key_hashes], activities.values())
        return ActivityInput(rows, segment_index, key_hashes)

    def add_input(self, activity_input: ActivityInput) -> None:
        self.add_packed_rows(activity_input.rows)
        self._key_hashes.append((activity_input.segment_index, activity_input.key_hashes))

    def find_segments(self, keys: Iterable[WorkloadKey]) -> set[int]:
        """Return the indexes of the segments that may have a record of one of `keys`."""
        hashes = set(map(hash, keys))
        return {index for index, key_hashes in self._key_hashes if not hashes.isdisjoint(key_hashes)}

    def summarize(self) -> ActivitySummary:
        summary = ActivitySummary()
        for part in self._scanner.map(self._summarize_partition, self.iterate_partitions()):
            summary.merge(part, self._limit)
        return summary

    def _summarize_partition(self, partition: PackedRows) -> ActivitySummary:
        rows = self.unpack_rows(partition)
        activities: dict[WorkloadKey, WorkloadActivity] = {}
        for row in rows:
            if (activity := activities.setdefault(row.key, row)) is not row:
                activity.last_time = max(activity.last_time, row.last_time)
                activity.changes += row.changes
        problems = [
            problem for activity in activities.values() for problem in _find_problems(activity.changes)
        ]
        workloads = [(activity.last_time, key) for key, activity in activities.items() if key != NO_WORKLOAD]
        times = [min(map(attrgetter("first_time"), rows)), max(map(attrgetter("last_time"), rows))]
        summary = ActivitySummary()
        summary.merge(ActivitySummary(len(workloads), len(problems), times, workloads, problems), self._limit)
        return summary


def _find_problems(changes: list[StateChange]) -> list[StateChange]:
    """Return the unresolved problems among the state changes of one Workload."""
    if not any(change.line for change in changes):
        return []
    deleted_uids = {change.subject for change in changes if change.event in _DELETIONS}
    states: dict[str, StateChange] = {}
    anomalies: dict[tuple[str, str], StateChange] = {}
    for change in sorted(changes):
        if change.event == Event.ANOMALY:
            anomalies[change.subject, change.anomaly] = change
        else:
            states[change.subject] = change
            if change.event in _DELETIONS or change.event == Event.QUOTA_RELEASED:
                anomalies.clear()
    latest_changes = [*states.values(), *anomalies.values()]
    return [change for change in latest_changes if change.line and change.subject not in deleted_uids]

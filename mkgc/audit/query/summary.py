"""--summary: what was deleted, how soon, and what the garbage cost."""

import math
from array import array
from bisect import bisect_left, bisect_right
from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Iterable, Mapping
from contextlib import suppress
from datetime import UTC, timedelta
from decimal import Decimal
from functools import lru_cache, partial
from operator import attrgetter
from typing import Any

import msgspec
from msgspec import Struct, field

from mkgc.audit.query.mirror_events import MirrorEvent, read_batch_events, read_segment_events
from mkgc.audit.query.reader import Batch
from mkgc.audit.query.runs import (
    JobRun,
    drop_enforced_runs,
    drop_unfinished_runs,
    fill_workload_uids,
    find_runs,
)
from mkgc.audit.query.scanner import Scanner, Segment
from mkgc.audit.query.sorter import PackedRows, Shuffle
from mkgc.audit.record import Event
from mkgc.units import format_age, is_gpu, parse_quantity

_MILLISECOND = timedelta(milliseconds=1)

type Grouping = Callable[[MirrorEvent], Hashable]
GROUPINGS: dict[str, Grouping] = {
    "cluster": lambda event: event.cluster or "-",
    "namespace": attrgetter("namespace"),
    "queue": lambda event: f"{event.namespace}/{event.local_queue}" if event.local_queue else "-",
    "reason": lambda event: event.reason or "-",
    "day": lambda event: event.time.astimezone(UTC).date().isoformat(),
}


class ResourceUsage(Struct):
    cpus: float = 0
    gpus: float = 0
    cpu_hours: float = 0
    gpu_hours: float = 0

    def add_runs(self, runs: list[JobRun]) -> None:
        durations_by_requests: defaultdict[bytes, list[timedelta]] = defaultdict(list)
        for run in runs:
            since = run.first_event.garbage_since or run.end_time
            durations_by_requests[run.first_event.requests].append(run.end_time - min(since, run.end_time))
        for requests, durations in durations_by_requests.items():
            cpus, gpus = _count_requests(requests)
            hours = sum(map(timedelta.total_seconds, durations)) / 3600
            self.merge(
                ResourceUsage(cpus * len(durations), gpus * len(durations), cpus * hours, gpus * hours)
            )

    def merge(self, other: ResourceUsage) -> None:
        self.cpus += other.cpus
        self.gpus += other.gpus
        self.cpu_hours += other.cpu_hours
        self.gpu_hours += other.gpu_hours

    def format_cells(self) -> dict[str, str]:
        return {
            "CPUs": f"{_round_amount(self.cpus):,}",
            "GPUs": f"{_round_amount(self.gpus):,}",
            "CPU-hours": _format_hours(self.cpu_hours),
            "GPU-hours": _format_hours(self.gpu_hours),
        }


class Totals(Struct):
    workload_count: int = 0
    mirror_counts: Counter[str] = field(default_factory=Counter)
    latencies: list[array[int]] = []
    """Sorted arrays of the milliseconds from `garbageSince` to `deleted`."""
    freed: ResourceUsage = field(default_factory=ResourceUsage)
    would_free: ResourceUsage = field(default_factory=ResourceUsage)

    def merge(self, other: Totals) -> None:
        self.workload_count += other.workload_count
        self.mirror_counts.update(other.mirror_counts)
        self.latencies += other.latencies
        self.freed.merge(other.freed)
        self.would_free.merge(other.would_free)

    def get_percentile(self, percent: int) -> float | None:
        """Return the latency in seconds, by nearest rank."""
        if not self.latencies:
            return None
        rank = math.ceil(sum(map(len, self.latencies)) * percent / 100)
        candidates = range(max(values[-1] for values in self.latencies) + 1)
        return bisect_left(candidates, rank, key=self._count_latencies_up_to) / 1000

    def _count_latencies_up_to(self, limit: int) -> int:
        return sum(bisect_right(values, limit) for values in self.latencies)

    def to_dict(self) -> dict[str, float | None]:
        amounts = {
            "cpusFreed": self.freed.cpus,
            "gpusFreed": self.freed.gpus,
            "cpuHours": self.freed.cpu_hours,
            "gpuHours": self.freed.gpu_hours,
            "wouldFreeCpus": self.would_free.cpus,
            "wouldFreeGpus": self.would_free.gpus,
            "wouldFreeCpuHours": self.would_free.cpu_hours,
            "wouldFreeGpuHours": self.would_free.gpu_hours,
        }
        return {
            "workloads": self.workload_count,
            **{
                column: self.mirror_counts[column]
                for column in ("collected", "failures", "holds", "wouldDelete")
            },
            "medianSeconds": self.get_percentile(50),
            "p99Seconds": self.get_percentile(99),
            **{key: _round_amount(amount) for key, amount in amounts.items()},
        }


class Summary(Struct):
    total: Totals = field(default_factory=Totals)
    groups: dict[str, dict[Any, Totals]] = {}
    """By grouping name, then by key."""

    @property
    def has_dry_run(self) -> bool:
        return self.total.mirror_counts["wouldDelete"] > 0

    def format_cells(self, totals: Totals) -> dict[str, str]:
        """Return the figures of `totals` as text, by heading."""
        counts = totals.mirror_counts
        return {
            "Workloads": f"{totals.workload_count:,}",
            "Collected": f"{counts['collected']:,}",
            **({"Dry run": f"{counts['wouldDelete']:,}"} if self.has_dry_run else {}),
            "Failures": f"{counts['failures']:,}",
            "Holds": f"{counts['holds']:,}",
            "Median": _format_latency(totals.get_percentile(50)),
            "p99": _format_latency(totals.get_percentile(99)),
            **totals.freed.format_cells(),
        }

    def format_dry_run_cells(self, totals: Totals) -> dict[str, str]:
        return {"Mirrors": f"{totals.mirror_counts['wouldDelete']:,}", **totals.would_free.format_cells()}


class Summarizer(Shuffle[MirrorEvent]):
    """Accepts records in any order and any number of times. Partitions them by Workload name."""

    def __init__(self, scanner: Scanner) -> None:
        super().__init__(MirrorEvent)
        self._scanner = scanner

    def add_plain_segments(self) -> dict[int, int]:
        """Add every segment that contains only valid records. Return the record counts of those, by index."""

        def pack_segment(segment: Segment) -> tuple[PackedRows, int]:
            events, record_count = read_segment_events(segment) if segment.byte_range else ([], 0)
            return self._pack_events(events), record_count

        record_counts = {}
        for index, (packed_rows, record_count) in enumerate(
            self._scanner.map(pack_segment, self._scanner.segments)
        ):
            if record_count:
                self.add_packed_rows(packed_rows)
                record_counts[index] = record_count
        return record_counts

    def pack_batches(self, batches: Iterable[Batch]) -> PackedRows:
        return self._pack_events(read_batch_events(batches))

    def _pack_events(self, events: list[MirrorEvent]) -> PackedRows:
        partition_count = self._scanner.partition_count
        return self.pack_rows([hash(event.workload) % partition_count for event in events], events)

    def summarize(self, groupings: Mapping[str, Grouping]) -> Summary:
        total = Totals()
        groups: dict[str, dict[Any, Totals]] = {name: defaultdict(Totals) for name in groupings}
        summarize_partition = partial(self._summarize_partition, groupings)
        for summary in self._scanner.map(summarize_partition, self.iterate_partitions()):
            total.merge(summary.total)
            for name, group in summary.groups.items():
                for key, totals in group.items():
                    groups[name][key].merge(totals)
        return Summary(total, {name: dict(sorted(group.items())) for name, group in groups.items()})

    def _summarize_partition(self, groupings: Mapping[str, Grouping], partition: PackedRows) -> Summary:
        events = sorted(self.unpack_rows(partition), key=attrgetter("time"))
        fill_workload_uids(events)
        events_by_type = _group_by(attrgetter("event"), events)
        columns = {
            "collected": _keep_first_per_mirror(events_by_type[Event.DELETED]),
            "failures": _keep_first_per_mirror(events_by_type[Event.FAILED] + events_by_type[Event.STUCK]),
            "holds": _keep_first_per_mirror(events_by_type[Event.HELD]),
            "wouldDelete": _merge_dry_runs(events_by_type[Event.WOULD_DELETE]),
        }
        deleted_runs = find_runs(columns["collected"])
        freed_runs = drop_unfinished_runs(deleted_runs, events_by_type)
        dry_runs = drop_enforced_runs(find_runs(columns["wouldDelete"]), deleted_runs)

        def aggregate_by(grouping: Grouping | None) -> dict[Any, Totals]:
            group: dict[Any, Totals] = defaultdict(Totals)
            for column, column_events in columns.items():
                for key, members in _group_by(grouping, column_events).items():
                    group[key].mirror_counts[column] = len(members)
                    if column == "collected":
                        group[key].workload_count = len(set(map(attrgetter("workload_uid"), members)))
                        group[key].latencies = _get_latencies(members)
            get_run_key = (lambda run: grouping(run.first_event)) if grouping else None
            for key, runs in _group_by(get_run_key, freed_runs).items():
                group[key].freed.add_runs(runs)
            for key, runs in _group_by(get_run_key, dry_runs).items():
                group[key].would_free.add_runs(runs)
            return group

        groups = {name: aggregate_by(grouping) for name, grouping in groupings.items()}
        # Any grouping adds up to the total, except that a Workload can be in several groups.
        total = Totals()
        for totals in (next(iter(groups.values())) if groups else aggregate_by(None)).values():
            total.merge(totals)
        total.workload_count = len(set(map(attrgetter("workload_uid"), columns["collected"])))
        return Summary(total, groups)


def _group_by[T](get_key: Callable[[T], Hashable] | None, items: list[T]) -> defaultdict[Any, list[T]]:
    if get_key is None:
        return defaultdict(list, {None: items})
    groups = defaultdict(list)
    for key, item in zip(map(get_key, items), items, strict=True):
        groups[key].append(item)
    return groups


def _keep_first_per_mirror(events: list[MirrorEvent]) -> list[MirrorEvent]:
    return sorted({event.uid: event for event in reversed(events)}.values(), key=attrgetter("time"))


def _merge_dry_runs(events: list[MirrorEvent]) -> list[MirrorEvent]:
    """Return the first event of each mirror, extended to the last time at which a dry run found it."""
    first_events: dict[str, MirrorEvent] = {}
    for event in events:
        first_events.setdefault(event.uid, event).time = event.time
    return list(first_events.values())


def _get_latencies(events: list[MirrorEvent]) -> list[array[int]]:
    values = [(event.time - event.garbage_since) // _MILLISECOND for event in events if event.garbage_since]
    values.sort()
    # Clock skew can put garbageSince after the deletion.
    negative_count = bisect_left(values, 0)
    values[:negative_count] = [0] * negative_count
    return [array("q", values)] if values else []


@lru_cache(maxsize=4096)
def count_cpus_and_gpus(requests: tuple[tuple[str, str], ...]) -> tuple[Decimal, Decimal]:
    cpus = gpus = Decimal(0)
    for resource, quantity in requests:
        with suppress(ValueError):
            if resource == "cpu":
                cpus += parse_quantity(quantity)
            elif is_gpu(resource):
                gpus += parse_quantity(quantity)
    return cpus, gpus


@lru_cache(maxsize=4096)
def _count_requests(requests: bytes) -> tuple[float, float]:
    try:
        cpus, gpus = count_cpus_and_gpus(tuple(msgspec.json.decode(requests, type=dict[str, str]).items()))
    except ValueError:
        return 0, 0
    return float(cpus), float(gpus)


def _round_amount(amount: float) -> float:
    amount = round(amount, 6)
    return int(amount) if amount == int(amount) else amount


def _format_hours(hours: float) -> str:
    if 0 < hours < 0.05:
        return "<0.1"
    return f"{hours:,.1f}" if 0 < hours < 100 else f"{hours:,.0f}"


def _format_latency(seconds: float | None) -> str:
    if seconds is None:
        return "-"
    if seconds < 1:
        return f"{seconds * 1000:.0f}ms"
    return f"{seconds:.1f}s" if seconds < 120 else format_age(seconds)

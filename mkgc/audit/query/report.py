"""-o html: a self-contained report."""

import base64
import hashlib
import time
from collections import defaultdict, deque
from collections.abc import Iterator
from dataclasses import dataclass, field
from datetime import UTC
from importlib.resources import files
from typing import Any

import jinja2

from mkgc import __version__
from mkgc.audit.query.activity import NO_WORKLOAD, ActivityTracker, get_workload_key
from mkgc.audit.query.chart import BarChart
from mkgc.audit.query.describe import format_detail, format_object
from mkgc.audit.query.filters import RecordFilter, WorkloadKey
from mkgc.audit.query.findings import BREAKS, FindingType, LogFinding, limit_findings
from mkgc.audit.query.order import RecordOrder, RecordRow, create_rows
from mkgc.audit.query.reader import Batch, decode_record, parse_record_time
from mkgc.audit.query.scanner import Scanner
from mkgc.audit.query.summary import GROUPINGS, Summarizer, Totals
from mkgc.audit.query.verify import Verifier
from mkgc.audit.record import Event, Record
from mkgc.text import escape_control_characters, pluralize, truncate

MAX_WORKLOADS = 1000
MAX_TIMELINE_RECORDS = 50
MAX_GROUPS = 50
MAX_TEXT_BYTES = 1000
_OUTCOMES = frozenset({Event.DELETED, Event.TERMINATING, Event.SPARED, Event.WOULD_DELETE})


@dataclass
class Timeline:
    """The records of one job. It has several Workloads if it was re-created, resized or replicated."""

    records: deque[Record] = field(default_factory=lambda: deque(maxlen=MAX_TIMELINE_RECORDS))
    record_count: int = 0
    name: str = ""
    problem: str = ""

    @property
    def status(self) -> str:
        """The event of an unresolved problem, or else the latest outcome, or else the latest event."""
        events = [record.event for record in reversed(self.records)]
        return self.problem or next((event for event in events if event in _OUTCOMES), events[0])

    @property
    def search_terms(self) -> str:
        """Text that the search matches although the timeline does not show it."""
        terms = {get_workload_key(record)[1] for record in self.records}
        return " ".join(sorted(terms | {record.object.uid for record in self.records if record.object}))


class HtmlReport:
    def __init__(self, scanner: Scanner, record_filter: RecordFilter, group_by: str | None) -> None:
        """Scan the sources for the totals, then again for the timelines of the selected Workloads."""
        self._scanner, self._filter = scanner, record_filter
        with (
            Verifier(scanner) as verifier,
            Summarizer(scanner) as summarizer,
            ActivityTracker(scanner, MAX_WORKLOADS) as tracker,
        ):

            def pack_batches(batches: Iterator[Batch]) -> tuple[Any, Any, Any]:
                all_batches = list(batches)
                matches = list(record_filter.apply(all_batches))
                return (
                    verifier.pack_batches(all_batches),
                    summarizer.pack_batches(matches),
                    tracker.pack_batches(matches),
                )

            for verifier_input, summary_rows, activity_input in scanner.scan(pack_batches):
                verifier.add_input(verifier_input)
                summarizer.add_packed_rows(summary_rows)
                tracker.add_input(activity_input)
            self.activity = tracker.summarize()
            self.chart = BarChart(*(self.activity.times or (0, 0)))
            names = ("namespace", "queue", "cluster", "reason", group_by)
            groupings = {name: GROUPINGS[name] for name in names if name}
            self.summary = summarizer.summarize(groupings | {"chart": self.chart.get_group_key})
            self.findings = sorted(limit_findings(verifier.verify()), key=_rank_finding)
            self.verifier = verifier
        counts = self.summary.total.mirror_counts
        # mkgc is first deployed as a dry run, whose chart of deletions would be empty.
        self.is_dry_run = counts["wouldDelete"] > 0 and not counts["collected"]
        self.chart.fill_bars(
            self.summary.groups.pop("chart"), "wouldDelete" if self.is_dry_run else "collected"
        )
        problems = [decode_record(change.line) for change in self.activity.newest_problems]
        self.problem_groups = _group_problems(problems)
        keys = {
            NO_WORKLOAD,
            *map(get_workload_key, problems),
            *(key for _, key in self.activity.newest_workloads),
        }
        self.omitted_workload_count = self.activity.workload_count - (len(keys) - 1)
        self.timelines = self._read_timelines(keys, tracker.find_segments(keys))
        for problem in reversed(problems):
            self.timelines[get_workload_key(problem)].problem = problem.event

    def render(self, notes: list[str]) -> str:
        directory = files(__package__)
        script = (directory / "report.js").read_text("utf-8")
        environment = jinja2.Environment(
            autoescape=True, undefined=jinja2.StrictUndefined, trim_blocks=True, lstrip_blocks=True
        )
        environment.filters.update(
            pluralize=pluralize,
            text=lambda text: truncate(escape_control_characters(text), MAX_TEXT_BYTES),
            printable=escape_control_characters,
            object=format_object,
            detail=lambda record: format_detail(record, include_command=False),
            utc_time=lambda record: (
                parse_record_time(record.time).astimezone(UTC).isoformat(" ", "milliseconds")
            ),
            workload_key=get_workload_key,
        )
        jobs = {id(timeline): timeline for key, timeline in self.timelines.items() if key != NO_WORKLOAD}
        return environment.from_string((directory / "report.html").read_text("utf-8")).render(
            report=self,
            version=__version__,
            notes=notes,
            period=[time.strftime("%Y-%m-%d %H:%M:%S", time.gmtime(item)) for item in self.activity.times],
            jobs=sorted(jobs.values(), key=lambda job: parse_record_time(job.records[-1].time), reverse=True),
            other_records=self.timelines.get(NO_WORKLOAD),
            groups={name: _rank_groups(name, group) for name, group in self.summary.groups.items()},
            max_groups=MAX_GROUPS,
            break_types=BREAKS,
            script=script,
            script_hash=base64.b64encode(hashlib.sha256(script.encode()).digest()).decode(),
        )

    def _read_timelines(
        self, keys: set[WorkloadKey], segment_indexes: set[int]
    ) -> dict[WorkloadKey, Timeline]:
        """Return the timeline of each of `keys`. The Workloads of one job share a timeline."""
        job_names: dict[WorkloadKey, str] = {}

        def select_rows(batches: Iterator[Batch]) -> tuple[list[RecordRow], dict[WorkloadKey, str]]:
            selected = [
                batch.select([get_workload_key(record) in keys for record in batch.records])
                for batch in self._filter.apply(batches)
            ]
            records = (record for batch in selected for record in batch.records)
            return create_rows(selected), {
                get_workload_key(item): name for item in records if (name := _get_job_name(item))
            }

        def scan_rows() -> Iterator[list[RecordRow]]:
            for rows, names in self._scanner.rescan(select_rows, segment_indexes):
                job_names.update(names)
                yield rows

        timelines: dict[WorkloadKey, Timeline] = {}
        timelines_by_job: defaultdict[str, Timeline] = defaultdict(Timeline)
        for record in map(decode_record, RecordOrder().sort_rows(scan_rows())):
            key = get_workload_key(record)
            name = f"{key[0]}/{job_names.get(key, key[1])}"
            timeline = timelines[key] = timelines_by_job[name]
            timeline.name = name
            timeline.records.append(record)
            timeline.record_count += 1
        return timelines


def _get_job_name(record: Record) -> str | None:
    if record.workload and record.workload.job:
        return record.workload.job
    return record.object.name if record.object and record.object.kind != "Workload" else None


def _group_problems(problems: list[Record]) -> list[list[Record]]:
    """Put the mirrors of one Workload that have the same problem on one worker together. Holds come last."""
    groups = defaultdict(list)
    for record in sorted(problems, key=lambda record: record.event == Event.HELD):
        groups[get_workload_key(record), record.cluster, record.event, format_detail(record)].append(record)
    return list(groups.values())


def _rank_finding(finding: LogFinding) -> tuple[bool, bool]:
    return (finding.finding not in BREAKS, finding.finding is FindingType.STREAM_END)


def _rank_groups(name: str, group: dict[Any, Totals]) -> list[tuple[Any, Totals]]:
    """Sort days newest first, and other groups by cost."""
    if name == "day":
        return list(reversed(group.items()))

    def get_cost(item: tuple[Any, Totals]) -> tuple[float, ...]:
        freed, would_free = item[1].freed, item[1].would_free
        return (
            freed.gpu_hours + would_free.gpu_hours,
            freed.cpu_hours + would_free.cpu_hours,
            item[1].mirror_counts.total(),
        )

    return sorted(group.items(), key=get_cost, reverse=True)

"""`mkgc audit`."""

import io
import math
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from dataclasses import dataclass, field, fields
from pathlib import Path
from typing import Annotated, Literal

from cyclopts import Group, Parameter

from mkgc.audit.names import check_choices, split_names
from mkgc.audit.query.filters import RecordFilter, parse_time
from mkgc.audit.query.order import RecordOrder, create_rows
from mkgc.audit.query.reader import Batch, ReadStatistics, print_warning
from mkgc.audit.query.scanner import Scanner
from mkgc.audit.query.scratch import create_scratch_directory
from mkgc.audit.query.sources import Source, find_sources, open_standard_input
from mkgc.audit.record import Event
from mkgc.cli.audit_output import AuditFormat, RecordPrinter, print_findings, print_summary
from mkgc.errors import Exit, MkgcError, SettingsError
from mkgc.text import pluralize

# Importing these takes longer than reading most logs.
lazy from mkgc.audit.files import get_default_log_directory
lazy from mkgc.audit.query.follow import Follower
lazy from mkgc.audit.query.remote import ReplicaLogs
lazy from mkgc.audit.query.report import HtmlReport
lazy from mkgc.audit.query.summary import GROUPINGS, Summarizer
lazy from mkgc.audit.query.verify import Verifier
lazy from mkgc.model import Reason

_FILTER_GROUP = Group("Filters", sort_key=1, help="Example: mkgc audit logs/ --job train --since 7d")
_CLUSTER_GROUP = Group("From the cluster", sort_key=2, help="Example: mkgc audit --from-cluster --summary")
_Switch = Annotated[bool, Parameter(negative=(), show_default=False)]
_Names = Annotated[list[str], Parameter(show_default=False)]


@dataclass(kw_only=True)
class AuditFilterFlags:
    job: _Names = field(default_factory=list)
    """Limit to the Workloads of this job: NAME or NAMESPACE/NAME (repeatable)."""
    workload: _Names = field(default_factory=list)
    """Limit to this Workload: NAME or NAMESPACE/NAME (repeatable)."""
    namespace: Annotated[_Names, Parameter(alias="-n")] = field(default_factory=list)
    """Limit to this namespace (repeatable)."""
    all_namespaces: Annotated[_Switch, Parameter(alias="-A")] = False
    """Include all namespaces, even with --namespace. This is the default."""
    cluster: _Names = field(default_factory=list)
    """Limit to this worker (repeatable)."""
    reason: _Names = field(default_factory=list)
    """Limit to this reason, such as rejected or orphaned (repeatable)."""
    event: _Names = field(default_factory=list)
    """Limit to this event, such as deleted, failed, held or rejection (repeatable)."""
    since: str | None = None
    """Start of the period: an age (2h, 7d), a UTC date, or an RFC 3339 time."""
    until: str | None = None
    """End of the period, in the syntax of --since. A date includes that day."""

    def __post_init__(self) -> None:
        if self.all_namespaces:
            self.namespace = []

    def format_flags(self) -> str:
        values = {
            item.name: getattr(self, item.name) for item in fields(self) if item.name != "all_namespaces"
        }
        return " ".join(
            f"--{name} {value if isinstance(value, str) else ','.join(value)}"
            for name, value in values.items()
            if value
        )

    def create_filter(self) -> RecordFilter:
        now = time.time()
        record_filter = RecordFilter(
            jobs=split_names(self.job),
            workloads=split_names(self.workload),
            namespaces=split_names(self.namespace),
            clusters=split_names(self.cluster),
            reasons=split_names(self.reason),
            events=split_names(self.event),
            since=-math.inf if self.since is None else parse_time("--since", self.since, now),
            until=math.inf if self.until is None else parse_time("--until", self.until, now, end_of_day=True),
        )
        if record_filter.reasons:
            check_choices("--reason", record_filter.reasons, list(Reason))
        check_choices("--event", record_filter.events, list(Event))
        if record_filter.since > record_filter.until:
            raise SettingsError(f"--since {self.since} is later than --until {self.until}. Swap them.")
        return record_filter


def audit(
    *paths: Annotated[Path, Parameter(name="PATH")],
    output: Annotated[AuditFormat, Parameter(alias="-o")] = "table",
    summary: _Switch = False,
    group_by: Literal["cluster", "namespace", "queue", "reason", "day"] | None = None,
    verify: _Switch = False,
    follow: Annotated[_Switch, Parameter(alias="-f")] = False,
    filters: Annotated[AuditFilterFlags | None, Parameter(name="*", group=_FILTER_GROUP)] = None,
    from_cluster: Annotated[_Switch, Parameter(group=_CLUSTER_GROUP)] = False,
    mkgc_namespace: Annotated[str, Parameter(group=_CLUSTER_GROUP)] = "mkgc",
    kubeconfig: Annotated[Path | None, Parameter(group=_CLUSTER_GROUP)] = None,
    context: Annotated[str | None, Parameter(group=_CLUSTER_GROUP)] = None,
    as_user: Annotated[str | None, Parameter(name="--as", group=_CLUSTER_GROUP)] = None,
) -> int:
    """Query audit logs.

    Parameters
    ----------
    paths
        Files, directories, or - for standard input, optionally gzipped.
        Default: piped input, or else $XDG_STATE_HOME/mkgc.
    output
        Output format. json prints one record per line, and html a self-contained report.
    summary
        Print totals: deletions, their latency, and the CPU-hours and GPU-hours of the garbage.
    group_by
        Print one summary row per value of this field.
    verify
        Report missing, reordered and edited records, and intents with no outcome.
    follow
        Keep printing new records.
    from_cluster
        Read every replica's log through the manager's API server.
    mkgc_namespace
        The namespace of the mkgc pods.
    kubeconfig
        Path to the kubeconfig file.
    context
        The manager's kubeconfig context.
    as_user
        The user to impersonate.
    """
    filters = filters or AuditFilterFlags()
    record_filter, filter_flags = filters.create_filter(), filters.format_flags()
    summary, is_html = summary or group_by is not None, output == "html"
    _check_exclusive("--verify", verify, {"a filter": filter_flags, "--summary": summary, "-o html": is_html})
    _check_exclusive("--follow", follow, {"--verify": verify, "--summary": summary, "-o html": is_html})
    if (kubeconfig or context or as_user) and not from_cluster:
        raise SettingsError("--kubeconfig, --context and --as require --from-cluster.")
    if not paths and not from_cluster:
        paths = (_get_default_input(),)
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(encoding="utf-8")

    with ExitStack() as stack:
        replicas = None
        if from_cluster:
            directory = stack.enter_context(create_scratch_directory())
            # The report verifies the log, so it needs the files of every day.
            file_filter = RecordFilter() if is_html else record_filter
            replicas = ReplicaLogs(kubeconfig, context, as_user, mkgc_namespace, file_filter, directory)

        def list_sources() -> list[Source]:
            return find_sources(paths) + (replicas.fetch_sources() if replicas else [])

        sources = list_sources()
        replica_errors = list(replicas.errors.values()) if replicas else []
        if (record_filter.jobs or is_html) and not follow:
            # These read their input twice.
            sources = [
                source if source.is_file else source.copy_to(stack.enter_context(create_scratch_directory()))
                for source in sources
            ]
        scanner = Scanner(sources)
        query = _Query(scanner, record_filter, output, is_filtered=bool(filter_flags))
        if follow:
            query.follow_records(list_sources)
        elif verify:
            query.verify_log()
        elif is_html:
            filter_notes = [f"Only the records that match {filter_flags}."] if filter_flags else []
            query.print_report(group_by, filter_notes + replica_errors)
        elif summary:
            query.summarize_records(group_by)
        else:
            query.list_records()

    sys.stdout.flush()
    statistics = query.statistics
    if not (verify and statistics.record_count) and not follow:
        for corrupt_record in statistics.corrupt_records:
            corrupt_record.print_warning()
    for note in query.describe_omissions():
        print_warning(note)
    if not statistics.record_count and statistics.corrupt_count:
        raise MkgcError("no audit records could be read. Pass the log as mkgc wrote it.")
    if not statistics.record_count and not replica_errors:
        raise MkgcError(
            "the input has no audit records. They are JSON lines in UTF-8, in the *.jsonl files "
            "of `mkgc run --audit-log DIR` and on its standard output."
        )
    if statistics.record_count and not query.has_match:
        print_warning(
            f"No record matches {filter_flags}, of {pluralize(statistics.record_count, 'record')} read."
        )
    return Exit.FAILED if query.break_count else Exit.WORKER_UNREADABLE if replica_errors else Exit.SUCCESS


class _Query:
    """Each public method runs one mode of the command, and prints nothing if the input has no records."""

    def __init__(
        self, scanner: Scanner, record_filter: RecordFilter, output: AuditFormat, *, is_filtered: bool
    ) -> None:
        self.has_match = False
        self.break_count = 0
        self._scanner, self._filter, self._output = scanner, record_filter, output
        self._skipped_record_counts = record_filter.resolve_jobs(scanner)
        self._is_filtered = is_filtered
        self._follower: Follower | None = None
        # Unfiltered JSON is a copy of the log, which must still verify.
        self._order = RecordOrder(keep_repeated_rejections=output == "json" and not is_filtered)

    @property
    def statistics(self) -> ReadStatistics:
        return (self._follower or self._scanner).statistics

    def describe_omissions(self) -> list[str]:
        sources = self._scanner.sources_without_records
        return [
            f"{source.name} has no audit records." for source in sources
        ] + self.statistics.describe_omissions()

    def list_records(self) -> None:
        printer = RecordPrinter(self._output)
        printer.print_records(
            self._order.sort_rows(self._scan(lambda batches: create_rows(batches, printer.render)))
        )

    def follow_records(self, list_sources: Callable[[], list[Source]]) -> None:
        printer, self._follower = RecordPrinter(self._output), Follower(list_sources)
        for batches in self._follower.poll_sources():
            row_groups = (create_rows([batch], printer.render) for batch in self._filter.apply(batches))
            printer.print_records(self._order.sort_rows(row_groups))
        self.has_match = self._order.record_count > 0

    def summarize_records(self, group_by: str | None) -> None:
        with Summarizer(self._scanner) as summarizer:
            if not self._is_filtered:
                self._skipped_record_counts = summarizer.add_plain_segments()
                self.has_match = True
            for packed_rows in self._scan(summarizer.pack_batches):
                summarizer.add_packed_rows(packed_rows)
            if self.statistics.record_count:
                summary = summarizer.summarize({group_by: GROUPINGS[group_by]} if group_by else {})
                print_summary(summary, group_by, self._output)

    def verify_log(self) -> None:
        with Verifier(self._scanner) as verifier:
            for packed in self._scan(verifier.pack_batches):
                verifier.add_input(packed)
            if self.statistics.record_count:
                print_findings(verifier, self._output)
            self.break_count = verifier.break_count

    def print_report(self, group_by: str | None, notes: list[str]) -> None:
        report = HtmlReport(self._scanner, self._filter, group_by)
        self.has_match = bool(report.activity.times)
        if self.statistics.record_count:
            print(report.render(notes + self.describe_omissions()))

    def _scan[R](self, function: Callable[[Iterator[Batch]], R]) -> Iterator[R]:
        """Yield `function` of the matching records of each segment."""

        def process_segment(batches: Iterator[Batch]) -> tuple[R, bool]:
            has_match = False

            def select_matches() -> Iterator[Batch]:
                nonlocal has_match
                for batch in self._filter.apply(batches):
                    has_match |= bool(batch.records)
                    yield batch

            return function(select_matches()), has_match

        for result, has_match in self._scanner.scan(process_segment, self._skipped_record_counts):
            self.has_match |= has_match
            yield result


def _get_default_input() -> Path:
    """Return standard input if it is redirected and not empty, and else the directory of `mkgc apply`."""
    is_redirected = sys.stdin is not None and not sys.stdin.isatty()
    directory = get_default_log_directory()
    if is_redirected and (not directory.is_dir() or open_standard_input().peek(1)):
        return Path("-")
    if not directory.is_dir():
        raise SettingsError(
            f"no log was passed, and the default {directory} does not exist. "
            "Pass a file, a directory, - for standard input, or --from-cluster."
        )
    if is_redirected:
        print_warning(f"Standard input is empty. Reading {directory}.")
    return directory


def _check_exclusive(flag: str, is_set: bool, others: dict[str, object]) -> None:
    for other, is_other_set in others.items():
        if is_set and is_other_set:
            raise SettingsError(f"{flag} cannot be combined with {other}. Run them as separate commands.")

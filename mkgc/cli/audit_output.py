"""Prints records, summaries and findings as a table, JSON or CSV. A tenant's text stays text in each."""

import csv
import json
import re
import sys
from collections.abc import Callable, Iterable, Sequence
from itertools import batched
from typing import Any, Literal

import msgspec

from mkgc.audit.query.describe import format_detail, format_object
from mkgc.audit.query.reader import MAX_LISTED
from mkgc.audit.record import ObjectRef, Record, WorkloadRef
from mkgc.cli.terminal import Terminal
from mkgc.text import escape_control_characters
lazy from mkgc.audit.query.findings import LogFinding, limit_findings
lazy from mkgc.audit.query.summary import Summary, Totals, count_cpus_and_gpus
lazy from mkgc.audit.query.verify import Verifier

type AuditFormat = Literal["table", "wide", "json", "csv", "html"]

_CSV_HEADINGS = (
    *("time", "event", "reason", "cluster"),
    *("kind", "namespace", "name", "uid"),
    *("workload", "job", "localQueue", "clusterQueue"),
    *("garbageSince", "admitted", "cpus", "gpus", "attempt"),
    *("detail", "stream", "seq"),
)
_FORMULA_PREFIXES = ("=", "+", "-", "@")
_FORMULA_CELL = re.compile(r'"[\s=+@-]')
_NO_OBJECT = ObjectRef("", "", "", "", "")
_NO_WORKLOAD = WorkloadRef("")
_MAX_CARRIED_WIDTH = 80
_ROWS_PER_WRITE = 500


class RecordPrinter:
    """Prints the headings once, however often `print_records` is called."""

    def __init__(self, output: AuditFormat) -> None:
        self._output = output
        self._is_interactive = sys.stdout.isatty()
        self._terminal = _create_terminal(wrap=self._is_interactive)
        self._has_printed = False
        self._last_detail = ""
        wide_headings = ["WORKLOAD", "QUEUE", "UID"] if output == "wide" else []
        reason_heading = [] if self._is_interactive else ["REASON"]
        self._headings = ["TIME", "EVENT", "CLUSTER", "OBJECT", *reason_heading, *wide_headings, "DETAIL"]
        renderers: dict[str, Callable[[Record], Any] | None] = {"json": None, "csv": _format_csv_record}
        self.render = renderers.get(output, self._format_cells)
        """Converts a record to what `print_records` takes. None means its JSON text."""

    def print_records(self, rendered_records: Iterable[Any]) -> None:
        for batch in batched(rendered_records, _ROWS_PER_WRITE, strict=False):
            if self._output == "json":
                self._print_json(batch)
            elif self._output == "csv":
                sys.stdout.write(
                    ("" if self._has_printed else _format_csv_row(_CSV_HEADINGS)) + "".join(batch)
                )
            else:
                self._print_table(batch)
            self._has_printed = True
        sys.stdout.flush()

    def _print_json(self, lines: Sequence[bytes]) -> None:
        if self._is_interactive:
            # JSON may contain unescaped C1 controls. A pipe gets the original bytes, so that hashes match.
            lines = [json.dumps(msgspec.json.decode(line), separators=(",", ":")).encode() for line in lines]
        sys.stdout.buffer.write(b"\n".join(lines) + b"\n")

    def _format_cells(self, record: Record) -> tuple[str, ...]:
        target, workload, detail = record.object, record.workload or _NO_WORKLOAD, format_detail(record)
        cells = [record.time, record.event, record.cluster or "-", format_object(target) if target else "-"]
        if self._is_interactive:
            cells[0] = re.sub(r"\.\d+", "", record.time)
            detail = ": ".join(filter(None, (record.reason, detail)))
        else:
            cells.append(record.reason or "-")
        if self._output == "wide":
            cells += [workload.name or "-", workload.local_queue or "-", target.uid if target else "-"]
        return (*cells, detail)

    def _print_table(self, rows: Sequence[tuple[str, ...]]) -> None:
        if self._is_interactive:
            # Consecutive records often share their detail.
            previous_details = [self._last_detail, *(row[-1] for row in rows)]
            self._last_detail = previous_details.pop()
            rows = [
                (*row[:-1], "") if row[-1] == detail else row
                for row, detail in zip(rows, previous_details, strict=True)
            ]
        self._terminal.print_table(self._headings, rows, show_headings=not self._has_printed)
        # Padded headings carry the column widths over to the next batch.
        widths = [min(max(map(len, column)), _MAX_CARRIED_WIDTH) for column in zip(*rows, strict=True)]
        self._headings[:-1] = map(str.ljust, self._headings[:-1], widths[:-1], strict=True)


def print_summary(summary: Summary, group_by: str | None, output: AuditFormat) -> None:
    groups = [*(summary.groups[group_by].items() if group_by else ()), (None, summary.total)]
    if output == "json":
        for key, totals in groups:
            print(json.dumps({group_by: key, **totals.to_dict()} if group_by else totals.to_dict()))
    elif output == "csv":
        sys.stdout.write(_format_csv_row((group_by or "group", *summary.total.to_dict())))
        sys.stdout.writelines(
            _format_csv_row((key or "TOTAL", *totals.to_dict().values())) for key, totals in groups
        )
    else:

        def print_table(
            format_cells: Callable[[Totals], dict[str, str]], rows: list[tuple[Any, Totals]]
        ) -> None:
            headings = [heading.upper() for heading in (group_by or "", *format_cells(summary.total))]
            cells = [[key or "TOTAL", *format_cells(totals).values()] for key, totals in rows]
            _create_terminal(wrap=False).print_table(headings, cells)

        print_table(summary.format_cells, groups)
        if summary.has_dry_run:
            print("\nDry run: what enforcement would free")
            print_table(
                summary.format_dry_run_cells,
                [item for item in groups if item[1].mirror_counts["wouldDelete"]],
            )


def print_findings(verifier: Verifier, output: AuditFormat) -> None:
    if output == "json":
        for finding in verifier.verify():
            print(json.dumps(msgspec.to_builtins(finding)))
    elif output == "csv":
        sys.stdout.write(_format_csv_row(LogFinding.__struct_fields__))
        sys.stdout.writelines(
            _format_csv_row(msgspec.structs.astuple(finding)) for finding in verifier.verify()
        )
    else:
        for finding in limit_findings(verifier.verify()):
            print(escape_control_characters(str(finding)))
        for finding_type, count in verifier.finding_counts.items():
            if count > MAX_LISTED:
                print(f"{finding_type}: {count - MAX_LISTED:,} more")
    print(verifier.format_result(), file=sys.stderr if output in ("json", "csv") else sys.stdout)


def _create_terminal(*, wrap: bool) -> Terminal:
    terminal = Terminal()
    if not wrap:
        terminal.width = sys.maxsize
    return terminal


def _format_csv_record(record: Record) -> str:
    target, workload = record.object or _NO_OBJECT, record.workload or _NO_WORKLOAD
    amounts = count_cpus_and_gpus(tuple(record.requests.items())) if record.requests else (None, None)
    return _format_csv_row(
        (
            *(record.time, record.event, record.reason, record.cluster),
            *(target.kind, target.namespace, target.name, target.uid),
            *(workload.name, workload.job, workload.local_queue, workload.cluster_queue),
            *(record.garbage_since, record.admitted, *amounts, record.attempt),
            *(format_detail(record), record.stream, record.seq),
        )
    )


class _LineReturner:
    """A file whose `write` returns its argument, which `writerow` then returns."""

    write = str


# All text is quoted, because some spreadsheets also split at semicolons.
_write_csv_row = csv.writer(_LineReturner, lineterminator="\n", quoting=csv.QUOTE_NONNUMERIC).writerow


def _format_csv_row(cells: Sequence[object]) -> str:
    line: str = _write_csv_row(cells)
    # Most rows need no escaping, which is faster to test on the line than on each cell.
    if line[:-1].isprintable() and not _FORMULA_CELL.search(line):
        return line
    return str(_write_csv_row([_escape_formula(cell) if isinstance(cell, str) else cell for cell in cells]))


def _escape_formula(text: str) -> str:
    """A spreadsheet reads a cell that starts with an apostrophe as text."""
    text = escape_control_characters(text)
    return f"'{text}" if text.lstrip().startswith(_FORMULA_PREFIXES) and text != "-" else text

"""`mkgc doctor`."""

from collections import Counter
from functools import partial

from mkgc.cli.options import AllNamespaces, SettingsFlags, create_reader
from mkgc.cli.terminal import BOLD, CYAN, GREEN, RED, YELLOW, Terminal
from mkgc.errors import Exit
from mkgc.runtime import tasks
from mkgc.text import pluralize
lazy from mkgc.diagnostics.checks import Severity
lazy from mkgc.diagnostics.doctor import check_fleet

_INDENT = " " * 8


def doctor(*, all_namespaces: AllNamespaces = False, settings: SettingsFlags = None) -> int:
    reports = tasks.run(partial(check_fleet, create_reader(settings, all_namespaces)))
    terminal = Terminal()
    styles = {Severity.OK: GREEN, Severity.INFO: CYAN, Severity.WARN: YELLOW, Severity.FAIL: RED}
    for report in reports:
        terminal.print_paragraph(report.title, BOLD)
        for severity, text, remediation, verbatim_lines in report.results:
            terminal.print_field(f"  {severity}".ljust(len(_INDENT)), text, styles[severity])
            if remediation:
                terminal.print_paragraph(remediation, indent=_INDENT)
            for line in verbatim_lines:
                terminal.print_verbatim(_INDENT + line)
        terminal.print_paragraph()
    counts = Counter(result.severity for report in reports for result in report.results)
    if counts[Severity.FAIL] or counts[Severity.WARN]:
        summary = (
            f"{pluralize(counts[Severity.FAIL], 'failure')}, {pluralize(counts[Severity.WARN], 'warning')}."
        )
    else:
        summary = (
            "No problem was found, but some checks were partial." if counts[Severity.INFO] else "All is well."
        )
    terminal.print_paragraph(summary, BOLD)
    return min((report.failure_exit_code for report in reports if report.has_failed), default=Exit.SUCCESS)

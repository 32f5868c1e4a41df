"""Prints a plan as text."""

import math
from collections.abc import Iterable, Sequence

from mkgc.cli.terminal import BOLD, CYAN, GREEN, RED, YELLOW, Terminal
from mkgc.diagnostics.plan import TERMINATING, Plan, PlanRow
from mkgc.diagnostics.snapshot import UnevaluatedGuard
from mkgc.model import Action, Guard, Reason
from mkgc.text import pluralize
from mkgc.units import format_age

HEADINGS = ("ACTION", "REASON", "AGE", "WORKER", "NAMESPACE", "WORKLOAD", "JOB", "EVIDENCE")
WIDE_HEADINGS = (*HEADINGS[:-1], "GUARD", "QUEUE", "REQUESTS", HEADINGS[-1])
STYLES = {Action.DELETE: RED, TERMINATING: YELLOW, Action.WAIT: YELLOW, Action.HOLD: CYAN, Action.KEEP: GREEN}
TOTAL_LABELS = {
    Action.DELETE: "to delete",
    TERMINATING: "terminating",
    Action.WAIT: "waiting",
    Action.HOLD: "held",
    Action.KEEP: "in use",
}


def print_plan(terminal: Terminal, plan: Plan, rows: Sequence[PlanRow], *, wide: bool = False) -> None:
    """`rows` are those of the plan's rows that are displayed."""
    if rows:
        cells = [_format_cells(plan, row, wide) for row in rows]
        terminal.print_table(WIDE_HEADINGS if wide else HEADINGS, cells, STYLES)
        terminal.print_paragraph()
    for title, entries in {
        "Held": _list_commands(plan, rows, Action.HOLD),
        "Blocked by a finalizer, whose controller may need to finish": _list_commands(
            plan, rows, TERMINATING
        ),
        "Stranded quota": _list_stranded_quotas(plan),
        "Anomalies": _list_anomalies(plan),
    }.items():
        _print_section(terminal, title, entries)
    _print_totals(terminal, plan)
    print_coverage(terminal, plan)


def print_coverage(terminal: Terminal, plan: Plan) -> None:
    """Print what could not be read, and which guards that affects."""
    for name, error in plan.unread_workers.items():
        terminal.print_paragraph(f"Worker {name} could not be read, and may have more mirrors: {error}", RED)
    print_unevaluated_guards(terminal, plan.unevaluated_guards)
    if not plan.snapshot.store.workers:
        terminal.print_paragraph(
            "This cluster has no MultiKueueCluster. If it is not the manager, pass --context.", RED
        )


def print_unevaluated_guards(terminal: Terminal, guards: Iterable[UnevaluatedGuard]) -> None:
    for guard, _, cause in guards:
        terminal.print_paragraph(f"Guard {guard} could not be evaluated completely: {cause}.", YELLOW)


def describe_empty_plan(plan: Plan) -> str:
    """A misspelled filter or origin must not look like a fleet with no garbage."""
    text, flags = f'no mirror of origin "{plan.manager.origin}"', " ".join(plan.selection.list_flags())
    return f"{flags} matches nothing ({text})" if flags else text


def describe_activity(plan: Plan, row: PlanRow) -> str:
    """Return the age and the active pods of one copy of a duplicate job."""
    jobs = [finding.mirror for finding in row.findings if finding.mirror.is_job]
    if not jobs:
        return "no job"
    counts = [count for job in jobs if (count := plan.snapshot.active_pod_counts.get(job.uid)) is not None]
    pods = pluralize(sum(counts), "active pod") if len(counts) == len(jobs) else "active pods unknown"
    return f"{format_age(plan.snapshot.get_age(jobs[0]))} old, {pods}"


def _format_cells(plan: Plan, row: PlanRow, wide: bool) -> list[str]:
    finding, verdict = row.findings[0], row.verdict
    cells = [row.state, verdict.reason.value, format_age(plan.snapshot.get_age(finding.mirror))]
    cells += [row.worker, row.namespace, row.workload_name, row.job]
    if wide:
        requests = ",".join(f"{resource}={amount}" for resource, amount in finding.requests)
        cells += [verdict.guard or "", finding.local_queue, requests]
    details = [verdict.evidence]
    if row.state == TERMINATING:
        finalizers = dict.fromkeys(name for finding in row.findings for name in finding.mirror.finalizers)
        details.insert(0, f"finalizers: {', '.join(finalizers) or 'none'}")
    if verdict.reason is Reason.DUPLICATE:
        details.insert(0, f"this copy is {describe_activity(plan, row)}")
    if row.state == Action.WAIT and verdict.due_at and verdict.due_at > plan.snapshot.now:
        details.append(f"{format_age(math.ceil(verdict.due_at - plan.snapshot.now))} remaining")
    if verdict.override:
        details.append(f"guard {verdict.override} is overridden")
    return [*(cell or "-" for cell in cells), "; ".join(details)]


type _SectionEntry = tuple[str, Iterable[str]]
"""A description, and the commands that resolve it."""


def _list_commands(plan: Plan, rows: Iterable[PlanRow], state: str) -> list[_SectionEntry]:
    entries: list[_SectionEntry] = []
    for row in rows:
        if row.state == state and (
            commands := dict.fromkeys(filter(None, map(plan.get_command, row.findings)))
        ):
            subject = f"{row.namespace}/{row.findings[0].job_name or row.workload_name} on {row.worker}"
            entries.append((f"{subject}, {describe_resolution(row)}:", commands))
    return entries


def describe_resolution(row: PlanRow) -> str:
    """Return the effect of the row's command."""
    match row.verdict.guard:
        case None:
            return "to remove the finalizers"
        case Guard.KEEP | Guard.PAUSED:
            return "to remove the annotation"
        case Guard.UNLISTED_KIND | Guard.NOT_MANAGER:
            return "to find the cause"
        case Guard.DUPLICATE:
            return "to delete this copy and keep the other"
    return f"to delete it despite guard {row.verdict.guard}"


def _list_stranded_quotas(plan: Plan) -> list[_SectionEntry]:
    return [
        (
            f"{quota.workload.namespace}/{quota.workload.name} is evicted and still holds quota, "
            + (f"but {quota.obstacle}" if quota.obstacle else "and no worker runs its job"),
            [plan.commands.build_for_quota(quota)],
        )
        for quota in plan.stranded_quotas
    ]


def _list_anomalies(plan: Plan) -> list[_SectionEntry]:
    return [
        (
            f"{anomaly.type} of {subject.namespace}/{subject.name}: {anomaly.evidence}",
            [plan.commands.build_for_anomaly(anomaly)],
        )
        for anomaly in plan.anomalies
        if (subject := anomaly.workload or anomaly.mirror)
    ]


def _print_section(terminal: Terminal, title: str, entries: Sequence[_SectionEntry]) -> None:
    if entries:
        terminal.print_paragraph(f"{title}:", BOLD)
        for description, commands in entries:
            terminal.print_paragraph(description, indent="  ")
            for command in commands:
                terminal.print_verbatim(f"    {command}", CYAN)
        terminal.print_paragraph()


def _print_totals(terminal: Terminal, plan: Plan) -> None:
    counts, worker_count, unread_count = plan.state_counts, len(plan.worker_names), len(plan.unread_workers)
    if worker_count > unread_count or counts:
        parts = [f"{counts[state]:,} {label}" for state, label in TOTAL_LABELS.items() if counts[state]]
        if plan.is_empty:
            parts = [describe_empty_plan(plan)]
        elif counts.keys() <= {Action.KEEP}:
            parts.insert(0, "no garbage")
        prefix = f"{worker_count - unread_count} of " if unread_count else ""
        terminal.print_paragraph(f"Read {prefix}{pluralize(worker_count, 'worker')}: {', '.join(parts)}.")
    cpus, gpus = plan.sum_garbage_requests()
    if cpus or gpus:
        amounts = [f"{n.normalize():,f} {unit}{'s' * (n != 1)}" for n, unit in ((cpus, "CPU"), (gpus, "GPU"))]
        terminal.print_paragraph(f"Running garbage holds {' and '.join(amounts)}.", BOLD)

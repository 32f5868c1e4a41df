"""Prints an explanation as text."""

import math
from collections.abc import Iterable, Iterator

from mkgc.cli.plan_output import STYLES, describe_activity, describe_resolution, print_coverage
from mkgc.cli.terminal import BOLD, CYAN, YELLOW, Terminal
from mkgc.diagnostics.explain import Explanation, ObjectQuery
from mkgc.diagnostics.plan import TERMINATING, Plan, PlanRow
from mkgc.errors import MkgcError
from mkgc.model import KEEP_ANNOTATION, Action, Completion, Mirror, Reason, Requests, Workload
from mkgc.units import format_age

type _Field = tuple[str, str]
"""A label and its text."""

_LABEL_WIDTH = 13
_CONDITIONS_TO_KEEP = {
    Reason.ORPHANED: "the manager gets a Workload of that name that holds quota",
    Reason.REJECTED: "the Workload is reactivated and holds quota, with no check Rejected",
    Reason.WITHDRAWN: "the Workload is active and holds quota again",
}


def print_explanation(terminal: Terminal, query: ObjectQuery, explanation: Explanation) -> None:
    """Raise MkgcError if every cluster was read and nothing matches `query`."""
    plan = explanation.plan
    name = f"{query.namespace}/{query.name}" if query.namespace else query.name
    history_hint = f"If it existed once, search the audit log: mkgc audit --from-cluster --job {name}"
    if not (explanation.is_found or explanation.events or plan.unread_workers) and plan.worker_names:
        message = f"no {query.kind or 'Workload, job or mirror'} is named {name}. Check the name."
        raise MkgcError("\n".join([message, *explanation.warnings, history_hint]))
    rows_by_workload: dict[tuple[str, str], list[PlanRow]] = {
        (workload.namespace, workload.name): [] for workload in explanation.workloads
    }
    for row in sorted(plan.rows, key=lambda row: row.worker):
        rows_by_workload.setdefault((row.namespace, row.workload_name), []).append(row)
    for (namespace, workload_name), rows in rows_by_workload.items():
        _print_workload(terminal, plan, namespace, workload_name, rows)
    if not explanation.is_found:
        terminal.print_paragraph(f"The manager has no Workload for {name}, and no mirror was found.", BOLD)
        terminal.print_verbatim(history_hint)
        terminal.print_paragraph()
    _print_events(terminal, explanation)
    for warning in explanation.warnings:
        terminal.print_paragraph(warning, YELLOW)
    print_coverage(terminal, plan)


def _print_workload(terminal: Terminal, plan: Plan, namespace: str, name: str, rows: list[PlanRow]) -> None:
    workload = plan.snapshot.store.get_workloads(namespace, [name]).get(name)
    title = f"Workload {namespace}/{name}" if name else f"A job in {namespace} with no Workload"
    terminal.print_paragraph(title, BOLD)
    _print_fields(terminal, _list_manager_fields(workload, plan) if workload else _list_orphan_fields(rows))
    for quota in plan.stranded_quotas:
        if quota.workload is workload:
            outlook = quota.obstacle or "to release it"
            text = f"still held, although no worker is known to run the job; {outlook}"
            _print_commands(terminal, "Quota", text, [plan.commands.build_for_quota(quota)])
    for anomaly in plan.anomalies:
        if (subject := anomaly.workload or anomaly.mirror) and (subject.namespace, subject.name) == (
            namespace,
            name,
        ):
            text = f"{anomaly.type}: {anomaly.evidence}"
            _print_commands(terminal, "Anomaly", text, [plan.commands.build_for_anomaly(anomaly)])
    terminal.print_paragraph()
    for row in rows:
        _print_row(terminal, plan, row)
    if empty_workers := sorted({*plan.worker_names} - {*plan.unread_workers} - {row.worker for row in rows}):
        terminal.print_paragraph(f"No mirror on {', '.join(empty_workers)}.")
        terminal.print_paragraph()


def _print_row(terminal: Terminal, plan: Plan, row: PlanRow) -> None:
    finding = row.findings[0]
    terminal.print_paragraph(f"On {row.worker}: {row.state} ({row.verdict.reason})", STYLES[row.state])
    _print_fields(terminal, _list_worker_fields(row, plan))
    if commands := dict.fromkeys(filter(None, map(plan.get_command, row.findings))):
        _print_commands(terminal, "Resolve", describe_resolution(row), commands)
    if row.state == Action.DELETE:
        _print_commands(terminal, "Resolve", "to delete it now", [plan.commands.build_for_deletion(finding)])
    if row.state in (Action.DELETE, Action.WAIT):
        has_workload = finding.owner or finding.mirror.is_workload
        method = "annotate the Workload" if has_workload else "no Workload is left, so pause the worker"
        _print_commands(terminal, "To hold", method, [plan.commands.build_for_keep(finding)])
    terminal.print_paragraph()


def _print_fields(terminal: Terminal, fields: Iterable[_Field]) -> None:
    for label, text in fields:
        if text:
            terminal.print_field(f"  {label}:".ljust(_LABEL_WIDTH), text)


def _print_commands(terminal: Terminal, label: str, text: str, commands: Iterable[str]) -> None:
    _print_fields(terminal, [(label, text)])
    for command in commands:
        if not command.startswith("mkgc explain "):
            terminal.print_verbatim(f"    {command}", CYAN)


def _list_manager_fields(workload: Workload, plan: Plan) -> Iterator[_Field]:
    if workload.decode_error:
        yield "Manager", workload.decode_error
        return
    store = plan.snapshot.store
    states = {
        "being deleted": workload.terminating,
        "Finished": workload.finished,
        "active" if workload.active else "deactivated": not workload.finished,
        "evicted": workload.evicted,
        "holds quota" if workload.holds_quota else "holds no quota": True,
        f"dispatched to {workload.cluster_name}": bool(workload.cluster_name),
        f"annotated {KEEP_ANNOTATION}": workload.keep,
    }
    age = format_age(plan.snapshot.now + store.manager_status.clock_offset - workload.changed_at)
    yield "Manager", f"{_join_true_states(states)}; last changed {age} ago"
    for rejection in workload.rejections:
        qualifier = "" if rejection.check in store.check_names else ", which is not MultiKueue's,"
        state = "is Rejected" if rejection.is_current else "was Rejected, and Kueue has reset it"
        yield "Check", f"{rejection.check}{qualifier} {state}{rejection.message and ': '}{rejection.message}"
        yield "Set by", rejection.field_manager
    if workload.job:
        yield "Job", workload.job.qualified_name + (", shared with other Workloads" * workload.shares_job)
    yield "Queue", ", in ClusterQueue ".join(filter(None, (workload.local_queue, workload.cluster_queue)))
    yield "Requests", _format_requests(workload.requests)


def _list_orphan_fields(rows: list[PlanRow]) -> Iterator[_Field]:
    finding = rows[0].findings[0]
    yield "Manager", "has no such Workload"
    yield "Job", next(filter(None, (row.job for row in rows)), "")
    yield "Queue", finding.local_queue
    yield "Requests", _format_requests(finding.requests)


def _list_worker_fields(row: PlanRow, plan: Plan) -> Iterator[_Field]:
    for mirror in (finding.mirror for finding in row.findings):
        age = f"{format_age(plan.snapshot.get_age(mirror))} old"
        yield "Mirror", ", ".join(filter(None, (mirror.qualified_name, age, _describe_mirror_state(mirror))))
    if row.verdict.reason is Reason.DUPLICATE:
        yield "Copy", describe_activity(plan, row)
    for evidence in dict.fromkeys(finding.verdict.evidence for finding in row.findings):
        yield "Evidence", evidence
    yield "Next", _describe_next_step(row, plan.snapshot.now)


def _format_requests(requests: Requests) -> str:
    return ", ".join(f"{resource} {amount}" for resource, amount in requests)


def _describe_mirror_state(mirror: Mirror) -> str:
    is_finished = mirror.completion is not Completion.NONE
    states = {
        "admitted": mirror.admitted,
        "queued": mirror.is_workload and mirror.active and not (mirror.admitted or is_finished),
        "inactive": not mirror.active,
        "Finished": is_finished,
        "terminating": mirror.terminating,
        f"finalizers: {' '.join(mirror.finalizers)}": mirror.terminating and bool(mirror.finalizers),
    }
    return _join_true_states(states)


def _join_true_states(states: dict[str, bool]) -> str:
    return ", ".join(state for state, is_true in states.items() if is_true)


def _describe_next_step(row: PlanRow, now: float) -> str:
    verdict = row.verdict
    if row.state == TERMINATING:
        return "Kubernetes removes it when its finalizers and its termination grace period are done"
    if verdict.action is Action.KEEP:
        return "it is kept until the Workload is rejected, finished, deactivated, evicted or deleted"
    if verdict.reason is Reason.DUPLICATE:
        return "it is held until only one worker has the job"
    if verdict.action is Action.HOLD:
        return f"it is held while guard {verdict.guard} applies"
    if verdict.action is Action.DELETE:
        step = "it is due for deletion"
    elif verdict.due_at is None:
        step = "it is due once Kueue frees the quota"
    elif verdict.due_at > now:
        step = f"it is due in {format_age(math.ceil(verdict.due_at - now))}"
    else:
        step = "it is due once the worker can be read"
    condition = _CONDITIONS_TO_KEEP.get(verdict.reason)
    return f"{step}, unless {condition}" if condition else step


def _print_events(terminal: Terminal, explanation: Explanation) -> None:
    if not explanation.events:
        terminal.print_paragraph("No Events were found on the manager.")
        return
    snapshot = explanation.plan.snapshot
    now = snapshot.now + snapshot.store.manager_status.clock_offset
    rows = [
        (
            event.type or "-",
            event.reason or "-",
            format_age(now - event.last_seen_at),
            f"{event.involved_object.kind}/{event.involved_object.name}",
            event.message,
        )
        for event in explanation.events
    ]
    terminal.print_paragraph("Events on the manager:")
    terminal.print_table(("TYPE", "REASON", "AGE", "OBJECT", "MESSAGE"), rows, {"Warning": YELLOW})

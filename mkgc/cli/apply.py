"""`mkgc apply`."""

import signal
import sys
from collections import Counter
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Annotated

from cyclopts import Parameter

from mkgc.audit.record import Event
from mkgc.cli.options import AllNamespaces, Filters, SettingsFlags, Switch, build_selection, create_reader
from mkgc.cli.terminal import BOLD, CYAN, RED, YELLOW, Terminal
from mkgc.documents import read_file
from mkgc.errors import Exit, MkgcError, SettingsError
from mkgc.model import Action
from mkgc.runtime import tasks
from mkgc.settings import Settings
from mkgc.text import pluralize
lazy from mkgc.audit.files import get_default_log_directory
lazy from mkgc.cache.clusters import ClusterSet
lazy from mkgc.cli.plan_output import print_plan, print_unevaluated_guards
lazy from mkgc.cli.progress import describe_sync, show_progress
lazy from mkgc.diagnostics.apply import ItemResult, ItemStatus, PlanExecutor
lazy from mkgc.diagnostics.plan import TERMINATING, Plan, build_plan, build_plan_policy, read_plan
lazy from mkgc.diagnostics.plan_document import SIZE_LIMIT, SavedPlan, convert_plan, parse_plan
lazy from mkgc.diagnostics.rbac import is_explicit_dry_run
lazy from mkgc.diagnostics.selection import Selection
lazy from mkgc.diagnostics.snapshot import list_unevaluated_guards

HEADINGS = ("RESULT", "WORKER", "NAMESPACE", "OBJECT", "DETAIL")


def apply(
    path: Annotated[Path | None, Parameter(name="FILE")] = None,
    /,
    *,
    yes: Annotated[Switch, Parameter(alias="-y")] = False,
    all_namespaces: AllNamespaces = False,
    filters: Filters = None,
    settings: SettingsFlags = None,
) -> int:
    """Delete exactly the mirrors of a plan, and release their quota.

    Parameters
    ----------
    path
        The saved output of mkgc plan -o json or -o yaml, or - for standard input. It needs no confirmation.
    yes
        Without FILE: apply the current plan with no confirmation.
    """
    reader, terminal = create_reader(settings, all_namespaces), Terminal()
    settings, selection = reader.settings, build_selection(filters, reader.settings)
    is_dry_run = is_explicit_dry_run(settings)
    saved_plan = None
    if path:
        saved_plan = _read_saved_plan(path)
        settings = saved_plan.merge_into(settings)
    elif not (yes or is_dry_run):
        if not (sys.stdin and sys.stdin.isatty()):
            raise SettingsError(
                "standard input is not a terminal. Pass --yes, or a file saved from mkgc plan."
            )
        plan = tasks.run(partial(read_plan, reader, selection))
        _print_changes(terminal, plan)
        if not plan.has_changes:
            terminal.print_paragraph("Nothing to apply.")
            return Exit.FAILED if plan.state_counts[TERMINATING] else plan.exit_code
        saved_plan = convert_plan(plan)
        _require_confirmation(saved_plan, selection)
    audit_log = settings.audit_log or get_default_log_directory()
    settings = settings.model_copy(update={"dry_run": is_dry_run, "once": True, "audit_log": audit_log})
    executor = _execute_plan(terminal, settings, selection, saved_plan)
    exit_code = _print_results(terminal, executor, selection, list_deleted=path is not None)
    if path:
        inspector = executor.app.controllers.inspector
        print_unevaluated_guards(terminal, list_unevaluated_guards(inspector, executor.unread_workers))
    elif exit_code is Exit.SUCCESS and any(map(selection.selects_worker, executor.unread_workers)):
        return Exit.WORKER_UNREADABLE
    return exit_code


def _read_saved_plan(path: Path) -> SavedPlan:
    if str(path) != "-":
        hint = "To select a job by name, pass --job."
        return parse_plan(read_file(path, f"plan {path}", SIZE_LIMIT, hint), f"plan {path}")
    data = sys.stdin.buffer.read(SIZE_LIMIT + 1) if sys.stdin else b""
    if len(data) > SIZE_LIMIT:
        raise SettingsError(f"the plan on standard input exceeds the limit of {SIZE_LIMIT // 2**20} MiB.")
    return parse_plan(data, "the plan on standard input")


def _print_changes(terminal: Terminal, plan: Plan) -> None:
    print_plan(terminal, plan, [row for row in plan.rows if row.state != Action.KEEP])
    terminal.print_paragraph()
    sys.stdout.flush()


def _require_confirmation(plan: SavedPlan, selection: Selection) -> None:
    kind_counts = Counter(item.kind for item in plan.list_deletions(selection))
    objects = ", ".join(pluralize(count, kind) for kind, count in kind_counts.items())
    changes = [f"delete {pluralize(kind_counts.total(), 'mirror')} ({objects})"] if kind_counts else []
    release_count = len(plan.list_releases(selection))
    changes += [f"release the quota of {pluralize(release_count, 'Workload')}"] if release_count else []
    question = f"{' and '.join(changes)} for the manager at {plan.manager.server}? [y/N] "
    print(question[0].upper() + question[1:], end="", file=sys.stderr, flush=True)
    if sys.stdin.buffer.readline().strip().lower() not in (b"y", b"yes"):
        raise MkgcError("the plan was not confirmed, so nothing was changed.")


def _execute_plan(
    terminal: Terminal, settings: Settings, selection: Selection, saved_plan: SavedPlan | None
) -> PlanExecutor:
    """Without `saved_plan`, one list of the fleet serves both to build the plan and to apply it."""
    overrides, duplicate_worker = {*selection.overrides}, selection.duplicate_worker
    if saved_plan:
        overrides.update(saved_plan.options.overrides)
        duplicate_worker = saved_plan.options.duplicate_cluster or ""
    executor = PlanExecutor(settings, build_plan_policy(settings, overrides, duplicate_worker), selection)

    async def load_plan(clusters: ClusterSet) -> SavedPlan:
        if saved_plan:
            return saved_plan
        plan = await build_plan(settings, clusters, selection)
        try:
            _print_changes(terminal, plan)
        except BrokenPipeError:
            raise MkgcError("standard output was closed, so nothing was changed.") from None
        return convert_plan(plan)

    def describe_progress() -> str:
        return executor.describe_progress() if executor.has_started else describe_sync(executor.app.clusters)

    # If the terminal is closed, shut down in order, so that every intent gets its outcome.
    if signal.getsignal(signal.SIGHUP) is signal.SIG_DFL:
        signal.signal(signal.SIGHUP, lambda *_: signal.raise_signal(signal.SIGTERM))
    tasks.run(partial(executor.run, load_plan, partial(show_progress, describe_progress)))
    if not executor.has_started:
        raise MkgcError("interrupted before the plan was applied, so nothing was changed.")
    return executor


def _print_results(
    terminal: Terminal, executor: PlanExecutor, selection: Selection, *, list_deleted: bool
) -> Exit:
    if not (executor.items or executor.quotas):
        flags = " ".join(selection.list_flags()) if list_deleted else ""
        terminal.print_paragraph(f"Nothing to apply{flags and ' for '}{flags}.")
        return Exit.SUCCESS
    settings = executor.app.settings
    results, quota_results = executor.list_item_results(), executor.list_quota_results()
    _print_items(terminal, [r for r in results if list_deleted or r.status is not ItemStatus.DELETED])
    for workload, cause, command, _ in quota_results:
        text = f"The quota of {workload.namespace}/{workload.name} was not released: {cause}."
        terminal.print_paragraph(text, YELLOW)
        terminal.print_verbatim(f"    {command}", CYAN)
    counts = Counter(result.status for result in results)
    others = "".join(f"; {count:,} {status}" for status, count in counts.items() if status != "deleted")
    if results:
        summary = f"Deleted {counts[ItemStatus.DELETED]:,} of {pluralize(len(results), 'mirror')}{others}."
        terminal.print_paragraph(summary, BOLD)
    if release_count := executor.app.recorder.totals[Event.QUOTA_RELEASED]:
        terminal.print_paragraph(f"Released the quota of {pluralize(release_count, 'Workload')}.", BOLD)
    elif executor.quotas and not quota_results:
        terminal.print_paragraph("No quota needed a release: no planned job looks active on the manager.")
    if not executor.is_complete:
        terminal.print_paragraph("Stopped early, by a signal or by --timeout. Run it again to continue.", RED)
    terminal.print_verbatim(f"Audit log: {settings.audit_log}")
    if settings.dry_run:
        terminal.print_paragraph("This was a dry run. Pass --no-dry-run to delete.")
        return Exit.SUCCESS if executor.is_complete else Exit.FAILED
    has_failed = any(r.remains for r in results) or any(r.is_failure for r in quota_results)
    return Exit.FAILED if has_failed or not executor.is_complete else Exit.SUCCESS


def _print_items(terminal: Terminal, results: Sequence[ItemResult]) -> None:
    if not results:
        return
    rows = [
        (status.value, item.cluster, item.namespace, f"{item.kind}/{item.name}", detail)
        for item, status, detail, _ in results
    ]
    terminal.print_table(HEADINGS, rows, {ItemStatus.FAILED: RED, ItemStatus.SKIPPED: YELLOW})
    if commands := dict.fromkeys(result.command for result in results if result.command):
        terminal.print_paragraph("To resolve these:")
        for command in commands:
            terminal.print_verbatim(f"    {command}", CYAN)
    terminal.print_paragraph()

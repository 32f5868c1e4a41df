"""`mkgc run --once`: list every cluster once, collect what is due, and summarise the result."""

import time
from collections import Counter
from dataclasses import dataclass

import anyio

from mkgc.app import App
from mkgc.audit.record import Event
from mkgc.controllers.deletion_tracker import State
from mkgc.errors import Exit
from mkgc.model import Action
from mkgc.text import pluralize

IDLE_TIMEOUT = 0.5
"""A pass ends when nothing has been due for this long, since one deletion can make another due."""


@dataclass(frozen=True)
class PassOutcome:
    recorded: Counter[Event]
    terminating_count: int
    undeleted_count: int
    held_count: int
    waiting_count: int
    unread_workers: dict[str, str]
    """The workers that could not be listed completely, and why."""
    partially_counted_workers: frozenset[str]
    is_complete: bool

    @property
    def exit_code(self) -> Exit:
        if not self.is_complete:
            return Exit.FAILED
        return Exit.WORKER_UNREADABLE if self.unread_workers else Exit.SUCCESS

    def format_summary(self, dry_run: bool) -> list[str]:
        recorded = self.recorded
        if dry_run:
            lines = [f"Dry run: would delete {pluralize(recorded[Event.WOULD_DELETE], 'mirror')}."]
        else:
            lines = [f"Deleted {pluralize(recorded[Event.DELETED], 'mirror')}."]
        details = {
            "already gone": recorded[Event.ABSENT],
            "not enforced": 0 if dry_run else recorded[Event.WOULD_DELETE],
            "still terminating": self.terminating_count,
            "due but not deleted": self.undeleted_count,
            "held by a guard": self.held_count,
            "left to Kueue for now": self.waiting_count,
        }
        if others := [f"{count:,} {text}" for text, count in details.items() if count]:
            lines.append(f"Others: {', '.join(others)}. mkgc plan shows what is left.")
        if recorded[Event.QUOTA_RELEASED]:
            lines.append(f"Released the quota of {pluralize(recorded[Event.QUOTA_RELEASED], 'Workload')}.")
        if recorded[Event.QUOTA_STRANDED]:
            lines.append(f"The quota of {pluralize(recorded[Event.QUOTA_STRANDED], 'Workload')} is stranded.")
        if names := ", ".join(sorted(self.partially_counted_workers)):
            lines.append(
                f"Guard breaker could not be evaluated outside --namespace on {names}: no permission."
            )
        lines += [
            f'Worker "{name}" could not be read: {error}' for name, error in self.unread_workers.items()
        ]
        if not self.is_complete:
            lines.append("Stopped before the end. The failed records say why; --timeout gives more time.")
        elif dry_run and recorded[Event.WOULD_DELETE]:
            lines.append("Pass --no-dry-run to delete.")
        return lines


async def run_single_pass(app: App) -> PassOutcome:
    """The outcome is not complete if the timeout expired or a signal arrived."""
    deadline = time.monotonic() + app.settings.timeout
    outcomes: list[PassOutcome] = []

    async def collect() -> None:
        is_complete = False
        try:
            await app.clusters.wait_for_cache_sync(app.settings.timeout)
            app.clusters.require_multikueue_check()
            with anyio.move_on_after(deadline - time.monotonic()):
                await wait_until_idle(app)
                await app.events.flush(deadline - time.monotonic())
            is_complete = not app.controllers.is_busy
        finally:
            outcomes.append(_build_outcome(app, is_complete))

    await app.run(collect)
    return outcomes[0] if outcomes else _build_outcome(app, is_complete=False)


async def wait_until_idle(app: App) -> None:
    busy_at = time.monotonic()
    while time.monotonic() < busy_at + IDLE_TIMEOUT:
        await anyio.sleep(IDLE_TIMEOUT / 10)
        if app.controllers.is_busy:
            busy_at = time.monotonic()


def _build_outcome(app: App, is_complete: bool) -> PassOutcome:
    findings = [f for f in app.evaluator.iterate_garbage() if app.enforcement.targets.selects_finding(f)]
    actions = Counter(finding.verdict.action for finding in findings)
    states = Counter(
        app.controllers.deletions[f.mirror.worker].reconciler.tracker.get(f.key, f).state
        for f in findings
        if f.verdict.action is Action.DELETE
    )
    terminating_count = states[State.TERMINATING] + states[State.STUCK]
    statuses = {name: worker.status for name, worker in app.clusters.store.workers.items()}
    return PassOutcome(
        app.recorder.totals,
        terminating_count=terminating_count,
        undeleted_count=states.total() - terminating_count - states[State.DRY_RUN] - states[State.SPARED],
        held_count=actions[Action.HOLD],
        waiting_count=actions[Action.WAIT],
        unread_workers={
            n: s.error or "it is not listed yet" for n, s in statuses.items() if not s.has_synced
        },
        partially_counted_workers=frozenset(app.controllers.inspector.partially_counted_workers),
        is_complete=is_complete,
    )

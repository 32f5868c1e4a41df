"""Reconciles one key on one worker: follows up earlier deletions, then confirms, records and deletes."""

import math
import time
from collections.abc import Sequence
from functools import partial

from mkgc.cache.worker_informers import WorkerInformers
from mkgc.controllers.deletion_tracker import Deletion, DeletionTracker, Delivery, State, Trigger
from mkgc.controllers.enforcement import Enforcement
from mkgc.controllers.live_reader import LiveReader
from mkgc.controllers.mirror_deleter import MirrorDeleter, has_grouped_pods
from mkgc.controllers.recorder import Recorder
from mkgc.controllers.write_gate import WriteGate
from mkgc.kinds import WORKLOAD
from mkgc.kube.errors import ClusterError
from mkgc.model import Action, Finding, ReconcileKey
from mkgc.policy.evaluator import Evaluator
from mkgc.runtime.controller import Result
from mkgc.runtime.priority_gate import PriorityGate

BATCH_SIZE = 16
"""The maximum number of mirrors that one live read confirms."""
POLL_INTERVAL = 2.0
"""For a terminating mirror that the cache does not show as terminating."""


class DeletionReconciler:
    def __init__(
        self,
        worker: WorkerInformers,
        evaluator: Evaluator,
        enforcement: Enforcement,
        gate: WriteGate,
        live_reader: LiveReader,
        recorder: Recorder,
        priority_gate: PriorityGate,
    ) -> None:
        self.tracker = DeletionTracker(recorder.record_mirror)
        self._deleter = MirrorDeleter(worker, evaluator.store, self.tracker, recorder, gate)
        self._worker = worker
        self._evaluator = evaluator
        self._enforcement = enforcement
        self._gate = gate
        self._live_reader = live_reader
        self._recorder = recorder
        self._priority_gate = priority_gate

    async def reconcile(self, key: ReconcileKey) -> Result:
        try:
            await self._follow_up(key)
            if batch := self._list_ready(key)[:BATCH_SIZE]:
                if not await self._attempt_to_delete(key, batch):
                    return Result(retry=True)
                if key in self.tracker.deletions or self._list_ready(key):
                    return Result(requeue_after=0)
            self._report_outage(key)
            return Result.requeue_at(self._get_follow_up_time(key))
        finally:
            if key not in self.tracker.deletions:
                self._recorder.finish_deletion(key, self._worker.name)

    def list_due(self, key: ReconcileKey, findings: Sequence[Finding]) -> list[Finding]:
        """Return those of this worker's `findings` that still need a request or a `would_delete` record."""
        finished_states = {State.TERMINATING, State.STUCK}
        if has_grouped_pods(findings):
            finished_states.add(State.MARKED_FINISHED)
        due = []
        for finding in findings:
            if finding.verdict.action is Action.DELETE and self._enforcement.targets.selects_finding(finding):
                state = self.tracker.get(key, finding).state
                is_simulated = state is State.DRY_RUN and not self._enforcement.is_finding_enforced(finding)
                if state not in finished_states and not is_simulated:
                    due.append(finding)
        return due

    async def _attempt_to_delete(self, key: ReconcileKey, batch: list[Finding]) -> bool:
        """Return False if the live read, or the last check, has stopped a part of the batch."""
        client, tracker = self._worker.get_client(), self.tracker
        attempt = 1 + max(tracker.get(key, finding).attempt or 0 for finding in batch)
        # Before the live read, so that nothing delays the requests after it.
        await client.rate_limiter.acquire(sum(map(self._enforcement.is_finding_enforced, batch)))
        self._check_job_watch(batch[0])
        confirmed, expires_at = await self._confirm_findings(key, batch, attempt)
        if not await self._confirm_other_copies(confirmed):
            return False
        enforced = []
        for finding in confirmed:
            if self._enforcement.is_finding_enforced(finding):
                tracker.confirm(key, finding, client.config.server, attempt)
                enforced.append(finding)
            else:
                tracker.apply(key, finding, Trigger.SIMULATED)
        if not enforced:
            return len(confirmed) == len(batch)
        await self._recorder.commit()
        check = partial(self._check_last, key, expires_at)
        cached = self._list_findings(key)
        is_complete = await self._deleter.delete_batch(key, enforced, cached, client, check)
        if any(not finding.mirror.is_workload for finding in enforced):
            self._priority_gate.record_progress()
        return is_complete and len(confirmed) == len(batch)

    async def _confirm_findings(
        self, key: ReconcileKey, batch: list[Finding], attempt: int
    ) -> tuple[list[Finding], float]:
        """Return the findings that a live read confirms, and when that read expires."""
        live_mirrors = [
            deletion.live_mirror
            for finding in self._list_findings(key)
            if (deletion := self.tracker.get(key, finding)).live_mirror
            and deletion.superseded_version == finding.mirror.version
        ]
        try:
            findings, expires_at = await self._live_reader.confirm_findings(
                key, self._worker.name, batch, live_mirrors
            )
        except ClusterError as error:
            for finding in batch:
                self.tracker.update(key, finding, attempt=attempt)
                self._deleter.record_failure(
                    key, finding, "unconfirmed", f"cannot read the manager Workload: {error}"
                )
            raise
        for finding in findings:
            if _is_in_use(finding):
                await self._deleter.spare(key, finding)
                if live_mirrors:
                    self._worker.restart_if_stale(WORKLOAD.group_kind, partial(self._has_due_findings, key))
        return [finding for finding in findings if finding.verdict.action is Action.DELETE], expires_at

    def _check_job_watch(self, finding: Finding) -> None:
        """A mirror Workload gets an owner once its job exists, so an unseen job means a silent watch."""
        mirror, job = finding.mirror, finding.owner.job if finding.owner else None

        def is_job_unseen() -> bool:
            entry = self._evaluator.store.get_entry(mirror.namespace, mirror.name)
            return entry is not None and mirror.worker not in entry.job_workers

        if job and mirror.admitted and mirror.job_name and not mirror.shared_job_key and is_job_unseen():
            self._worker.restart_if_stale(job.group_kind, is_job_unseen)

    async def _confirm_other_copies(self, findings: Sequence[Finding]) -> bool:
        """A duplicate is deleted only while a live read shows another copy running."""
        copies = {copy for finding in findings for copy in finding.copies}
        for copy in copies:
            if await self._live_reader.is_job_running(copy, terminating_counts=False):
                return True
        return not copies

    def _check_last(self, key: ReconcileKey, expires_at: float) -> set[str]:
        """Return the UIDs that may get a request now. The audit log or a request may have been slow."""
        if time.monotonic() >= expires_at:
            return set()
        ready = self._list_ready(key, blocking_actions=(Action.WAIT, Action.DELETE))
        return {finding.mirror.uid for finding in ready if self._enforcement.is_finding_enforced(finding)}

    def _list_ready(
        self, key: ReconcileKey, blocking_actions: Sequence[Action] = (Action.WAIT,)
    ) -> list[Finding]:
        """Return what may be attempted now. An intact mirror Workload with a blocking action stops jobs."""
        findings = self._list_findings(key)
        due = self.list_due(key, findings) if self._worker.worker.is_usable else []
        if not (due and self._gate.is_open()):
            return []
        for finding in findings:
            mirror, deletion = finding.mirror, self.tracker.get(key, finding)
            if mirror.is_workload and finding.verdict.action in blocking_actions and not mirror.terminating:
                is_marked = deletion.is_terminating or deletion.state is State.MARKED_FINISHED
                if not (is_marked or deletion.delivery is Delivery.ACCEPTED):
                    return [finding for finding in due if not finding.mirror.is_job]
        return due

    def _list_findings(self, key: ReconcileKey) -> list[Finding]:
        return self._evaluator.list_findings(key, self._worker.name, time.monotonic())

    def _has_due_findings(self, key: ReconcileKey) -> bool:
        return bool(self.list_due(key, self._list_findings(key)))

    async def _follow_up(self, key: ReconcileKey) -> None:
        """Advance the tracked deletions by what the cache shows, with a live read where it proves nothing."""
        cached_findings = None
        for deletion in self.tracker.list_deletions(key):
            if not self._evaluator.store.manager_status.has_synced:
                return
            if cached_findings is None:
                cached_findings = {finding.mirror.uid: finding for finding in self._list_findings(key)}
            finding, cached = deletion.finding, cached_findings.get(deletion.finding.mirror.uid)
            if not deletion.has_intent:
                if cached is None or _is_in_use(cached):
                    self.tracker.apply(key, finding, Trigger.DISCARDED)
            elif deletion.is_terminating and cached and cached.mirror.terminating:
                self.tracker.mark_terminating(key, finding, cached.mirror.finalizers, time.monotonic())
            elif cached is None or deletion.is_terminating:
                # A watch's DELETED proves nothing, since removing the origin label sends one too.
                if cached is None or time.monotonic() >= deletion.checked_at + POLL_INTERVAL:
                    await self._deleter.read_outcome(key, deletion, is_cached=cached is not None)
                    cached_findings = None
            elif _is_in_use(cached) or not self._enforcement.is_finding_enforced(cached):
                await self._deleter.spare(key, cached)
                cached_findings = None
            if time.monotonic() >= self._get_stuck_time(self.tracker.get(key, finding)):
                self.tracker.apply(key, finding, Trigger.TIMED_OUT)

    def _get_follow_up_time(self, key: ReconcileKey) -> float | None:
        deletions = [deletion for deletion in self.tracker.list_deletions(key) if deletion.is_terminating]
        if not (deletions and self._evaluator.store.manager_status.has_synced):
            return None
        deadline = min(map(self._get_stuck_time, deletions))
        watched_uids = {f.mirror.uid for f in self._list_findings(key) if f.mirror.terminating}
        if self._worker.worker.is_usable and any(d.finding.mirror.uid not in watched_uids for d in deletions):
            deadline = min(deadline, time.monotonic() + POLL_INTERVAL)
        return deadline if deadline < math.inf else None

    def _get_stuck_time(self, deletion: Deletion) -> float:
        if deletion.state is not State.TERMINATING:
            return math.inf
        return deletion.terminating_since + self._evaluator.policy.stuck_after

    def _report_outage(self, key: ReconcileKey) -> None:
        worker = self._worker.worker
        if not worker.is_usable and (error := worker.status.error):
            for finding in self.list_due(key, self._list_findings(key)):
                if self._enforcement.is_finding_enforced(finding) and self._gate.is_open():
                    self.tracker.record_failure(key, finding, ClusterError.code, error)


def _is_in_use(finding: Finding) -> bool:
    return finding.verdict.action in (Action.KEEP, Action.HOLD)

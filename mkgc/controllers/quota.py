"""Releases a manager Workload's stranded quota, by marking its job inactive."""

import time
from dataclasses import dataclass
from typing import Any

import anyio

from mkgc.audit.record import Event
from mkgc.cache.clusters import ClusterSet
from mkgc.controllers.enforcement import Enforcement
from mkgc.controllers.live_reader import LiveReader
from mkgc.controllers.other_shards import OtherShards
from mkgc.controllers.recorder import Recorder
from mkgc.controllers.write_gate import WriteGate
from mkgc.kinds import JOB_KINDS, JobKind, Json
from mkgc.kube.client import METADATA
from mkgc.kube.errors import ClusterError, has_status
from mkgc.kube.meta import decode_metadata
from mkgc.kube.resource import Resource
from mkgc.kube.response import decode
from mkgc.kueue.jobs import is_managed_by_multikueue, is_suspended
from mkgc.model import ReconcileKey, Workload
from mkgc.policy.evaluator import Evaluator
from mkgc.policy.quota import REJECTED_REPORT_DELAY, StrandedQuota, awaits_release
from mkgc.runtime.controller import Controller, Result
from mkgc.runtime.once import OnceSet
from mkgc.runtime.priority_gate import PriorityGate
from mkgc.runtime.workqueue import Backoff, WorkQueue

CONCURRENCY = 16
INITIAL_RECHECK_DELAY = 10.0
MAXIMUM_RECHECK_DELAY = 600.0
"""Kueue may still copy an active status that it read before the mirror was deleted."""
EXPECTED_CONFLICTS = 3
"""Kueue writes a job this often as it suspends it, so these conflicts are retried with no back-off."""
MAXIMUM_PRIORITY_WAIT = 10.0
DELAY_PER_QUEUED_KEY = 0.01
MAXIMUM_QUEUE_DELAY = 0.6
CHANGED = "the Workload has changed"


@dataclass(slots=True)
class Release:
    """The progress of one Workload's release. Only QuotaReconciler changes it."""

    stranded: StrandedQuota
    first_attempt_at: float | None = None
    conflict_count: int = 0
    has_intent: bool = False
    outcome_unknown: bool = False
    recheck_at: float = 0
    recheck_delay: float = INITIAL_RECHECK_DELAY
    cause: str = ""
    """Why the quota is stranded, once that is due to be reported."""
    is_deliberate: bool = False


class QuotaReconciler:
    def __init__(
        self,
        clusters: ClusterSet,
        evaluator: Evaluator,
        enforcement: Enforcement,
        gate: WriteGate,
        live_reader: LiveReader,
        recorder: Recorder,
        priority_gate: PriorityGate,
    ) -> None:
        queue = WorkQueue[ReconcileKey](concurrency=CONCURRENCY, backoff=Backoff(0.03, 2.0))
        self.controller = Controller("quota", queue, self.reconcile)
        self.releases: dict[ReconcileKey, dict[str, Release]] = {}
        """By key and Workload UID."""
        self._manager = clusters.manager
        self._other_shards = OtherShards(enforcement.settings, clusters)
        self._evaluator = evaluator
        self._enforcement = enforcement
        self._gate = gate
        self._live_reader = live_reader
        self._recorder = recorder
        self._priority_gate = priority_gate
        self._reported = OnceSet[str]()

    def covers_workload(self, key: ReconcileKey, workload: Workload) -> bool:
        """Whether a release is in progress or reported. If its job looks inactive, only Kueue can proceed."""
        release = self.releases.get(key, {}).get(workload.uid)
        return release is None or not release.recheck_at

    async def reconcile(self, key: ReconcileKey) -> Result:
        if not self._manager.status.has_synced:
            return Result()
        for uid, release in list(self.releases.get(key, {}).items()):
            if self._find_stranded(key, uid) is None:
                await self._end_release(key, release)
        results = []
        for stranded in self._evaluator.evaluate_key(key, time.monotonic()).stranded_quotas:
            if self._enforcement.targets.selects_quota(stranded):
                release = self.releases.setdefault(key, {}).setdefault(
                    stranded.workload.uid, Release(stranded)
                )
                release.stranded = stranded
                results.append(await self._advance(key, release))
        delays = [result.requeue_after for result in results if result.requeue_after is not None]
        return Result(min(delays, default=None), retry=any(result.retry for result in results))

    async def close(self) -> None:
        """At shutdown, give an outcome to each intent that has none."""
        for releases in self.releases.values():
            for release in releases.values():
                if release.outcome_unknown:
                    error = "mkgc stopped before it knew the result of the PATCH"
                    self._record_outcome(
                        Event.QUOTA_FAILED, release, "the job may have been marked inactive", error
                    )
                elif release.has_intent:
                    self._record_outcome(
                        Event.QUOTA_UNCHANGED, release, "mkgc stopped before a PATCH took effect"
                    )
        await self._other_shards.close()

    async def _advance(self, key: ReconcileKey, release: Release) -> Result:
        stranded, now = release.stranded, time.monotonic()
        deliberate_cause = self._find_deliberate_cause(stranded)
        if cause := stranded.obstacle or deliberate_cause:
            if now < stranded.report_at:
                return Result.requeue_at(stranded.report_at)
            release.recheck_at = 0
            self._report_stranded(
                release, cause, is_deliberate=bool(deliberate_cause or stranded.workload.keep)
            )
            return Result()
        if now < (due_at := max(stranded.release_at, release.recheck_at)):
            release.cause = ""
            return Result.requeue_at(due_at)
        await self._priority_gate.wait_until_idle(now + MAXIMUM_PRIORITY_WAIT)
        if not self._may_release(key, release):
            # A standby makes no attempt, so nothing else would clear a cause that has ended.
            release.cause = ""
            return Result()
        release.first_attempt_at = release.first_attempt_at or time.monotonic()
        try:
            pending = await self._release_quota(key, release)
        except ClusterError as error:
            if has_status(error, 409):
                release.conflict_count += 1
                if release.conflict_count <= EXPECTED_CONFLICTS:
                    return Result(requeue_after=0)
            elif time.monotonic() >= stranded.report_at:
                self._report_stranded(release, f"its job cannot be marked inactive: {error}", error.code)
            raise
        if pending:
            return await self._wait_for_kueue(release, pending)
        release.cause, release.recheck_at = "", time.monotonic() + release.recheck_delay
        release.recheck_delay = min(2 * release.recheck_delay, MAXIMUM_RECHECK_DELAY)
        return Result.requeue_at(release.recheck_at)

    async def _wait_for_kueue(self, release: Release, pending: str) -> Result:
        policy = self._evaluator.policy
        timeout = min(policy.stuck_after, max(policy.grace, REJECTED_REPORT_DELAY))
        release.recheck_at = 0
        if release.first_attempt_at and time.monotonic() >= release.first_attempt_at + timeout:
            self._report_stranded(release, pending)
        # Kueue suspends the jobs of a storm in turn, and reading them all again would slow it down.
        await anyio.sleep(min(len(self.controller.queue) * DELAY_PER_QUEUED_KEY, MAXIMUM_QUEUE_DELAY))
        return Result(retry=True)

    async def _release_quota(self, key: ReconcileKey, release: Release) -> str:
        """Return what the release still waits for, or an empty string if the job is inactive."""
        workload, client = release.stranded.workload, self._manager.get_client()
        kind, resource, job = await self._read_job(workload)
        status = _build_patch(kind, job) if is_managed_by_multikueue(kind, job) else None
        if status is None:
            self._close_intent(release, is_inactive=bool(job))
            return ""
        if not is_suspended(kind, job):
            return f"Kueue has not suspended its {kind.kind}"
        if pending := await self._confirm(release.stranded, resource):
            return pending
        await client.rate_limiter.acquire()
        if not release.has_intent and self._may_release(key, release):
            release.has_intent = True
            self._record(
                Event.QUOTA_INTENT, release, f"no worker runs {_describe_job(workload)}, which looks active"
            )
        await self._recorder.commit()
        if not self._may_release(key, release):
            return CHANGED
        path = resource.path(workload.namespace, job["metadata"]["name"])
        preconditions = {field: job["metadata"][field] for field in ("uid", "resourceVersion")}
        # Set before the request, in case it is cancelled.
        was_unknown, release.outcome_unknown = release.outcome_unknown, True
        try:
            patch = {"metadata": preconditions, "status": status}
            await client.write("PATCH", f"{path}/status", patch, accept=METADATA, skip_rate_limit=True)
        except ClusterError as error:
            release.outcome_unknown = was_unknown or error.outcome_unknown
            # The next attempt reads the job, which settles a conflict or a lost response.
            is_refused = not (error.outcome_unknown or has_status(error, 409))
            if is_refused and self._reported.add(workload.uid, (Event.QUOTA_FAILED, error.code)):
                self._record(Event.QUOTA_FAILED, release, "the PATCH of the job's status failed", str(error))
            raise
        self._record_released(release)
        return ""

    async def _read_job(self, workload: Workload) -> tuple[JobKind, Resource, Json]:
        """Return the kind, its resource, and the object or an empty one if this Workload's job is gone."""
        reference = workload.job
        assert reference
        kind = JOB_KINDS[reference.group_kind]
        resource = Resource(kind.group, reference.api_version.rpartition("/")[2], kind.plural, kind.kind)
        body = await self._manager.get_client().read(resource, workload.namespace, reference.name)
        job = decode(body, dict[str, Any]) if body and decode_metadata(body).uid == reference.uid else {}
        return kind, resource, job

    async def _confirm(self, stranded: StrandedQuota, resource: Resource) -> str:
        """Return what live reads show to be in the way, or an empty string."""
        for mirror in stranded.recreated_jobs:
            job, kind = await self._live_reader.get_job(mirror), JOB_KINDS.get(mirror.resource.group_kind)
            if job is not None and not (kind and is_suspended(kind, job) and not _build_patch(kind, job)):
                return f"the job that Kueue created again on {mirror.worker} may be running"
        workload = stranded.workload
        for worker in stranded.unverified_workers:
            if await self._live_reader.has_uncached_job(worker, workload):
                return f"its job is on {worker}, although the watch has not reported it"
        if workers := await self._other_shards.find_job(resource, workload):
            return f"its job is on {', '.join(workers)}, which --cluster leaves out"
        live = await self._live_reader.get_workload(workload.namespace, workload.name)
        is_same = live is not None and live.uid == workload.uid and not live.keep
        return "" if is_same and awaits_release(live, self._evaluator.store.check_names) else CHANGED

    async def _end_release(self, key: ReconcileKey, release: Release) -> None:
        workload = release.stranded.workload
        is_inactive = False
        if release.outcome_unknown:
            kind, _, job = await self._read_job(workload)
            is_inactive = bool(job) and _build_patch(kind, job) is None
        self._close_intent(release, is_inactive=is_inactive)
        self._reported.clear(workload.uid)
        del self.releases[key][workload.uid]
        if not self.releases[key]:
            del self.releases[key]

    def _close_intent(self, release: Release, *, is_inactive: bool) -> None:
        if release.outcome_unknown and is_inactive:
            self._record_released(release, "the response was lost, and a later read showed the job inactive")
        elif release.outcome_unknown:
            error = "the response was lost, and the job has changed since"
            self._record_outcome(Event.QUOTA_FAILED, release, "the job may have been marked inactive", error)
        elif release.has_intent:
            self._record_outcome(
                Event.QUOTA_UNCHANGED, release, "no PATCH took effect, and none is needed now"
            )

    def _find_stranded(self, key: ReconcileKey, uid: str) -> StrandedQuota | None:
        evaluation = self._evaluator.evaluate_key(key, time.monotonic())
        return next(
            (stranded for stranded in evaluation.stranded_quotas if stranded.workload.uid == uid), None
        )

    def _may_release(self, key: ReconcileKey, release: Release) -> bool:
        """The last check. Nothing may await between it and the request."""
        stranded = self._find_stranded(key, release.stranded.workload.uid)
        if stranded is None or stranded.obstacle or self._find_deliberate_cause(stranded):
            return False
        return self._gate.is_open()

    def _find_deliberate_cause(self, stranded: StrandedQuota) -> str:
        if not self._enforcement.is_enforced(stranded.workload.namespace, stranded.reason):
            return "this is a dry run"
        return "" if self._enforcement.settings.release_quota else "--no-release-quota is set"

    def _report_stranded(
        self, release: Release, cause: str, code: str = "", *, is_deliberate: bool = False
    ) -> None:
        release.cause, release.is_deliberate = cause, is_deliberate
        if self._gate.is_open() and self._reported.add(release.stranded.workload.uid, code or cause):
            self._record(
                Event.QUOTA_STRANDED, release, f"the Workload is evicted and still holds quota, but {cause}"
            )

    def _record_released(self, release: Release, error: str | None = None) -> None:
        job = _describe_job(release.stranded.workload)
        evidence = f"no worker runs {job}, so it was marked inactive on the manager"
        self._record_outcome(Event.QUOTA_RELEASED, release, evidence, error)

    def _record_outcome(
        self, event: Event, release: Release, evidence: str, error: str | None = None
    ) -> None:
        release.has_intent = release.outcome_unknown = False
        self._record(event, release, evidence, error)

    def _record(self, event: Event, release: Release, evidence: str, error: str | None = None) -> None:
        self._recorder.record_quota(event, release.stranded, evidence, error)


def _build_patch(kind: JobKind, job: Json) -> Json | None:
    return kind.build_inactive_patch(job.get("status") or {}) if kind.build_inactive_patch else None


def _describe_job(workload: Workload) -> str:
    assert workload.job
    return f"{workload.job.kind} {workload.job.name}"

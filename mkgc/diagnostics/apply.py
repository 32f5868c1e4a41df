"""Applies a plan through the daemon's controllers, which are limited to its UIDs and verdicts."""

import time
from collections.abc import Awaitable, Callable, Coroutine
from enum import StrEnum
from functools import partial
from typing import Any, NamedTuple

import anyio

from mkgc.app import App
from mkgc.audit.record import Event
from mkgc.cache.clusters import ClusterSet
from mkgc.controllers.enforcement import Targets
from mkgc.controllers.recorder import Observer
from mkgc.diagnostics.plan import ManagerIdentity, get_manager_identity
from mkgc.diagnostics.plan_document import PlannedMirror, PlannedQuota, SavedPlan
from mkgc.diagnostics.selection import Selection
from mkgc.diagnostics.snapshot import build_fleet_scope, list_unread_workers, wait_for_fleet
from mkgc.errors import SettingsError
from mkgc.model import Action, Finding, Reason, Workload
from mkgc.policy.inputs import Policy
from mkgc.policy.quota import StrandedQuota
from mkgc.remediation import CommandBuilder
from mkgc.runtime.tasks import run_in_background
from mkgc.settings import Settings
from mkgc.single_pass import wait_until_idle

TERMINATION_TIMEOUT = 35.0
"""Seconds to wait for terminating objects. A pod's default termination grace period is 30 s."""
POLL_INTERVAL = 0.1

type MirrorId = tuple[str, str]
"""A worker's name and a UID."""


class ItemStatus(StrEnum):
    DELETED = "deleted"
    ABSENT = "already gone"
    REPLACED = "replaced"
    DRY_RUN = "dry run"
    SKIPPED = "skipped"
    TERMINATING = "terminating"
    FAILED = "failed"


class ItemResult(NamedTuple):
    item: PlannedMirror
    status: ItemStatus
    detail: str = ""
    command: str = ""

    @property
    def remains(self) -> bool:
        return self.status not in (ItemStatus.DELETED, ItemStatus.ABSENT, ItemStatus.REPLACED)


class QuotaResult(NamedTuple):
    """A Workload whose quota is still stranded."""

    workload: Workload
    cause: str
    command: str
    is_failure: bool


class PlanExecutor(Observer):
    def __init__(self, settings: Settings, policy: Policy, selection: Selection) -> None:
        """`settings.once` must be set. Nothing is selected until `run` has checked the plan."""
        targets = Targets(self._selects_finding, self._selects_quota, self._selects_workload)
        self.app = App(
            settings, scope=build_fleet_scope(settings), policy=policy, targets=targets, copy_to_stdout=False
        )
        self.app.recorder.observers.append(self)
        self.items: dict[MirrorId, PlannedMirror] = {}
        self.quotas: list[PlannedQuota] = []
        self.unread_workers: dict[str, str] = {}
        self.has_started = False
        self.is_complete = False
        self._selection = selection
        self._commands = CommandBuilder(settings)
        self._reasons_by_workload_uid: dict[str | None, Reason] = {}
        self._last_records: dict[MirrorId, tuple[Event, Finding, str]] = {}
        self._terminating: set[MirrorId] = set()
        """The mirrors that began to terminate during this run and still exist."""

    async def run(
        self,
        load_plan: Callable[[ClusterSet], Awaitable[SavedPlan]],
        show_progress: Callable[[], Coroutine[Any, Any, None]],
    ) -> None:
        """`load_plan` is called when every cluster has been listed. Returns early on SIGINT or SIGTERM."""
        await self.app.run(partial(self._execute, load_plan, show_progress))

    def describe_progress(self) -> str:
        totals = self.app.recorder.totals
        suffix = f"; waiting for {len(self._terminating):,} to terminate" if self._terminating else ""
        return f"Deleted {totals[Event.DELETED] + totals[Event.ABSENT]:,} of {len(self.items):,}{suffix}..."

    def observe_mirror(self, event: Event, finding: Finding, detail: str) -> None:
        mirror_id = (finding.mirror.worker, finding.mirror.uid)
        self._last_records[mirror_id] = (event, finding, detail)
        if event is Event.TERMINATING and not finding.mirror.terminating:
            self._terminating.add(mirror_id)
        elif event is not Event.STUCK:
            self._terminating.discard(mirror_id)

    def list_item_results(self) -> list[ItemResult]:
        """Call after `run`."""
        store, now = self.app.clusters.store, time.monotonic()
        mirrors = [mirror for worker in store.workers.values() for mirror in worker.iterate_mirrors()]
        names = {(m.worker, m.resource.kind, m.namespace, m.name) for m in mirrors}
        remaining_ids = {(m.worker, m.uid) for m in mirrors} & self.items.keys()
        namespaces = {self.items[mirror_id].namespace for mirror_id in remaining_ids}
        findings = {
            (finding.mirror.worker, finding.mirror.uid): finding
            for key in store.list_keys()
            if key[0] in namespaces
            and any((m.worker, m.uid) in remaining_ids for e in store.list_entries(key) for m in e.mirrors)
            for finding in self.app.evaluator.evaluate_key(key, now).findings
        }
        results = []
        for mirror_id, item in self.items.items():
            if result := self._get_recorded_result(item):
                results.append(result)
            elif mirror_id in remaining_ids:
                results.append(self._get_remaining_result(item, findings.get(mirror_id)))
            else:
                is_replaced = (item.cluster, item.kind, item.namespace, item.name) in names
                results.append(self._get_missing_result(item, is_replaced))
        return results

    def list_quota_results(self) -> list[QuotaResult]:
        """Call after `run`."""
        planned_uids = {quota.workload_uid for quota in self.quotas}
        return [
            QuotaResult(
                release.stranded.workload,
                release.cause or release.stranded.obstacle or "the release is not due, or did not finish",
                self._commands.build_for_quota(release.stranded),
                is_failure=uid in planned_uids,
            )
            for releases in self.app.controllers.quota.releases.values()
            for uid, release in releases.items()
            # With a recheck time, the job looks inactive and Kueue frees the quota.
            if not release.recheck_at
        ]

    async def _execute(
        self,
        load_plan: Callable[[ClusterSet], Awaitable[SavedPlan]],
        show_progress: Callable[[], Coroutine[Any, Any, None]],
    ) -> None:
        app = self.app
        async with run_in_background(show_progress):
            await wait_for_fleet(app.settings, app.clusters)
        plan = await load_plan(app.clusters)
        _check_manager(plan.manager, get_manager_identity(app.clusters))
        self.unread_workers = list_unread_workers(app.clusters.store)
        self.items = {(item.cluster, item.uid): item for item in plan.list_deletions(self._selection)}
        self.quotas = plan.list_releases(self._selection)
        self._reasons_by_workload_uid = {item.workload_uid: item.reason for item in self.items.values()}
        self._reasons_by_workload_uid |= {quota.workload_uid: quota.reason for quota in self.quotas}
        self.has_started = True
        # This queues every key again, now that it can be selected.
        app.clusters.store.notify_status_change()
        deadline = time.monotonic() + app.settings.timeout
        async with run_in_background(show_progress):
            with anyio.move_on_after(app.settings.timeout):
                await wait_until_idle(app)
                if self._terminating:
                    with anyio.move_on_after(TERMINATION_TIMEOUT):
                        while self._terminating:
                            await anyio.sleep(POLL_INTERVAL)
                    await wait_until_idle(app)
                await app.events.flush(deadline - time.monotonic())
        self.is_complete = not app.controllers.is_busy

    def _selects_finding(self, finding: Finding) -> bool:
        mirror = finding.mirror
        item = self.items.get((mirror.worker, mirror.uid))
        if item is None or item.reason is not finding.verdict.reason:
            return False
        return not self._has_unplanned_workload(finding)

    def _has_unplanned_workload(self, finding: Finding) -> bool:
        """A job is deleted only after its mirror Workload, which may have been re-created since the plan."""
        job = finding.mirror
        return job.is_job and any(
            m.is_workload
            and m.worker == job.worker
            and not m.terminating
            and (m.worker, m.uid) not in self.items
            for entry in self.app.clusters.store.list_entries(finding.key)
            for m in entry.mirrors
        )

    def _selects_quota(self, stranded: StrandedQuota) -> bool:
        return self._reasons_by_workload_uid.get(stranded.workload.uid) is stranded.reason

    def _selects_workload(self, workload: Workload) -> bool:
        return workload.uid in self._reasons_by_workload_uid

    def _get_recorded_result(self, item: PlannedMirror) -> ItemResult | None:
        if (item.cluster, item.uid) not in self._last_records:
            return None
        event, finding, detail = self._last_records[item.cluster, item.uid]
        match event:
            case Event.DELETED:
                return ItemResult(item, ItemStatus.DELETED)
            case Event.ABSENT:
                return ItemResult(item, ItemStatus.ABSENT)
            case Event.WOULD_DELETE:
                return ItemResult(item, ItemStatus.DRY_RUN, "it would be deleted")
            case Event.TERMINATING | Event.STUCK:
                command = self._commands.build_for_finalizers(finding.mirror, detail.split())
                return ItemResult(item, ItemStatus.TERMINATING, f"finalizers: {detail or 'none'}", command)
            case Event.FAILED:
                return ItemResult(item, ItemStatus.FAILED, detail)
            case Event.SPARED:
                return ItemResult(item, ItemStatus.SKIPPED, detail or _describe_change(finding))
        return None

    def _get_remaining_result(self, item: PlannedMirror, finding: Finding | None) -> ItemResult:
        if finding and (finding.verdict.action, finding.verdict.reason) != (Action.DELETE, item.reason):
            command = self._commands.build_for_hold(finding)
            return ItemResult(item, ItemStatus.SKIPPED, _describe_change(finding), command)
        if finding and self._has_unplanned_workload(finding):
            return ItemResult(item, ItemStatus.SKIPPED, "its mirror Workload is not in the plan")
        return ItemResult(item, ItemStatus.FAILED, "its deletion did not finish")

    def _get_missing_result(self, item: PlannedMirror, is_replaced: bool) -> ItemResult:
        worker = self.app.clusters.store.workers.get(item.cluster)
        if worker is None:
            cause = f"the worker has no MultiKueueCluster; pass --worker-context {item.cluster}=CONTEXT"
            return ItemResult(item, ItemStatus.FAILED, cause)
        if not worker.status.has_synced_kind((item.api_version.rpartition("/")[0], item.kind)):
            return ItemResult(item, ItemStatus.FAILED, f"the worker could not be read: {worker.status.error}")
        if is_replaced:
            return ItemResult(
                item, ItemStatus.REPLACED, "skipped: the object of this name has another UID now"
            )
        return ItemResult(item, ItemStatus.ABSENT)


def _describe_change(finding: Finding) -> str:
    verdict = finding.verdict
    return f"the verdict has changed to {verdict.action} ({verdict.reason}): {verdict.evidence}"


def _check_manager(planned: ManagerIdentity, actual: ManagerIdentity) -> None:
    if planned.server != actual.server:
        raise SettingsError(
            f"the plan is for the manager at {planned.server}, not {actual.server}. Pass its --context."
        )
    if planned.origin != actual.origin:
        raise SettingsError(
            f'the plan is for origin "{planned.origin}", but the origin is "{actual.origin}".'
        )
    if (
        planned.cluster_uids
        and actual.cluster_uids
        and {*planned.cluster_uids}.isdisjoint(actual.cluster_uids)
    ):
        raise SettingsError(
            f"the plan is for another manager: {actual.server} has none of its MultiKueueClusters. "
            "Run mkgc plan again."
        )

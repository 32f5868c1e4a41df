"""Sends the requests for confirmed findings on one worker, and gives their results to the tracker."""

import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

import anyio

from mkgc.cache.store import Store
from mkgc.cache.worker_informers import WorkerInformers
from mkgc.controllers import mirror_requests
from mkgc.controllers.deletion_tracker import Deletion, DeletionTracker, Delivery, State, Trigger
from mkgc.controllers.mirror_requests import OutdatedMirrorError, Removal
from mkgc.controllers.recorder import Recorder
from mkgc.controllers.write_gate import WriteGate
from mkgc.errors import MkgcError
from mkgc.kinds import WORKLOAD
from mkgc.kube.client import Client
from mkgc.kube.errors import ClusterError
from mkgc.kueue.names import RESOURCE_IN_USE
from mkgc.model import ORPHAN_FINALIZER, Finding, ReconcileKey

NO_LONGER_A_MIRROR = "it is no longer a mirror of this manager"


@dataclass(slots=True)
class _Batch:
    key: ReconcileKey
    cached: Sequence[Finding]
    client: Client
    check_last: Callable[[], set[str]]
    errors: list[MkgcError] = field(default_factory=list)
    is_complete: bool = True


class MirrorDeleter:
    def __init__(
        self,
        worker: WorkerInformers,
        store: Store,
        tracker: DeletionTracker,
        recorder: Recorder,
        gate: WriteGate,
    ) -> None:
        self._worker = worker
        self._store = store
        self._tracker = tracker
        self._recorder = recorder
        self._gate = gate

    async def delete_batch(
        self,
        key: ReconcileKey,
        findings: Sequence[Finding],
        cached: Sequence[Finding],
        client: Client,
        check_last: Callable[[], set[str]],
    ) -> bool:
        """`check_last` returns the UIDs that may get a request. Return False if a mirror got none."""
        batch = _Batch(key, cached, client, check_last)
        workloads = [finding for finding in findings if finding.mirror.is_workload]
        jobs = [finding for finding in findings if not finding.mirror.is_workload]
        # The Workload is first: otherwise the worker marks it Finished, and Kueue copies that to the manager.
        await self._delete_all(batch, workloads)
        if jobs and not await self._has_uncached_workload(batch, jobs):
            await self._delete_all(batch, jobs)
        if batch.errors:
            raise max(batch.errors, key=lambda error: getattr(error, "retry_after", 0))
        return batch.is_complete

    async def spare(self, key: ReconcileKey, finding: Finding) -> None:
        """`finding` has the verdict that stops the deletion. An earlier DELETE may have arrived even so."""
        deletion = self._tracker.get(key, finding)
        was_sent = deletion.has_intent and deletion.delivery is not Delivery.NONE
        if was_sent and not await self.read_outcome(key, deletion, is_cached=True):
            return
        note = "it had been marked Finished" if deletion.state is State.MARKED_FINISHED else None
        self._tracker.apply(key, finding, Trigger.FOUND_IN_USE, note)

    async def read_outcome(self, key: ReconcileKey, deletion: Deletion, *, is_cached: bool) -> bool:
        """Record what a live read of the mirror shows. Return True if it is an intact mirror."""
        if not self._worker.worker.is_usable:
            return False
        client, finding, tracker = self._worker.get_client(), deletion.finding, self._tracker
        # An upgrade may have removed the version in which the mirror was seen.
        resource = self._worker.resources.get(finding.mirror.resource.group_kind)
        if client.config.server != deletion.server:
            tracker.apply(key, finding, Trigger.DISCARDED, "the worker now points at another cluster")
        elif resource is None:
            tracker.apply(
                key, finding, Trigger.DISCARDED, f"the worker no longer serves {finding.mirror.resource.kind}"
            )
        elif (metadata := await mirror_requests.get_metadata(client, finding.mirror, resource)) is None:
            self._mark_gone(key, finding)
        elif metadata.deletion_timestamp:
            tracker.mark_terminating(key, finding, metadata.finalizers, time.monotonic())
        elif deletion.is_terminating:
            tracker.apply(key, finding, Trigger.FOUND_RESTORED)
        elif is_cached:
            return True
        else:
            tracker.apply(key, finding, Trigger.FOUND_IN_USE, NO_LONGER_A_MIRROR)
            tracker.apply(key, finding, Trigger.DISCARDED)
        return False

    def record_failure(self, key: ReconcileKey, finding: Finding, code: str, error: str) -> None:
        self._tracker.record_failure(key, finding, code, error)
        self._recorder.count_failure(self._worker.name, code)

    async def _has_uncached_workload(self, batch: _Batch, jobs: Sequence[Finding]) -> bool:
        """The watch of Workloads can lag behind that of jobs, so the cache proves no absence."""
        names = {
            f.workload_name for f in jobs if f.mirror.is_job and f.workload_name in f.mirror.workload_names
        }
        names -= {finding.mirror.name for finding in batch.cached if finding.mirror.is_workload}
        resource, origin = self._worker.resources[WORKLOAD.group_kind], self._worker.config.origin
        try:
            for name in names:
                if await mirror_requests.has_mirror(batch.client, resource, batch.key[0], name, origin):
                    batch.is_complete = False
                    return True
        except MkgcError as error:
            for finding in jobs:
                self._handle_error(batch, finding, error)
            return True
        return False

    async def _delete_all(self, batch: _Batch, findings: Sequence[Finding]) -> None:
        if len(findings) == 1:
            await self._delete_one(batch, findings[0])
        elif findings:
            async with anyio.create_task_group() as group:
                for finding in findings:
                    group.start_soon(self._delete_one, batch, finding)

    async def _delete_one(self, batch: _Batch, finding: Finding) -> None:
        mirror, key = finding.mirror, batch.key
        try:
            if mirror.is_workload and mirror.in_pod_group and has_grouped_pods(batch.cached):
                await self._mark_finished(batch, finding)
            elif self._may_send(batch, finding):
                await self._send_delete(batch, finding)
        except OutdatedMirrorError as conflict:
            batch.is_complete = False
            if conflict.origin != self._worker.config.origin or conflict.live_mirror.is_child:
                self._tracker.apply(key, finding, Trigger.FOUND_IN_USE, NO_LONGER_A_MIRROR)
                self._store.add_tombstone(mirror, time.monotonic())
            else:
                version = next((f.mirror.version for f in batch.cached if f.mirror.uid == mirror.uid), "")
                self._tracker.update(
                    key, finding, live_mirror=conflict.live_mirror, superseded_version=version
                )
        except MkgcError as error:
            self._handle_error(batch, finding, error)

    def _may_send(self, batch: _Batch, finding: Finding) -> bool:
        """The last check. Nothing may await between it and the request."""
        is_allowed = finding.mirror.uid in batch.check_last()
        batch.is_complete &= is_allowed
        return is_allowed

    async def _mark_finished(self, batch: _Batch, finding: Finding) -> None:
        if patch := await mirror_requests.build_finished_patch(batch.client, finding.mirror):
            if not self._may_send(batch, finding):
                return
            await mirror_requests.patch_status(batch.client, finding.mirror, patch)
        self._tracker.apply(batch.key, finding, Trigger.MARKED_FINISHED)

    async def _send_delete(self, batch: _Batch, finding: Finding) -> None:
        key, mirror, tracker = batch.key, finding.mirror, self._tracker
        # A deletion in progress needs no second one, unless it would leave the pods or wait for Kueue.
        if (
            mirror.terminating
            and (RESOURCE_IN_USE if mirror.is_workload else ORPHAN_FINALIZER) not in mirror.finalizers
        ):
            tracker.mark_terminating(key, finding, mirror.finalizers, time.monotonic())
            return
        previous = tracker.get(key, finding).delivery
        # Set before the request, in case it is cancelled.
        tracker.update(key, finding, delivery=max(previous, Delivery.UNKNOWN))
        try:
            result = await mirror_requests.delete_mirror(batch.client, mirror)
        except MkgcError as error:
            if not getattr(error, "outcome_unknown", False):
                tracker.update(key, finding, delivery=previous)
            raise
        tracker.update(
            key, finding, delivery=previous if result is Removal.ALREADY_GONE else Delivery.ACCEPTED
        )
        remaining = None if isinstance(result, Removal) else result
        if remaining and mirror.is_workload and RESOURCE_IN_USE in remaining.finalizers:
            await batch.client.rate_limiter.acquire()
            if not self._gate.is_open():
                batch.is_complete = False
                return
            remaining = await mirror_requests.remove_finalizer(batch.client, mirror, remaining)
        if remaining:
            tracker.mark_terminating(key, finding, remaining.finalizers, time.monotonic())
        else:
            self._mark_gone(key, finding)

    def _mark_gone(self, key: ReconcileKey, finding: Finding) -> None:
        self._tracker.apply(key, finding, Trigger.FOUND_GONE)
        self._store.add_tombstone(finding.mirror, time.monotonic())

    def _handle_error(self, batch: _Batch, finding: Finding, error: MkgcError) -> None:
        self._worker.handle_request_error(error)
        self.record_failure(batch.key, finding, getattr(error, "code", ClusterError.code), str(error))
        batch.errors.append(error)


def has_grouped_pods(findings: Sequence[Finding]) -> bool:
    return any(finding.mirror.in_pod_group and not finding.mirror.is_workload for finding in findings)

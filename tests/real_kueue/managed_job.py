"""One job of any type under a real Kueue: the actions of its user, and the state that results."""

import itertools

from mkgc.sandbox import workloads
from mkgc.sandbox.workloads import is_condition_true
from tests.real_kueue.driver import set_check
from tests.real_kueue.simulation import contains, is_suspended
from tests.support.waiting import wait_until

TIMEOUT = 60
_SEQUENCE = itertools.count()


class ManagedJob:
    def __init__(self, fleet, simulation, job_type):
        self._fleet, self._simulation, self.type = fleet, simulation, job_type
        # Part of the name of each of the job's objects, and of no other object.
        self.id = f"k{next(_SEQUENCE):04}-"
        self._objects = job_type.build(self.id + job_type.name.lower(), fleet.namespace)
        # An external framework's own integration creates its Workloads and frees their quota.
        self.is_external = job_type.kind == "PipelineRun"

    async def start(self):
        """Create the job, and wait until it runs on a worker and is active on the manager."""
        manager = self._fleet.manager
        created = [await manager.create(obj) for obj in self._objects]
        if self.is_external:
            await manager.create(workloads.build_workload(*created))
        if self.type.name == "elastic-Job":
            # Kueue never applies a scale-up to the worker if it is made before the manager Job is resumed.
            await self._wait_until(lambda: self._has_status({"active": 1}) and self._is_admitted())
            await manager.patch(created[0], {"spec": {"parallelism": 2}})
        await self.wait_until_running()

    async def reject(self):
        for workload in self.list_workloads():
            await set_check(self._fleet, workload, "Rejected")

    async def deactivate(self):
        for workload in self.list_workloads():
            await self._fleet.manager.patch(workload, {"spec": {"active": False}})

    async def complete(self, ray_dashboard):
        """Make the job succeed on its worker."""
        for worker in self._fleet.workers.values():
            for job in self._list_objects(worker.name, self.type.kind):
                if self.type.succeeded:
                    await worker.patch_status(job, self.type.succeeded)
                elif self.type.kind == "RayJob":
                    ray_dashboard.succeeded_job_ids.add(job["status"]["jobId"])
            if self.type.kind != "RayJob":
                for pod in self._list_objects(worker.name, "Pod"):
                    await worker.patch_status(pod, {"phase": "Succeeded"})

    async def delete(self):
        for obj in self._objects:
            await self._fleet.manager.delete(obj)
        if self.type.name == "pod-group":
            # Kueue waits for replacements of a group's pods until its Workload is deleted too.
            for workload in self.list_workloads():
                await self._fleet.manager.delete(workload)

    def list_workloads(self):
        """List the manager's Workloads, except the replaced slices of an elastic job."""
        replaced = {"conditions": [{"type": "Finished", "reason": "WorkloadSliceReplaced"}]}
        return [
            w for w in self._list_objects("manager", "Workload") if not contains(w.get("status"), replaced)
        ]

    def list_manager_jobs(self):
        return self._list_objects("manager", self.type.kind)

    def get_leftovers(self):
        """Return the kinds that remain on a worker, and "quota" or "Finished" for the manager's Workloads."""
        leftovers = {
            kind
            for worker_name in self._fleet.workers
            for kind in ("Workload", "Pod", self.type.kind)
            if self._list_objects(worker_name, kind)
        }
        for workload in self.list_workloads():
            if is_condition_true(workload, "Finished"):
                leftovers.add("Finished")
            elif is_condition_true(workload, "QuotaReserved") and not self.is_external:
                leftovers.add("quota")
        return leftovers

    async def wait_until_running(self):
        def is_running():
            is_active = self._has_status(self.type.running)
            return is_active and self._is_admitted() and self.count_running_pods() == self.type.pod_count

        await self._wait_until(is_running)

    async def wait_for_leftovers(self, *expected, ignored=frozenset()):
        await self._wait_until(lambda: self.get_leftovers() - ignored, set(expected))

    def _has_status(self, expected):
        jobs = self.list_manager_jobs()
        return jobs and all(contains(job.get("status"), expected) and not is_suspended(job) for job in jobs)

    def _is_admitted(self):
        live_workloads = self.list_workloads()
        return live_workloads and all(
            is_condition_true(w, "Admitted") and not is_condition_true(w, "Evicted") for w in live_workloads
        )

    def count_running_pods(self):
        pods = [pod for name in self._fleet.workers for pod in self._list_objects(name, "Pod")]
        return sum(
            p["status"]["phase"] == "Running" and "deletionTimestamp" not in p["metadata"] for p in pods
        )

    def _list_objects(self, cluster_name, kind):
        return self._simulation.list_objects(cluster_name, kind, self.id)

    async def _wait_until(self, probe, *expected):
        try:
            await wait_until(probe, *expected, timeout=TIMEOUT, step=0.1)
        except AssertionError as error:
            for cluster in self._fleet.sandbox.clusters:
                for kind in dict.fromkeys(("Workload", self.type.kind, "Pod")):
                    for obj in self._list_objects(cluster.name, kind):
                        error.add_note(f"{cluster.name} {kind} {_describe_object(obj)}")
            raise


def _describe_object(obj):
    metadata, status = obj["metadata"], dict(obj.get("status", {}))
    conditions = [f"{c['type']}={c['status']}({c.get('reason')})" for c in status.pop("conditions", [])]
    status.pop("admission", None)
    deletion = metadata.get("deletionTimestamp") and f"terminating, finalizers {metadata.get('finalizers')}"
    return f"{metadata['name']}: {deletion or ''} {' '.join(conditions)} {str(status)[:500]}"

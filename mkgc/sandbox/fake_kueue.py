"""A fake Kueue: each call performs one of Kueue's steps, and nothing happens between calls.

It therefore never deletes garbage, like a Kueue that is down, lagging, or ignoring a rejected Workload.
"""

import asyncio
from collections.abc import AsyncIterator, Callable, Iterable, Sequence
from contextlib import AsyncExitStack, asynccontextmanager
from dataclasses import dataclass
from typing import Any

import yaml

from mkgc.sandbox import jobs, workloads
from mkgc.sandbox.client import JSON_PATCH, Object, SandboxClient
from mkgc.sandbox.crds import KUEUE, build_kueue_crds
from mkgc.sandbox.jobs import JOB, KINDS, MULTIKUEUE, Link, SandboxJobKind
from mkgc.sandbox.servers import Sandbox
from mkgc.sandbox.workloads import CHECK

CONFIG = "fleet"
_CONFIGMAP = "kueue-manager-config"


@dataclass
class Submission:
    """A job on the manager, or the pods of a group, and its Workload as FakeKueue last wrote it."""

    kind: SandboxJobKind
    jobs: list[Object]
    workload: Object

    @property
    def job(self) -> Object:
        return self.jobs[0]

    @property
    def name(self) -> str:
        return str(self.job["metadata"]["name"])

    @property
    def namespace(self) -> str:
        return str(self.job["metadata"]["namespace"])

    @property
    def workload_name(self) -> str:
        return str(self.workload["metadata"]["name"])


@asynccontextmanager
async def open_fake_kueue(sandbox: Sandbox, **options: str) -> AsyncIterator[FakeKueue]:
    """Create a FakeKueue with an admin client for each cluster."""
    async with AsyncExitStack() as stack:
        clients = [await stack.enter_async_context(cluster.connect()) for cluster in sandbox.clusters]
        yield FakeKueue(sandbox, clients[0], clients[1:], **options)


class FakeKueue:
    def __init__(
        self,
        sandbox: Sandbox,
        manager: SandboxClient,
        workers: Sequence[SandboxClient],
        *,
        origin: str = "multikueue",
        namespace: str = "default",
        kueue_namespace: str = "kueue-system",
    ) -> None:
        self.sandbox, self.manager, self.clients = sandbox, manager, [manager, *workers]
        self.workers = {worker.name: worker for worker in workers}
        self.origin, self.namespace, self.kueue_namespace = origin, namespace, kueue_namespace

    # Setup.

    async def install(self, crds: Sequence[Object] | None = None) -> None:
        """Install `crds` on every cluster, by default Kueue's, in v1beta2."""
        await asyncio.gather(*(client.install(crds or build_kueue_crds()) for client in self.clients))

    async def configure(self, *, user: str = "mkgc") -> None:
        """Create the namespaces, the ConfigMap and the MultiKueue check, and register every worker."""
        await self.manager.create_namespace(self.kueue_namespace)
        await asyncio.gather(
            self.create_namespace(self.namespace),
            self.write_configmap(),
            self.add_check(CHECK, MULTIKUEUE),
            self.use_workers(self.workers),
            *(self.register(worker.name, worker.build_kubeconfig(user)) for worker in self.sandbox.workers),
        )

    async def create_namespace(self, name: str, labels: dict[str, str] | None = None) -> None:
        await asyncio.gather(*(client.create_namespace(name, labels) for client in self.clients))

    async def write_configmap(self, **multikueue: object) -> None:
        """Write Kueue's configuration with extra keys under `multiKueue`. A value of None omits the key."""
        settings = {k: v for k, v in {"origin": self.origin, **multikueue}.items() if v is not None}
        api_version = f"config.{self.manager.resources['Workload'].api_version}"
        config = {"apiVersion": api_version, "kind": "Configuration", "multiKueue": settings}
        metadata = {"name": _CONFIGMAP, "namespace": self.kueue_namespace}
        data = {"controller_manager_config.yaml": yaml.safe_dump(config)}
        await self.manager.apply({"kind": "ConfigMap", "metadata": metadata, "data": data})

    async def add_check(self, name: str, controller: str = "example.com/gate") -> Object:
        spec: Object = {"controllerName": controller}
        if controller == MULTIKUEUE:
            spec["parameters"] = {"apiGroup": KUEUE, "kind": "MultiKueueConfig", "name": CONFIG}
        return await self.manager.apply({"kind": "AdmissionCheck", "metadata": {"name": name}, "spec": spec})

    async def use_workers(self, names: Iterable[str]) -> None:
        """Set the workers of the MultiKueueConfig."""
        spec = {"clusters": list(names)}
        await self.manager.apply({"kind": "MultiKueueConfig", "metadata": {"name": CONFIG}, "spec": spec})

    async def register(self, name: str, kubeconfig: Object | str) -> Object:
        """Create or update a worker's Secret and MultiKueueCluster, and return the latter."""
        text = kubeconfig if isinstance(kubeconfig, str) else yaml.safe_dump(kubeconfig)
        metadata = {"name": name, "namespace": self.kueue_namespace}
        await self.manager.apply({"kind": "Secret", "metadata": metadata, "stringData": {"kubeconfig": text}})
        spec: Object = {"kubeConfig": {"locationType": "Secret", "location": name}}
        if self.manager.resources["MultiKueueCluster"].api_version.endswith("v1beta2"):
            spec = {"clusterSource": spec}
        return await self.manager.apply(
            {"kind": "MultiKueueCluster", "metadata": {"name": name}, "spec": spec}
        )

    async def unregister(self, name: str) -> None:
        await self.manager.delete({"kind": "MultiKueueCluster", "metadata": {"name": name}})
        metadata = {"name": name, "namespace": self.kueue_namespace}
        await self.manager.delete({"kind": "Secret", "metadata": metadata})

    # Job lifecycle.

    async def submit(
        self,
        name: str,
        kind: SandboxJobKind = JOB,
        *,
        namespace: str | None = None,
        pods: int = 1,
        requests: dict[str, str] | None = None,
        checks: Sequence[str] = (CHECK,),
        workers: Iterable[str] | None = None,
        size: int = 0,
        **job_options: Any,
    ) -> Submission:
        """Create a job whose Workload holds quota, and a pending mirror on `workers`, by default all.

        Kind Pod with several pods is a pod group. `size` pads the Workload to that many bytes.
        """
        namespace = namespace or self.namespace
        if kind is KINDS["Pod"] and pods > 1:
            members = jobs.build_pod_group(name, namespace, pods=pods, requests=requests)
        else:
            members = [jobs.build_job(name, namespace, kind, pods=pods, requests=requests, **job_options)]
        created = [await self.manager.create(member) for member in members]
        workload = workloads.reserve_quota(
            workloads.build_workload(*created, pods=pods, requests=requests), checks
        )
        workload = await self.manager.create(workloads.pad_to_size(workload, size) if size else workload)
        submission = Submission(kind, created, workload)
        await self.dispatch(submission, workers)
        return submission

    async def dispatch(self, job: Submission, workers: Iterable[str] | None = None) -> None:
        """Create a mirror Workload on each of `workers`, by default all. An existing mirror is reused."""
        mirror = workloads.build_mirror_workload(job.workload, self.origin)
        names = self.workers if workers is None else workers
        await asyncio.gather(*(self.workers[name].apply(mirror) for name in names))

    async def run(
        self, job: Submission, worker: str = "worker1", *, link: Link = "annotation", alone: bool = True
    ) -> Submission:
        """Admit the job on `worker`, and copy its active status to the manager.

        The mirror Workloads on the other workers are deleted, unless `alone` is False.
        """
        admitting_worker = self.workers[worker]
        if alone:
            other_workers = [other for other in self.workers.values() if other is not admitting_worker]
            await asyncio.gather(*(other.delete(job.workload) for other in other_workers))
        mirror_jobs = [
            await admitting_worker.create(
                jobs.build_mirror_job(member, job.workload_name, self.origin, job.kind, link)
            )
            for member in job.jobs
        ]
        mirror = workloads.build_mirror_workload(job.workload, self.origin)
        mirror["metadata"]["ownerReferences"] = [
            workloads.build_owner_reference(owner) for owner in mirror_jobs
        ]
        if workloads.JOB_UID in job.workload["metadata"].get("labels", {}):
            mirror["metadata"]["labels"][workloads.JOB_UID] = mirror_jobs[0]["metadata"]["uid"]
        mirror = await admitting_worker.apply(mirror)
        await admitting_worker.patch_status(
            mirror, workloads.admit_workload(workloads.reserve_quota(mirror, checks=()))["status"]
        )
        await self.change(job, lambda workload: workloads.admit_workload(workload, worker))
        await self._set_suspended(job, False)
        if job.kind.active:
            job.jobs = [await self.manager.patch_status(member, job.kind.active) for member in job.jobs]
        return job

    async def start(
        self, name: str, worker: str = "worker1", kind: SandboxJobKind = JOB, **options: Any
    ) -> Submission:
        """Submit a job, and run it on `worker`."""
        return await self.run(await self.submit(name, kind, **options), worker)

    async def reject(self, job: Submission, message: str = "refused by policy", check: str = CHECK) -> None:
        """Set `check` to Rejected. It keeps that state until it is reset."""
        await self.change(job, lambda workload: workloads.reject_check(workload, message, check))

    async def reset(self, job: Submission) -> None:
        """React to a rejection: deactivate and evict the Workload, and suspend the job."""
        await self.change(job, workloads.reset_rejected_check)
        await self._set_suspended(job, True)

    async def deactivate(self, job: Submission) -> None:
        await self.change(job, workloads.deactivate_workload)
        await self._set_suspended(job, True)

    async def evict(self, job: Submission, reason: str = "Preempted") -> None:
        await self.change(job, lambda workload: workloads.evict_workload(workload, reason))
        await self._set_suspended(job, True)

    async def release_quota(self, job: Submission) -> None:
        await self.change(job, workloads.release_quota)

    async def reactivate(self, job: Submission) -> None:
        """Reactivate the Workload and reserve its quota, so that it can be dispatched again."""
        await self.change(
            job, lambda workload: workloads.reserve_quota(workloads.reactivate_workload(workload), checks=())
        )

    async def finish(self, job: Submission, reason: str = "Succeeded") -> None:
        await self.change(job, lambda workload: workloads.finish_workload(workload, reason))

    async def delete(self, job: Submission) -> None:
        """Delete the job and its Workload from the manager."""
        for obj in (*job.jobs, job.workload):
            await self.manager.delete(obj, force=True)

    async def age(self, job: Submission, seconds: float) -> None:
        """Set the Workload's condition times to `seconds` ago."""
        await self.change(job, lambda workload: workloads.backdate_transitions(workload, seconds))

    async def change(self, job: Submission, transition: Callable[[Object], Object]) -> None:
        """Apply `transition` to the manager Workload, and write `spec.active` first, as Kueue does."""
        before = await self.manager.read(job.workload)
        after = transition(before)
        if after["spec"]["active"] != before["spec"]["active"]:
            await self.manager.patch(before, {"spec": {"active": after["spec"]["active"]}})
        patch = [{"op": "add", "path": "/status", "value": after["status"]}]
        path = f"{self.manager.get_object_path(before)}/status"
        job.workload = await self.manager.request("PATCH", path, patch, content_type=JSON_PATCH)

    async def _set_suspended(self, job: Submission, suspended: bool) -> None:
        if job.kind.suspend:
            job.jobs = [await self.manager.patch(job.job, jobs.build_suspend_patch(job.kind, suspended))]

    # Queries.

    async def get_mirror_kinds(self, job: Submission) -> dict[str, list[str]]:
        """List the kinds of the job's mirrors on each worker: {"worker1": ["Workload", "Job"]}."""
        kinds_by_worker: dict[str, list[str]] = {}
        for name, worker in self.workers.items():
            for obj in (job.workload, *job.jobs):
                kind = obj["kind"]
                if kind in worker.resources and await worker.get(
                    kind, obj["metadata"]["name"], job.namespace
                ):
                    kinds_by_worker.setdefault(name, []).append(kind)
        return kinds_by_worker

    async def count_pods(self, job: Submission) -> dict[str, int]:
        """Count the pods that each worker's Job controller created for the job: {"worker1": 2}."""
        counts = {
            name: len(await worker.list_objects("Pod", job.namespace, labels=f"job-name={job.name}"))
            for name, worker in self.workers.items()
        }
        return {name: count for name, count in counts.items() if count}

"""Set-up steps and queries that the controller tests and the fault tests share."""

import asyncio

from mkgc.sandbox import jobs, workloads
from mkgc.sandbox.client import BUILT_IN, MERGE_PATCH
from mkgc.sandbox.fake_kueue import Submission

RUNNING = {"worker1": ["Workload", "Job"]}
"""`fleet.get_mirror_kinds(job)` of a batch Job that runs on worker1."""
KEEP_PATCH = {"metadata": {"annotations": {"mkgc/keep": "true"}}}
ELASTIC = {"kueue.x-k8s.io/elastic-job": "true"}
LOAD_MARGIN = 3
"""Seconds that a timed test adds to a documented limit, for a loaded machine."""


async def install_kinds(fleet, *kinds):
    """Install the CRDs of these JobKinds on the manager and worker1, but not on worker2."""
    crds = [kind.build_crd() for kind in kinds if kind.kind not in BUILT_IN]
    await asyncio.gather(*(client.install(crds) for client in (fleet.manager, fleet.worker1)))


async def start_jobs(fleet, prefix, count, worker="worker1", **options):
    return await asyncio.gather(*(fleet.start(f"{prefix}-{n}", worker, **options) for n in range(count)))


async def start_orphans(fleet, prefix, count, **options):
    """Start jobs on worker1, and delete them from the manager."""
    orphans = await start_jobs(fleet, prefix, count, **options)
    await asyncio.gather(*map(fleet.delete, orphans))
    return orphans


async def start_duplicate(fleet, name):
    job = await fleet.submit(name)
    for worker in fleet.workers:
        await fleet.run(job, worker, alone=False)
    return job


async def add_sibling_workload(fleet, job, name):
    """Add another Workload of a shared job, with a mirror Workload on worker1."""
    workload = await fleet.manager.create(
        workloads.reserve_quota(workloads.build_workload(job.job, name=name))
    )
    sibling = Submission(job.kind, job.jobs, workload)
    await fleet.dispatch(sibling, ["worker1"])
    return sibling


async def reject_and_reset(fleet, *submissions):
    for job in submissions:
        await fleet.reject(job)
        await fleet.reset(job)


async def reject_as(fleet, job, field_manager, message):
    """Reject the MultiKueue check as an external controller with this field manager."""
    workload = workloads.reject_check(await fleet.manager.read(job.workload), message)
    job.workload = await fleet.manager.request(
        "PATCH",
        f"{fleet.manager.get_object_path(workload)}/status",
        {"status": {"admissionChecks": workload["status"]["admissionChecks"]}},
        content_type=MERGE_PATCH,
        fieldManager=field_manager,
    )


async def update_mirror_status(worker, job, transition):
    """Write the status that `transition`, such as `workloads.finished`, gives the mirror Workload."""
    await worker.patch_status(job.workload, transition(await worker.read(job.workload))["status"])


async def suspend_mirror_job(worker, job):
    await worker.patch(job.job, jobs.build_suspend_patch(job.kind, True))


async def delete_mirrors(worker, job):
    """Delete the job and then its mirror Workload, as Kueue does."""
    for obj in (*job.jobs, job.workload):
        await worker.delete(obj)


async def delete_multikueue_cluster(fleet, name):
    """Unlike `fleet.unregister`, this leaves the worker's Secret."""
    await fleet.manager.delete({"kind": "MultiKueueCluster", "metadata": {"name": name}})


def build_finalizer_patch(*finalizers):
    return {"metadata": {"finalizers": list(finalizers)}}


async def get_active_count(fleet, job):
    """`status.active` of the manager's batch Job."""
    return (await fleet.manager.read(job.job))["status"].get("active", 0)


def list_quota_patches(fleet):
    return [write for write in fleet.list_writes("manager") if write.resource.endswith("/status")]


def list_worker_writes(fleet):
    return [write for worker in fleet.workers for write in fleet.list_writes(worker)]


def index_by_job(records, field):
    """Map the job name of each audit record to the value of `field`."""
    return {record["workload"]["job"]: record.get(field) for record in records}

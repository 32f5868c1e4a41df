"""A user's actions on a batch Job under a real Kueue, and the objects that remain afterwards."""

import asyncio

from mkgc.sandbox import jobs
from mkgc.sandbox.client import JSON_PATCH, ApiError
from mkgc.sandbox.workloads import CHECK, format_timestamp, is_condition_true
from tests.support.waiting import wait_until


async def wait_for_workload(fleet, name):
    """Wait until Kueue creates the manager Workload of the job or pod group `name`, and return it."""

    async def find_workload():
        for workload in await fleet.manager.list_objects("Workload", fleet.namespace):
            owners = workload["metadata"].get("ownerReferences", [])
            if name in (workload["metadata"]["name"], *(owner["name"] for owner in owners)):
                return workload
        return None

    return await wait_until(find_workload, timeout=60)


async def set_check(fleet, workload, state, check=CHECK):
    """Set the state of `check`, as an external controller does."""
    names = [entry["name"] for entry in workload["status"]["admissionChecks"]]
    fields = {"state": state, "message": "refused by policy", "lastTransitionTime": format_timestamp()}
    base = f"/status/admissionChecks/{names.index(check)}"
    patch = [{"op": "replace", "path": f"{base}/{key}", "value": value} for key, value in fields.items()]
    path = f"{fleet.manager.get_object_path(workload)}/status"
    await fleet.manager.request("PATCH", path, patch, content_type=JSON_PATCH)


async def submit_job(fleet, name, **options):
    """Create a Job, and return its Workload once that holds quota and has its checks."""
    await fleet.manager.create(jobs.build_job(name, fleet.namespace, **options))

    async def get_reserved_workload():
        workload = await wait_for_workload(fleet, name)
        return (
            is_condition_true(workload, "QuotaReserved")
            and workload["status"].get("admissionChecks")
            and workload
        )

    return await wait_until(get_reserved_workload, timeout=60)


async def wait_until_running(fleet, name):
    async def is_active():
        return (await fleet.manager.get("Job", name, fleet.namespace))["status"].get("active")

    await wait_until(is_active, timeout=60)


async def start_job(fleet, name):
    workload = await submit_job(fleet, name)
    await wait_until_running(fleet, name)
    # Kueue 0.10 overwrites a rejection that arrives while it is still writing the check.
    while workload != (workload := await wait_for_workload(fleet, name)):
        await asyncio.sleep(0.5)
    return workload


async def get_assigned_worker(fleet, name):
    """Return the client of the worker that has the Job `name`."""
    [worker] = [w for w in fleet.workers.values() if await w.get("Job", name, fleet.namespace)]
    return worker


async def get_leftovers(fleet):
    """Return the kinds that remain on a worker, and "quota" or "Finished" for the manager's Workloads."""
    leftovers = {
        kind
        for worker in fleet.workers.values()
        for kind in ("Workload", "Job", "Pod")
        if await worker.list_objects(kind, fleet.namespace)
    }
    for workload in await fleet.manager.list_objects("Workload", fleet.namespace):
        if is_condition_true(workload, "Finished"):
            leftovers.add("Finished")
        elif is_condition_true(workload, "QuotaReserved"):
            leftovers.add("quota")
    return leftovers


async def try_request(request):
    """Return whether `request` succeeds. The API server briefly keeps calling a webhook that was deleted."""
    try:
        await request
    except ApiError:
        return False
    return True

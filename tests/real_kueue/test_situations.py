"""Situations in which Kueue alone leaks, and those in which mkgc must not interfere."""

import asyncio

import pytest

from mkgc.sandbox import jobs, workloads
from tests.real_kueue import driver
from tests.real_kueue.driver import get_assigned_worker, get_leftovers, set_check, start_job, try_request
from tests.real_kueue.kueue import CPU_QUOTAS, apply_cluster_queue
from tests.support.waiting import assert_remains, wait_until

pytestmark = [pytest.mark.own_servers, pytest.mark.usefixtures("daemon")]


@pytest.fixture
async def daemon(fleet, daemon_flags):
    async with fleet.run_daemon(*daemon_flags, "--grace", "5s") as started:
        yield started


async def assert_leftovers(fleet, *expected, ignored=frozenset()):
    """Wait for the `expected` leftovers, and check again after Kueue has had time to re-create mirrors."""

    async def get_relevant_leftovers():
        return await get_leftovers(fleet) - ignored

    await wait_until(get_relevant_leftovers, set(expected), timeout=25)
    await asyncio.sleep(2)
    await wait_until(get_relevant_leftovers, set(expected), timeout=5)


async def test_running_job_is_rejected(fleet):
    await set_check(fleet, await start_job(fleet, "train"), "Rejected")
    await assert_leftovers(fleet)


async def test_waiting_job_is_rejected(fleet):
    workload = await driver.submit_job(fleet, "large", requests={"cpu": str(CPU_QUOTAS["worker"] + 1)})
    for worker in fleet.workers.values():
        await wait_until(lambda worker=worker: worker.list_objects("Workload", fleet.namespace))
    await set_check(fleet, workload, "Rejected")
    await assert_leftovers(fleet)


@pytest.mark.parametrize("check", [workloads.CHECK, "budget"])
async def test_quota_is_freed_beside_a_second_check(fleet, check):
    budget = await fleet.add_check("budget")
    await fleet.manager.patch_status(budget, workloads.set_condition({}, "Active", True, "Active")["status"])
    await apply_cluster_queue(fleet.manager, fleet.namespace, [workloads.CHECK, "budget"])
    workload = await driver.submit_job(fleet, "train")
    await set_check(fleet, workload, "Ready", "budget")
    await driver.wait_until_running(fleet, "train")
    await set_check(fleet, workload, "Rejected", check)
    await assert_leftovers(fleet)


async def test_running_job_is_deactivated(fleet):
    await fleet.manager.patch(await start_job(fleet, "train"), {"spec": {"active": False}})
    await assert_leftovers(fleet)


async def test_rejection_in_the_middle_of_an_eviction(fleet):
    workload = await fleet.manager.read(await start_job(fleet, "train"))
    evicted = workloads.set_condition(workloads.reject_check(workload), "Evicted", True, "Preempted")
    await fleet.manager.patch_status(workload, evicted["status"])
    await assert_leftovers(fleet)


async def test_worker_is_removed_from_the_multikueue_config(fleet):
    workload = await start_job(fleet, "train")
    await fleet.use_workers(fleet.workers.keys() - {(await get_assigned_worker(fleet, "train")).name})
    await set_check(fleet, workload, "Rejected")
    await assert_leftovers(fleet)


async def test_multikueue_cluster_is_deleted_before_the_rejection(fleet):
    workload = await start_job(fleet, "train")
    worker = await get_assigned_worker(fleet, "train")
    await fleet.manager.delete({"kind": "MultiKueueCluster", "metadata": {"name": worker.name}})
    await set_check(fleet, workload, "Rejected")
    await assert_leftovers(fleet)


async def test_kueue_is_down_and_frees_the_quota_when_it_returns(fleet, kueue):
    workload = await start_job(fleet, "train")
    await kueue.stop(fleet.manager)
    await wait_until(lambda: try_request(set_check(fleet, workload, "Rejected")))
    await assert_leftovers(fleet, "quota")
    await kueue.start(fleet.manager)
    await assert_leftovers(fleet)


@pytest.mark.parametrize("kueue_is_up", [True, False])
async def test_pod_group_is_rejected(fleet, kueue, kueue_is_up):
    if kueue.is_before_0_16:
        pytest.skip("older releases dispatch no pods")
    for pod in jobs.build_pod_group("group", fleet.namespace):
        await fleet.manager.create(pod)

    async def count_started_pods():
        pods = [
            pod
            for worker in fleet.workers.values()
            for pod in await worker.list_objects("Pod", fleet.namespace)
        ]
        return sum(
            not (p["spec"].get("schedulingGates") or p["metadata"].get("deletionTimestamp")) for p in pods
        )

    await wait_until(count_started_pods, 2, timeout=60)
    workload = await driver.wait_for_workload(fleet, "group")
    if not kueue_is_up:
        await kueue.stop(fleet.manager)
    await wait_until(lambda: try_request(set_check(fleet, workload, "Rejected")))
    if kueue_is_up:
        # Kueue deletes the mirror Workload first, and so can leave the stopped pods with its finalizer.
        await wait_until(count_started_pods, 0)
        await assert_leftovers(fleet, ignored={"Pod"})
    else:
        await assert_leftovers(fleet, "quota")


async def test_job_is_deleted_while_kueue_is_down(fleet, kueue):
    workload = await start_job(fleet, "train")
    await kueue.stop(fleet.manager)
    await (await get_assigned_worker(fleet, "train")).delete(workload)
    await fleet.manager.delete(jobs.build_job("train", fleet.namespace))
    await wait_until(lambda: try_request(fleet.manager.delete(workload, force=True)))
    await assert_leftovers(fleet)


async def test_second_run_of_a_reactivated_workload_is_untouched(fleet):
    workload = await start_job(fleet, "train")
    await set_check(fleet, workload, "Rejected")
    await assert_leftovers(fleet)
    workload = await fleet.manager.patch(workload, {"spec": {"active": True}})
    # Kueue requeues only if this condition is True, and before 0.9.1 it leaves the check as it is.
    status = workloads.set_condition(workload, "Requeued", True, "Reactivated")["status"]
    await fleet.manager.patch_status(workload, {"conditions": status["conditions"]})
    if status["admissionChecks"][0]["state"] == "Rejected":
        await set_check(fleet, workload, "Pending")
    await driver.wait_until_running(fleet, "train")
    worker = await get_assigned_worker(fleet, "train")

    async def get_uid():
        return (await worker.get("Job", "train", fleet.namespace))["metadata"]["uid"]

    await assert_remains(get_uid, await get_uid(), seconds=8)


async def test_nothing_is_written_while_kueue_keeps_up(fleet, kueue):
    await start_job(fleet, "train")
    worker = await get_assigned_worker(fleet, "train")
    [pod] = await worker.list_objects("Pod", fleet.namespace)
    await worker.patch_status(pod, {"phase": "Succeeded"})
    await assert_leftovers(fleet, "Finished", ignored={"Pod"})
    # An old Kueue orphans the pods of each Job that it deletes, and those are garbage.
    allowed = {"pods", "events"} if kueue.is_before_0_16 else set()
    await assert_remains(
        lambda: {write.resource for write in fleet.list_writes()} - allowed, set(), seconds=6
    )

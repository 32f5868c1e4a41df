"""Leader election."""

import signal
from contextlib import asynccontextmanager
from datetime import UTC, datetime, timedelta
from functools import partial

import pytest

from mkgc.kube.kubeconfig import UserKubeconfig
from mkgc.kube.leader_election import RENEW_DEADLINE, LeaderElector
from mkgc.runtime.tasks import run_in_background
from tests.faults.invariants import list_deletes
from tests.faults.steps import (
    assert_collects_new_job,
    assert_duration_below,
    get_lease_holder,
    revert_rejection,
    wait_until_workers_synced,
)
from tests.support.waiting import assert_remains, wait_until


@asynccontextmanager
async def run_replicas(fleet):
    async with fleet.run_daemon("--leader-elect") as leader:
        await leader.wait_for_records("leading")
        async with fleet.run_daemon("--leader-elect") as standby:
            await wait_until_workers_synced(leader)
            await wait_until_workers_synced(standby)
            yield leader, standby


async def test_standby_deletes_nothing_and_takes_over_from_a_graceful_shutdown_with_a_warm_cache(fleet):
    proxy = await fleet.add_proxy("worker1")
    async with run_replicas(fleet) as (leader, standby):
        await assert_collects_new_job(fleet, "first")
        assert [await replica.get_metric("mkgc_leader") for replica in (leader, standby)] == [1, 0]
        assert [record["event"] for record in standby.list_records()] == ["started"]
        # A replica that had to list the worker again would block.
        proxy.hold(when=lambda request: "limit" in request.query)
        with assert_duration_below(4, "the takeover from a graceful shutdown"):
            leader.send_signal(signal.SIGTERM)
            [leading] = await standby.wait_for_records("leading")
        assert await leader.wait() == 0
        assert await get_lease_holder(fleet) == leading["stream"]
        await assert_collects_new_job(fleet, "second")
    assert await get_lease_holder(fleet) == ""


async def test_standby_collects_what_a_killed_leader_left(fleet):
    job = await fleet.start("train")
    async with run_replicas(fleet) as (leader, standby):
        with assert_duration_below(20, "the takeover from a killed leader"):
            await leader.stop(signal.SIGKILL)
            await fleet.reject(job)
            await fleet.wait_until_collected(job, timeout=30)
        assert len(await standby.wait_for_records("deleted", 2)) == 2
        assert len(standby.list_records("rejection")) == 1


async def test_leader_that_resumes_after_sigstop_deletes_nothing(fleet):
    proxy = await fleet.add_proxy("manager")
    job = await fleet.start("live-again")
    async with run_replicas(fleet) as (leader, standby):
        with proxy.hold_response(method="GET", path=job.workload_name) as read:
            await fleet.reject(job)
            await read.wait_for_hits()
            leader.send_signal(signal.SIGSTOP)
        # The leader resumes with a stale response that shows the check as Rejected.
        with assert_duration_below(20, "the takeover from a suspended leader"):
            await revert_rejection(fleet, job)
            await standby.wait_for_records("leading", timeout=30)
        leader.send_signal(signal.SIGCONT)
        await wait_until(lambda: leader.get_metric("mkgc_leader"), 0)
        await wait_until(leader.is_ready)
        await assert_collects_new_job(fleet, "train")
        assert {delete.name for delete in list_deletes(fleet)} & {job.name, job.workload_name} == set()
        assert [r for r in leader.list_records("intent") if r["workload"]["job"] == "train"] == []


async def test_leader_that_cannot_renew_stops_deleting_until_it_can(fleet):
    proxy = await fleet.add_proxy("manager")
    job = await fleet.start("train")
    async with fleet.run_daemon("--leader-elect") as daemon:
        await daemon.wait_for_records("leading")
        with proxy.hold(path="/leases/"):
            # It must step down before another replica can acquire the Lease.
            await wait_until(lambda: daemon.get_metric("mkgc_leader"), 0, timeout=14)
            await fleet.reject(job)
            await assert_remains(lambda: list_deletes(fleet), [])
            assert await daemon.is_ready()
        await fleet.wait_until_collected(job)
    assert daemon.stderr.count("cannot acquire or renew the Lease") == 1


def run_elector(elector):
    return run_in_background(partial(elector.run, lambda: True, lambda: None))


@pytest.mark.parametrize("minutes", [-10, 10])
async def test_lease_is_timed_by_its_renewals_and_not_by_its_holders_clock(fleet, minutes):
    async def renew_lease():
        now = datetime.now(UTC) + timedelta(minutes=minutes)
        spec = {"holderIdentity": "another", "leaseDurationSeconds": 2, "renewTime": f"{now:%FT%T.%fZ}"}
        metadata = {"name": "mkgc", "namespace": "default"}
        await fleet.manager.apply({"kind": "Lease", "metadata": metadata, "spec": spec})
        return elector.is_leader

    elector = LeaderElector(UserKubeconfig(fleet.kubeconfig), None, "mkgc", "me")
    await renew_lease()
    async with run_elector(elector):
        await assert_remains(renew_lease, False, seconds=2.5)
        await wait_until(lambda: elector.is_leader)


async def test_slow_manager_still_gets_a_leader_that_releases_the_lease_despite_a_conflict(fleet):
    proxy = await fleet.add_proxy("manager")
    elector = LeaderElector(UserKubeconfig(fleet.kubeconfig), None, "mkgc", "me")
    async with run_elector(elector):
        with proxy.delay(2.2):
            await wait_until(lambda: elector.is_leader)
        proxy.respond(409, method="PUT", times=1)
    assert await get_lease_holder(fleet) == ""


async def test_leader_recreates_a_deleted_lease(fleet):
    leader, standby = (LeaderElector(UserKubeconfig(fleet.kubeconfig), None, "mkgc", name) for name in "ab")
    async with run_elector(leader):
        await wait_until(lambda: leader.is_leader)
        async with run_elector(standby):
            await assert_remains(lambda: standby.is_leader, False)
            await fleet.manager.purge("Lease", "default")
            assert await wait_until(lambda: get_lease_holder(fleet)) == "a"


async def test_leader_steps_down_at_once_when_its_renewal_is_forbidden(fleet):
    proxy = await fleet.add_proxy("manager")
    elector = LeaderElector(UserKubeconfig(fleet.kubeconfig), None, "mkgc", "me")
    async with run_elector(elector):
        await wait_until(lambda: elector.is_leader)
        await proxy.respond(403, path="/leases/").wait_for_hits()
        await wait_until(lambda: elector.is_leader, False, timeout=RENEW_DEADLINE / 3)

"""A manager that is down, loses Kueue's CRD, or has a skewed clock."""

import asyncio
import time
from contextlib import asynccontextmanager

import pytest

from tests.faults.invariants import list_deletes
from tests.faults.steps import assert_collects_new_job, build_workload_crd, wait_until_workers_synced
from tests.support.waiting import assert_remains, wait_until


async def test_nothing_is_deleted_while_the_manager_is_down_and_the_grace_period_restarts(fleet):
    proxy = await fleet.add_proxy("manager")
    job = await fleet.start("train")
    async with fleet.run_daemon("--grace", "3s") as daemon:
        await wait_until_workers_synced(daemon)
        await fleet.finish(job)
        await wait_until(lambda: daemon.get_metric("mkgc_garbage"), 2)
        proxy.refuse()
        await wait_until(daemon.is_ready, False)
        await assert_remains(lambda: list_deletes(fleet), [], seconds=3)
        assert (await daemon.get("/healthz"))[0] == 200
        await proxy.restore()
        restore_time = time.monotonic()
        await fleet.wait_until_collected(job)
        assert time.monotonic() - restore_time > 3
    assert not daemon.list_records("worker_down")


@asynccontextmanager
async def reinstall_crd_on_exit(fleet):
    crd = build_workload_crd()
    try:
        yield crd
    finally:
        await fleet.manager.uninstall([crd])
        await fleet.manager.install([crd])


async def test_removing_kueues_crd_and_reinstalling_it_deletes_no_job(fleet):
    proxy = await fleet.add_proxy("manager")
    async with fleet.run_daemon("--grace", "2s") as daemon:
        await wait_until_workers_synced(daemon)
        async with reinstall_crd_on_exit(fleet) as crd:
            # Without Kueue, its finalizer keeps each Workload terminating, and so the CRD too.
            with proxy.hold(path="^/apis$") as discovery:
                await fleet.manager.delete(crd)
                # mkgc repeats discovery immediately, and each live read also detects the removal.
                failed = await daemon.wait_for_records("failed", 4)
                assert all("CRD is being removed" in record["error"] for record in failed)
                assert discovery.hits[0].time < next(
                    s.time for s in proxy.requests if "/workloads/" in s.path
                )
            await wait_until(daemon.is_ready, False)
            workloads = await fleet.manager.list_objects("Workload")
            assert [bool(w["metadata"].get("deletionTimestamp")) for w in workloads] == [True, True]
            for workload in workloads:
                await fleet.manager.delete(workload, force=True)
            await wait_until(
                lambda: fleet.manager.get(crd["kind"], crd["metadata"]["name"]), None, timeout=30
            )
        await daemon.wait_for_records("held", 4)
        assert daemon.list_records("intent") == []
        await assert_collects_new_job(fleet, "train")
    assert "Kueue is not installed" in daemon.stderr


@pytest.mark.parametrize(
    ("minutes", "grace", "waiting_count"), [(10, "5m", 2), (-10, "1s", 0)], ids=["ahead", "behind"]
)
async def test_single_pass_counts_the_grace_period_on_the_clusters_clocks(
    fleet, minutes, grace, waiting_count
):
    job = await fleet.start("train")
    await fleet.finish(job)
    (fleet.directory / "sitecustomize.py").write_text(
        f"import time\nreal = time.time\ntime.time = lambda: real() + {60 * minutes}\n"
    )
    # A dry run, because skewed record times would fail the check that each intent precedes its DELETE.
    await asyncio.sleep(0 if waiting_count else 2)
    result = await fleet.run_mkgc("run", "--once", "--grace", grace, env={"PYTHONPATH": fleet.directory})
    assert (result.code, len(result.list_records("would_delete"))) == (0, 2 - waiting_count)


async def test_daemon_counts_the_grace_period_on_its_monotonic_clock(fleet):
    manager, worker = await fleet.add_proxy("manager"), await fleet.add_proxy("worker1")
    manager.clock_shift, worker.clock_shift = 600, -600
    # Queued, because a running mirror that is younger than the manager's conditions is held as a rollback.
    job = await fleet.submit("train", workers=["worker1"])
    async with fleet.run_daemon("--grace", "2s") as daemon:
        await wait_until_workers_synced(daemon)
        finish_time = time.monotonic()
        await fleet.finish(job)
        await fleet.age(job, 600)
        await fleet.wait_until_collected(job)
        assert time.monotonic() - finish_time > 2

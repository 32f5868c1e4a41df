"""A cluster without a MultiKueue AdmissionCheck is not a manager, so its state is no evidence."""

from mkgc.sandbox import workloads
from mkgc.sandbox.fake_kueue import FakeKueue
from mkgc.sandbox.jobs import MULTIKUEUE
from tests.support.scenarios import list_worker_writes, start_jobs
from tests.support.waiting import assert_remains


async def test_single_pass_refuses_a_worker_as_the_current_context(fleet):
    # A worker runs Kueue too, with the same origin as the manager unless someone changed it.
    await fleet.worker1.create_namespace(fleet.kueue_namespace)
    await FakeKueue(fleet.sandbox, fleet.worker1, [], origin=fleet.origin).write_configmap()
    await start_jobs(fleet, "live", 8, "worker2")
    result = await fleet.run_mkgc(
        *("run", "--once", "--no-dry-run", "--grace", "0", "--max-orphans", "500"),
        *("--context", "worker1", "--worker-context", "worker2=worker2"),
    )
    assert fleet.list_writes() == []
    assert result.code in (1, 2)
    assert "AdmissionCheck" in result.stderr
    assert "--origin" in result.stderr


async def test_daemon_deletes_nothing_until_there_is_a_multikueue_check(fleet):
    job = await fleet.start("train")
    await fleet.finish(job)
    await fleet.manager.purge("AdmissionCheck")
    async with fleet.run_daemon("--grace", "0") as daemon:
        await assert_remains(lambda: list_worker_writes(fleet), [])
        await daemon.wait_for_records("held", 2, guard="not_manager")
        await fleet.add_check(workloads.CHECK, MULTIKUEUE)
        await fleet.wait_until_collected(job)

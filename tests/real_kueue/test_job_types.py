"""Each scenario runs one job of every available type concurrently, and reports each type as a subtest."""

import asyncio
import time
from contextlib import asynccontextmanager

import pytest

from mkgc.sandbox import jobs, workloads
from mkgc.sandbox.crds import KUEUE
from mkgc.sandbox.workloads import is_condition_true
from tests.real_kueue import driver
from tests.real_kueue.kueue import CPU_QUOTAS
from tests.real_kueue.managed_job import TIMEOUT, ManagedJob
from tests.real_kueue.simulation import run_simulation
from tests.support.waiting import assert_remains, wait_until

pytestmark = pytest.mark.own_servers


class Scenario:
    """Applies each step to all jobs. A job whose step fails is reported, and skips the remaining steps."""

    def __init__(self, managed_jobs, daemon, subtests):
        self.jobs, self.daemon, self._subtests = managed_jobs, daemon, subtests

    async def run_step(self, step):
        start = time.monotonic()

        async def run_timed(job):
            await step(job)
            return time.monotonic() - start

        results = await asyncio.gather(*map(run_timed, self.jobs), return_exceptions=True)
        durations = {}
        for job, result in zip(self.jobs, results, strict=True):
            if isinstance(result, BaseException):
                with self._subtests.test(job.type.name):
                    raise result
            else:
                durations[job] = result
        self.jobs = list(durations)
        print("seconds:", ", ".join(f"{job.type.name} {seconds:.1f}" for job, seconds in durations.items()))

    def list_events(self, job):
        """List the events of mkgc's audit records about `job`."""
        records = self.daemon.list_records()
        return [r["event"] for r in records if r["object"] and job.id in r["object"]["name"]]

    def assert_no_events(self, *unexpected):
        for job in self.jobs:
            with self._subtests.test(job.type.name):
                events = self.list_events(job)
                print(f"{job.type.name}: {' '.join(events)}")
                assert not set(events) & set(unexpected)


@pytest.fixture
def start_scenario(fleet, job_types, daemon_flags, subtests):
    """`async with start_scenario() as scenario`: mkgc runs with default settings, and so does every job."""

    @asynccontextmanager
    async def start(*, include_external=True, flags=daemon_flags):
        async with run_simulation(fleet, job_types) as simulation, fleet.run_daemon(*flags) as daemon:
            candidates = [ManagedJob(fleet, simulation, job_type) for job_type in job_types]
            managed_jobs = [job for job in candidates if include_external or not job.is_external]
            scenario = Scenario(managed_jobs, daemon, subtests)
            await scenario.run_step(ManagedJob.start)
            yield scenario
        # The operators would otherwise keep reconciling them during later tests.
        await asyncio.gather(*(job.delete() for job in managed_jobs))

    return start


def require_job_type(job_types, name):
    for job_type in job_types:
        if job_type.name == name:
            return job_type
    return pytest.skip(f"requires the operator of {name}")


async def assert_collected(scenario, unexpected_events=("failed", "held")):
    """Assert that the mirrors are deleted and the quota is freed, and that Kueue does not undo it."""
    await scenario.run_step(ManagedJob.wait_for_leftovers)
    await asyncio.sleep(2)
    await scenario.run_step(ManagedJob.wait_for_leftovers)
    scenario.assert_no_events("quota_failed", "anomaly", "stuck", *unexpected_events)


async def test_rejection(start_scenario):
    async with start_scenario() as scenario:
        await scenario.run_step(ManagedJob.reject)
        await assert_collected(scenario)


async def test_deactivation_frees_quota_without_the_grace_period(start_scenario, daemon_flags):
    async with start_scenario(flags=[*daemon_flags, "--grace", "10m"]) as scenario:
        await scenario.run_step(ManagedJob.deactivate)
        await assert_collected(scenario)
        for job in scenario.jobs:
            if job.type.kind == "RayService":
                # From 0.21 Kueue sets only the first field, and before it only the second.
                [spec] = [service["spec"] for service in job.list_manager_jobs()]
                print("RayService", spec.get("suspend"), spec["rayClusterConfig"].get("suspend"))
                assert bool(spec.get("suspend")) != bool(spec["rayClusterConfig"].get("suspend"))


async def preempt_all_jobs(fleet):
    """Create a high-priority Job that requests the manager's entire quota and fits on no worker."""
    await fleet.manager.apply({"kind": "WorkloadPriorityClass", "metadata": {"name": "high"}, "value": 100})
    requests, labels = {"cpu": str(CPU_QUOTAS["manager"])}, {f"{KUEUE}/priority-class": "high"}
    return await fleet.manager.create(
        jobs.build_job("preemptor", fleet.namespace, requests=requests, labels=labels)
    )


async def is_eviction_ignored(job):
    """Before 0.21 Kueue suspends a RayService through a field that KubeRay ignores while it runs."""
    if job.type.kind != "RayService":
        return False

    def get_suspended_spec():
        [spec] = [service["spec"] for service in job.list_manager_jobs()]
        return (spec.get("suspend") or spec["rayClusterConfig"].get("suspend")) and spec

    return not (await wait_until(get_suspended_spec, timeout=TIMEOUT)).get("suspend")


async def test_preemption_is_left_to_kueue_and_the_jobs_run_again(fleet, start_scenario):
    async def wait_until_stopped(job):
        if await is_eviction_ignored(job):
            pytest.skip("this Kueue release cannot stop a running RayService")
        await job.wait_for_leftovers()

    async with start_scenario(include_external=False) as scenario:
        preemptor = await preempt_all_jobs(fleet)
        await scenario.run_step(wait_until_stopped)
        await fleet.manager.delete(preemptor)
        await scenario.run_step(ManagedJob.wait_until_running)
        # A quota release is allowed: Kueue can delete a mirror before it has copied the job's last status.
        scenario.assert_no_events("intent", "held", "anomaly")


async def test_ray_service_that_ignores_its_preemption_is_reported(fleet, job_types, daemon_flags):
    job_type = require_job_type(job_types, "RayService")
    flags = [*daemon_flags, "--stuck-after", "3s"]
    async with run_simulation(fleet, [job_type]) as simulation, fleet.run_daemon(*flags) as daemon:
        job = ManagedJob(fleet, simulation, job_type)
        await job.start()
        await preempt_all_jobs(fleet)
        if is_ignored := await is_eviction_ignored(job):
            await daemon.wait_for_records("anomaly", anomaly="eviction_stalled", timeout=TIMEOUT)
    await job.delete()
    if not is_ignored:
        pytest.skip("this Kueue release stops a running RayService")


async def test_completion_is_left_to_kueue(fleet, start_scenario, ray_dashboard):
    async def finish(job):
        if job.type.is_service:
            await job.delete()
            await job.wait_for_leftovers(ignored={"Finished"})
        else:
            await job.complete(ray_dashboard)
            await job.wait_for_leftovers("Finished")
            for workload in job.list_workloads():
                [condition] = [c for c in workload["status"]["conditions"] if c["type"] == "Finished"]
                assert condition["reason"] == "Succeeded"

    async with start_scenario(include_external=False) as scenario:
        await scenario.run_step(finish)
        scenario.assert_no_events("intent", "quota_intent", "held", "anomaly")
    assert fleet.list_writes() == []


async def test_rejection_while_kueue_is_down(fleet, kueue, start_scenario):
    async with start_scenario() as scenario:
        await kueue.stop(fleet.manager)
        await scenario.run_step(lambda job: wait_until(lambda: driver.try_request(job.reject())))
        await scenario.run_step(lambda job: job.wait_for_leftovers(ignored={"quota"}))
        await kueue.start(fleet.manager)
        await assert_collected(scenario)


async def test_rejection_during_a_worker_outage(fleet, start_scenario):
    await fleet.use_workers(["worker1"])
    # Kueue and mkgc both connect through the Secret, so the proxy disconnects both.
    proxy = await fleet.add_proxy("worker1", user="kueue")

    async def wait_until_evicted(job):
        await wait_until(
            lambda: all(is_condition_true(w, "Evicted") for w in job.list_workloads()), timeout=TIMEOUT
        )

    async with start_scenario(flags=["--namespace", fleet.namespace]) as scenario:
        proxy.refuse()
        await scenario.daemon.wait_for_records("worker_down", cluster="worker1")
        await scenario.run_step(ManagedJob.reject)
        await scenario.run_step(wait_until_evicted)
        # The jobs still run, so mkgc must not release their quota.
        await assert_remains(
            lambda: [w for w in fleet.list_writes("manager") if w.verb == "patch"], [], seconds=4
        )
        await proxy.restore()
        await assert_collected(scenario, unexpected_events=())


async def test_other_replica_of_a_leader_worker_set_runs_after_one_is_rejected(
    fleet, job_types, daemon_flags
):
    job_type = require_job_type(job_types, "LeaderWorkerSet")
    async with run_simulation(fleet, [job_type]) as simulation, fleet.run_daemon(*daemon_flags):
        job = ManagedJob(fleet, simulation, job_type)
        await job.start()
        other, rejected = sorted(job.list_workloads(), key=lambda workload: workload["metadata"]["name"])
        await driver.set_check(fleet, rejected, "Rejected")

        def get_state():
            name = rejected["metadata"]["name"]
            mirrors = [
                m for worker in fleet.workers for m in simulation.list_objects(worker, "Workload", name)
            ]
            [workload] = simulation.list_objects("manager", "Workload", name)
            return len(mirrors), is_condition_true(workload, "QuotaReserved")

        await wait_until(get_state, (0, False), timeout=TIMEOUT)

        def count_other_pods():
            [workload] = simulation.list_objects("manager", "Workload", other["metadata"]["name"])
            return (
                is_condition_true(workload, "Admitted")
                and not is_condition_true(workload, "Evicted")
                and job.count_running_pods()
            )

        # Kueue itself deletes the entire set, and then dispatches the other replica again.
        await asyncio.sleep(5)
        await wait_until(count_other_pods, 2, timeout=TIMEOUT)
        await assert_remains(lambda: (get_state(), count_other_pods()), ((0, False), 2), seconds=3)
    await job.delete()


async def test_job_set_runs_again_after_its_mirror_finishes_out_of_sync(fleet, job_types, daemon_flags):
    job_type = require_job_type(job_types, "JobSet")
    await fleet.use_workers(["worker1"])
    async with (
        run_simulation(fleet, [job_type]) as simulation,
        fleet.run_daemon(*daemon_flags, "--grace", "2s"),
    ):
        job = ManagedJob(fleet, simulation, job_type)
        await job.start()

        def list_job_set_uids():
            return [obj["metadata"]["uid"] for obj in simulation.list_objects("worker1", "JobSet", job.id)]

        first_uids = list_job_set_uids()
        [mirror] = await fleet.worker1.list_objects("Workload", fleet.namespace)
        [job_set] = await fleet.worker1.list_objects("JobSet", fleet.namespace)
        await fleet.worker1.patch_status(mirror, workloads.finish_workload(mirror, "OutOfSync")["status"])
        await fleet.worker1.patch(job_set, {"spec": {"suspend": True}})
        await wait_until(lambda: list_job_set_uids() not in ([], first_uids), timeout=TIMEOUT)
        await job.wait_until_running()
    await job.delete()

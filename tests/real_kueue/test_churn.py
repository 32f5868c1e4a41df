"""mkgc does nothing in a healthy fleet. Runs only with --churn-minutes."""

import asyncio
import random
import time
from collections import Counter

import pytest

from tests.real_kueue.managed_job import ManagedJob
from tests.real_kueue.simulation import run_simulation

pytestmark = pytest.mark.own_servers


@pytest.fixture
def churn_seconds(request):
    if not (minutes := request.config.getoption("--churn-minutes")):
        pytest.skip("requires --churn-minutes")
    return minutes * 60


async def test_healthy_churn_causes_no_write_and_no_finding(
    churn_seconds, fleet, job_types, daemon_flags, ray_dashboard
):
    job_counts = Counter()

    async def run_jobs(job_type, deadline):
        """Run jobs one after another. Each completes or is deleted while it runs."""
        generator = random.Random(job_type.name)
        while time.monotonic() < deadline:
            job = ManagedJob(fleet, simulation, job_type)
            if job.is_external:
                return
            await job.start()
            await asyncio.sleep(generator.uniform(0, 10))
            if not job_type.is_service and generator.random() < 0.7:
                await job.complete(ray_dashboard)
                await job.wait_for_leftovers("Finished")
            await job.delete()
            await job.wait_for_leftovers(ignored={"Finished"})
            job_counts[job_type.name] += 1

    # With the default, an anomaly could not be reported within a short run.
    flags = [*daemon_flags, "--stuck-after", "30s"]
    async with run_simulation(fleet, job_types) as simulation, fleet.run_daemon(*flags) as daemon:
        async with asyncio.TaskGroup() as group:
            for job_type in job_types:
                group.create_task(run_jobs(job_type, time.monotonic() + churn_seconds))
        print(f"{job_counts.total()} jobs: {dict(job_counts)}")
    assert job_counts
    assert [record for record in daemon.list_records() if record["object"]] == []
    assert fleet.list_writes() == []

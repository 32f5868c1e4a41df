import asyncio
import json

import pytest

from mkgc.sandbox import jobs, workloads
from mkgc.sandbox.client import BUILT_IN, ApiError
from mkgc.sandbox.crds import build_kueue_crds
from mkgc.sandbox.jobs import KINDS
from mkgc.sandbox.workloads import is_condition_true
from tests.support.waiting import wait_until


def build_job_with_uid(name="running", uid="2993e760-dafc-4fdc-b4dd-8198a8b7b124"):
    job = jobs.build_job(name)
    job["metadata"]["uid"] = uid
    return job


def test_workload_is_named_as_kueue_names_it():
    assert workloads.get_workload_name(build_job_with_uid()) == "job-running-cd588"


def test_padded_workload_has_the_requested_size():
    workload = workloads.add_managed_fields(
        workloads.reserve_quota(workloads.build_workload(build_job_with_uid()))
    )
    assert 5900 < len(json.dumps(workloads.pad_to_size(workload), separators=(",", ":"))) <= 6000


async def test_job_waits_on_every_worker_then_runs_on_one(fleet):
    job = await fleet.submit("train", pods=2, requests={"nvidia.com/gpu": "4"})
    assert await fleet.get_mirror_kinds(job) == {"worker1": ["Workload"], "worker2": ["Workload"]}

    await fleet.run(job, "worker2")
    assert await fleet.get_mirror_kinds(job) == {"worker2": ["Workload", "Job"]}
    await wait_until(lambda: fleet.count_pods(job), {"worker2": 2})
    assert job.job["status"]["active"]


async def test_reset_leaves_a_suspended_job_with_an_active_status_and_quota(fleet):
    job = await fleet.start("train")
    await fleet.reject(job)
    await fleet.reset(job)

    [check] = job.workload["status"]["admissionChecks"]
    assert check["message"] == "Reset to Pending after eviction. Previously: Rejected"
    assert job.workload["spec"]["active"] is False
    assert is_condition_true(job.workload, "Evicted")
    assert is_condition_true(job.workload, "QuotaReserved")
    assert job.job["spec"]["suspend"]
    assert job.job["status"]["active"]

    await fleet.release_quota(job)
    assert not is_condition_true(job.workload, "QuotaReserved")
    await fleet.reactivate(job)
    assert job.workload["spec"]["active"]
    assert is_condition_true(job.workload, "QuotaReserved")
    await fleet.delete(job)
    assert await fleet.manager.list_names("Workload") == []
    assert await fleet.get_mirror_kinds(job) == {"worker1": ["Workload", "Job"]}


async def test_every_kind_of_job_can_run(fleet):
    await fleet.install([kind.build_crd() for name, kind in KINDS.items() if name not in BUILT_IN])
    started = await asyncio.gather(*(fleet.start(name.lower(), kind=kind) for name, kind in KINDS.items()))
    for job in started:
        assert await fleet.get_mirror_kinds(job) == {"worker1": ["Workload", job.kind.kind]}

    group = await fleet.start("group", kind=KINDS["Pod"], pods=2)
    assert group.workload_name == "group"
    assert await fleet.get_mirror_kinds(group) == {"worker1": ["Workload", "Pod", "Pod"]}


async def test_kueue_can_be_upgraded_while_its_objects_exist(fleet):
    await fleet.manager.install(build_kueue_crds("v1beta1"))
    job = await fleet.start("train")
    assert job.workload["apiVersion"] == "kueue.x-k8s.io/v1beta1"

    await fleet.manager.install(build_kueue_crds("v1beta2"))
    assert (await fleet.manager.read(job.workload))["apiVersion"] == "kueue.x-k8s.io/v1beta2"
    with pytest.raises(ApiError, match="404"):
        await fleet.manager.request("GET", "/apis/kueue.x-k8s.io/v1beta1/workloads")

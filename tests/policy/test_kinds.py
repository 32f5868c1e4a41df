"""The table of job kinds, and the sum of a Workload's requests."""

import pytest

from mkgc.kinds import JOB_KINDS
from mkgc.kueue.jobs import is_managed_by_multikueue, is_running, is_suspended
from mkgc.sandbox import jobs
from tests.policy.in_memory_fleet import decode_workload
from tests.policy.objects import (
    RunningJob,
)

KINDS = {kind.kind: kind for kind in JOB_KINDS.values()}
REPLICAS = {"replicaStatuses": {"Master": {"active": 0}, "Worker": {"active": 0}}}
LISTED = [{"name": "main", "active": 0, "ready": 1, "succeeded": 0, "failed": 0, "suspended": 0}]


def build_condition(name):
    return {"conditions": [{"type": name, "status": "False", "reason": "Running", "message": ""}]}


PATCHES = {
    "Job": {"active": 0, "ready": 0},
    "JobSet": {"replicatedJobsStatus": LISTED},
    **dict.fromkeys(("TFJob", "PyTorchJob", "PaddleJob", "XGBoostJob", "JAXJob", "MPIJob"), REPLICAS),
    "TrainJob": {"jobsStatus": LISTED},
    "RayJob": {"jobDeploymentStatus": "Suspended"},
    "RayCluster": {"state": "suspended"},
    "RayService": build_condition("Ready"),
    "AppWrapper": build_condition("QuotaReserved"),
    "SparkApplication": {"applicationState": {"state": "SUSPENDED"}},
}


@pytest.mark.parametrize("name", PATCHES)
def test_active_job_gets_its_kinds_patch_and_an_inactive_one_none(name):
    build_patch, status = KINDS[name].build_inactive_patch, jobs.KINDS[name].active
    assert build_patch(status) == PATCHES[name]
    assert build_patch(status | PATCHES[name]) is None
    assert build_patch({}) is None


def test_pods_and_sets_have_no_patch():
    assert {name for name in KINDS if not KINDS[name].build_inactive_patch} == {
        "Pod",
        "StatefulSet",
        "LeaderWorkerSet",
    }


def test_patch_of_conditions_resends_the_others():
    other = {"type": "Upgrading", "status": "True"}
    patch = KINDS["RayService"].build_inactive_patch(
        {"conditions": [other, {"type": "Ready", "status": "True"}]}
    )
    assert patch == {"conditions": [other, {"type": "Ready", "status": "False"}]}


@pytest.mark.parametrize("name", PATCHES)
def test_managed_by_and_suspend_are_found_where_the_kind_has_them(name):
    run, kind = RunningJob(kind=name), KINDS[name]
    for job, expected in ((run.originals[0], True), (run.job, False), ({"spec": "malformed"}, False)):
        assert (is_managed_by_multikueue(kind, job), is_suspended(kind, job)) == (expected, expected)


@pytest.mark.parametrize(
    ("kind", "fields", "expected"),
    [
        ("Job", {}, True),
        ("Job", {"spec": {"suspend": True}}, False),
        ("Job", {"status": {"conditions": [{"type": "Complete", "status": "True"}]}}, False),
        ("Job", {"status": {"conditions": [{"type": "Failed", "status": "False"}]}}, True),
        ("Pod", {"status": {"phase": "Pending"}}, True),
        ("Pod", {"status": {"phase": "Succeeded"}}, False),
        ("RayJob", {"status": {"jobDeploymentStatus": "Complete"}}, False),
        ("RayService", {"spec": {"suspend": True}}, False),
        ("RayService", {"spec": {"rayClusterConfig": {"suspend": True}}}, False),
        ("StatefulSet", {}, True),
    ],
)
def test_job_is_running_unless_it_is_suspended_or_finished(kind, fields, expected):
    assert is_running(KINDS[kind], RunningJob(kind=kind).job | fields) is expected


def build_container(requests=(), limits=(), **fields):
    return {"resources": {"requests": dict(requests), "limits": dict(limits)}, **fields}


@pytest.mark.parametrize(
    ("containers", "init", "expected"),
    [
        ([build_container({"cpu": "500m"}), build_container({"cpu": 1})], [], {"cpu": "4500m"}),
        (
            [build_container({"cpu": "1"}, {"cpu": "2", "nvidia.com/gpu": "4"})],
            [],
            {"cpu": "3", "nvidia.com/gpu": "12"},
        ),
        ([build_container({"memory": "1Gi"})], [build_container({"memory": "2Gi"})], {"memory": "6Gi"}),
        (
            [build_container({"cpu": "1"})],
            [build_container({"cpu": "1"}, restartPolicy="Always")],
            {"cpu": "6"},
        ),
        ([build_container({"cpu": "lots", "memory": "1Mi"}), {}], [], {"memory": "3Mi"}),
    ],
)
def test_requests_add_up_over_three_pods(containers, init, expected):
    workload = RunningJob().workload
    template = {"spec": {"containers": containers, "initContainers": init}}
    workload["spec"]["podSets"] = [{"count": 3, "template": template}]
    assert dict(decode_workload(workload).requests) == expected

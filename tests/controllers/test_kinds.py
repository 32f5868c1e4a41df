"""Every job kind, and the special cases of some kinds."""

import asyncio

from mkgc.kinds import JOB_KINDS
from mkgc.sandbox import jobs, workloads
from mkgc.sandbox.jobs import KINDS
from tests.faults.steps import wait_until_workers_synced
from tests.support.scenarios import (
    ELASTIC,
    add_sibling_workload,
    build_finalizer_patch,
    install_kinds,
    reject_and_reset,
)
from tests.support.waiting import assert_remains, wait_until

MANAGED = "kueue.x-k8s.io/managed"
# The fields that Kueue's IsActive reads, after mkgc has marked the job inactive.
INACTIVE_REPLICAS = {"replicaStatuses": {"Master": {"active": 0}, "Worker": {"active": 0}}}
INACTIVE_LIST = [{"name": "main", "active": 0, "ready": 1, "succeeded": 0, "failed": 0, "suspended": 0}]
INACTIVE = {
    "Job": {"ready": 0},
    "JobSet": {"replicatedJobsStatus": INACTIVE_LIST},
    **dict.fromkeys(
        ("TFJob", "PyTorchJob", "PaddleJob", "XGBoostJob", "JAXJob", "MPIJob"), INACTIVE_REPLICAS
    ),
    "TrainJob": {"jobsStatus": INACTIVE_LIST},
    "RayJob": {"jobDeploymentStatus": "Suspended"},
    "SparkApplication": {"applicationState": {"state": "SUSPENDED"}},
    "RayCluster": {"state": "suspended"},
    "RayService": {"conditions": [{"type": "Ready", "status": "False", "reason": "Running", "message": ""}]},
    "AppWrapper": {
        "conditions": [{"type": "QuotaReserved", "status": "False", "reason": "Running", "message": ""}]
    },
}


async def use_limited_credentials(fleet, *extra_rules):
    """Register worker1 with Kueue's usual permissions, except on StatefulSets."""
    verbs = ["create", "get", "list", "watch", "delete"]
    rule = {"apiGroups": ["", "batch", "kueue.x-k8s.io"], "resources": ["*"], "verbs": verbs}
    await fleet.worker1.grant("limited", [rule, *extra_rules])
    await fleet.register("worker1", fleet.get_cluster("worker1").build_kubeconfig("limited"))


async def test_every_kind_is_collected_and_its_quota_released(fleet):
    assert {name for _, name in JOB_KINDS} == KINDS.keys() - {"PipelineRun"}
    await install_kinds(fleet, *KINDS.values())
    await fleet.write_configmap(externalFrameworks=[{"name": "PipelineRun.v1.tekton.dev"}])
    started = await asyncio.gather(*(fleet.start(name.lower(), kind=kind) for name, kind in KINDS.items()))
    async with fleet.run_daemon("--grace", "1s") as daemon:
        for job in started:
            await fleet.reject(job)
            await fleet.reset(job)
        for job in started:
            await fleet.wait_until_collected(job)
        await daemon.wait_for_records("quota_released", len(INACTIVE))
        [stranded] = await daemon.wait_for_records("quota_stranded")
        assert await daemon.get_metric("mkgc_worker_up") == 2
    assert {record["object"]["kind"] for record in daemon.list_records("deleted")} == {"Workload", *KINDS}
    statuses = {j.kind.kind: (await fleet.manager.read(j.job)).get("status") for j in started}
    assert {kind: statuses[kind] for kind in INACTIVE} == INACTIVE
    assert "PipelineRun" in stranded["evidence"]


async def test_kind_installed_later_is_discovered(fleet):
    async with fleet.run_daemon() as daemon:
        await wait_until(lambda: daemon.get_metric("mkgc_worker_up"), 2)
        await install_kinds(fleet, KINDS["JobSet"])
        job = await fleet.start("late", kind=KINDS["JobSet"])
        await fleet.reject(job)
        await fleet.wait_until_collected(job, timeout=30)


async def test_kind_that_may_not_be_listed_is_reported_and_holds_the_orphans(fleet):
    await use_limited_credentials(fleet, {"apiGroups": ["apps"], "resources": ["*"], "verbs": ["create"]})
    rejected, orphan = await fleet.start("rejected"), await fleet.start("orphan")
    await fleet.reject(rejected)
    await fleet.delete(orphan)
    result = await fleet.run_mkgc("run", "--once", "--no-dry-run", "--grace", "0", "--max-orphans", "500")
    assert result.code == 3
    assert "cannot list StatefulSet" in result.stderr
    assert {r["workload"]["job"] for r in result.list_records("deleted")} == {"rejected"}
    assert {r["workload"]["job"] for r in result.list_records("held")} == {"orphan"}


async def test_operators_finalizer_stays_and_only_kueues_own_is_removed(fleet):
    job = await fleet.start("train")
    await fleet.worker1.patch(job.workload, build_finalizer_patch(workloads.FINALIZER))
    await fleet.worker1.patch(job.job, build_finalizer_patch("ray.io/rayjob-finalizer"))
    async with fleet.run_daemon("--stuck-after", "1s") as daemon:
        await fleet.reject(job)
        await fleet.reset(job)
        [stuck] = await daemon.wait_for_records("stuck")
        await assert_remains(lambda: fleet.get_mirror_kinds(job), {"worker1": ["Job"]})
        assert [r["object"]["kind"] for r in daemon.list_records("deleted")] == ["Workload"]
        assert not daemon.list_records("quota_released")
        await fleet.worker1.patch(job.job, build_finalizer_patch())
        await daemon.wait_for_records("quota_released")
    assert stuck["finalizers"] == ["ray.io/rayjob-finalizer"]
    events = [r["event"] for r in daemon.list_records(object=stuck["object"])]
    assert events == ["intent", "terminating", "stuck", "deleted"]
    writes = [(write.verb, write.resource) for write in fleet.list_writes("worker1")]
    assert writes == [("delete", "workloads"), ("patch", "workloads"), ("delete", "jobs")]


async def test_pod_group_is_marked_finished_and_its_workload_is_deleted_last(fleet):
    group = await fleet.start("group", kind=KINDS["Pod"], pods=20)
    for pod in group.jobs:
        await fleet.worker1.patch(pod, build_finalizer_patch(MANAGED))
    async with fleet.run_daemon() as daemon:
        await fleet.reject(group)
        await daemon.wait_for_records("terminating", 20)
        assert workloads.is_condition_true(await fleet.worker1.read(group.workload), "Finished")
        # As the worker's Kueue does for a Finished Workload.
        for pod in group.jobs:
            await fleet.worker1.patch(pod, build_finalizer_patch())
        await daemon.wait_for_records("deleted", 20)
        await fleet.wait_until_collected(group)
    writes = [(write.verb, write.resource) for write in fleet.list_writes("worker1")]
    assert writes[:21] == [("patch", "workloads/status"), *[("delete", "pods")] * 20]
    # The Kubernetes garbage collector may delete the Workload first, because the pods own it.
    assert writes[21:] in ([], [("delete", "workloads")])


async def test_pods_that_an_old_kueue_orphaned_are_deleted_with_their_job(fleet):
    job, live = await fleet.start("train", pods=2), await fleet.start("live")
    await wait_until(lambda: fleet.count_pods(job), {"worker1": 2}, timeout=60)
    async with fleet.run_daemon("--grace", "0") as daemon:
        await wait_until(lambda: daemon.get_metric("mkgc_worker_up"), 2)
        for submission in (job, live):
            await wait_until(lambda submission=submission: fleet.count_pods(submission))
            await fleet.worker1.delete(submission.job, propagation="Orphan")
            await wait_until(
                lambda submission=submission: fleet.get_mirror_kinds(submission),
                {"worker1": ["Workload"]},
                timeout=60,
            )
        await fleet.reject(job)
        await wait_until(lambda: fleet.count_pods(job), {}, timeout=30)
        assert await fleet.count_pods(live) == {"worker1": 1}


async def test_children_that_inherit_the_origin_label_are_not_touched(fleet):
    job = await fleet.start("train")
    parent = await fleet.worker1.create(
        {"kind": "ConfigMap", "metadata": {"name": "parent", "namespace": fleet.namespace}}
    )
    child = jobs.build_mirror_job(jobs.build_job("child", fleet.namespace), job.workload_name, fleet.origin)
    child["metadata"]["ownerReferences"] = [workloads.build_owner_reference(parent)]
    await fleet.worker1.create(child)
    await fleet.reject(job)
    async with fleet.run_daemon("--grace", "0") as daemon:
        await daemon.wait_for_records("deleted", 2)
        await assert_remains(lambda: fleet.worker1.list_names("Job", fleet.namespace), ["child"])


async def test_elastic_job_stays_while_any_of_its_workloads_is_live(fleet):
    job = await fleet.start("elastic", annotations=ELASTIC)
    successor = await add_sibling_workload(fleet, job, "job-elastic-grown")
    await fleet.finish(job, "WorkloadSliceReplaced")
    async with fleet.run_daemon("--grace", "0"):
        await assert_remains(fleet.list_writes, [], seconds=1.5)
        await fleet.reject(successor)
        await fleet.wait_until_collected(job)
        await fleet.wait_until_collected(successor)


async def test_live_read_of_a_shared_job_finds_a_sibling_that_the_cache_lacks(fleet):
    proxy = await fleet.add_proxy("manager")
    job = await fleet.start("elastic", annotations=ELASTIC)
    async with fleet.run_daemon("--grace", "0") as daemon:
        with proxy.hold(method="GET", path=f"namespaces/{fleet.namespace}/workloads") as listing:
            await fleet.finish(job, "WorkloadSliceReplaced")
            await listing.wait_for_hits()
            with proxy.hold_events():
                await fleet.manager.create(
                    workloads.reserve_quota(workloads.build_workload(job.job, name="grown"))
                )
                listing.clear()
                await daemon.wait_for_records("spared", 2)
    assert fleet.list_writes() == []


async def test_leader_worker_set_is_deleted_after_all_its_workloads(fleet):
    await install_kinds(fleet, KINDS["LeaderWorkerSet"])
    job = await fleet.start("serve", kind=KINDS["LeaderWorkerSet"])
    replica = await add_sibling_workload(fleet, job, "leaderworkerset-serve-1")
    async with fleet.run_daemon("--grace", "0"):
        await fleet.reject(job)
        await assert_remains(lambda: fleet.list_writes("worker1"), [])
        await fleet.reject(replica)
        await fleet.wait_until_collected(job)
    assert [write.resource for write in fleet.list_writes("worker1")] == [
        "workloads",
        "workloads",
        "leaderworkersets",
    ]


async def test_rejected_spark_application_is_deleted_and_its_quota_released(fleet):
    kind = KINDS["SparkApplication"]
    await install_kinds(fleet, kind)
    job = await fleet.start("spark", kind=kind)
    await reject_and_reset(fleet, job)
    result = await fleet.run_mkgc("run", "--once", "--no-dry-run")
    assert await fleet.get_mirror_kinds(job) == {}
    assert len(result.list_records("quota_released")) == 1
    assert (await fleet.manager.read(job.job))["status"]["applicationState"]["state"] != "RUNNING"


async def test_concurrent_admission_variant_is_not_a_mirror(fleet):
    job = await fleet.start("train")
    parent = await fleet.worker1.read(job.workload)
    variant = workloads.build_mirror_workload(job.workload, fleet.origin)
    variant["metadata"] |= {
        "name": "job-train-variant-spot-1a2b3",
        "ownerReferences": [workloads.build_owner_reference(parent)],
    }
    await fleet.worker1.create(workloads.admit_workload(workloads.reserve_quota(variant, checks=())))
    result = await fleet.run_mkgc("run", "--once", "--no-dry-run", "--grace", "0", "--max-orphans", "500")
    assert fleet.list_writes() == []
    assert [record["event"] for record in result.list_records()] == ["started", "stopped"]


async def test_kind_that_kueues_credentials_can_neither_create_nor_list_holds_no_orphan(fleet):
    await use_limited_credentials(fleet)
    job = await fleet.start("train")
    async with fleet.run_daemon("--grace", "0") as daemon:
        await wait_until_workers_synced(daemon)
        await fleet.delete(job)
        await wait_until(lambda: daemon.list_records("held") + daemon.list_records("deleted"))
        assert daemon.list_records("held") == []
        await fleet.wait_until_collected(job)

import asyncio
import re

import pytest

from mkgc.cli.explain import parse_target
from mkgc.sandbox import jobs
from mkgc.sandbox.jobs import KINDS
from tests.cli.output import unwrap_text
from tests.cli.rbac import CONTEXTS, become_viewer


def list_verdicts(result):
    """Return tuples of (worker, mirror, action, reason)."""
    sections = re.findall(r"^On (\S+): (\w+) \((\w+)\)\n((?: .*\n)+)", result.stdout, re.MULTILINE)
    return {
        (worker, mirror, action, reason)
        for worker, action, reason, body in sections
        for mirror in re.findall(r"Mirror: +([^,]+)", body)
    }


async def add_event(fleet, involved_object, message, namespace=None):
    namespace = namespace or fleet.namespace
    event = {
        "kind": "Event",
        "metadata": {"generateName": "event-", "namespace": namespace},
        "involvedObject": {
            "kind": involved_object["kind"],
            "name": involved_object["metadata"]["name"],
            "namespace": namespace,
        },
        "type": "Normal",
        "reason": "Happened",
        "message": message,
    }
    await fleet.manager.create(event)


async def test_workload_name_lists_only_that_workload_and_its_job(fleet):
    job, _ = await asyncio.gather(fleet.start("train"), fleet.start("bystander"))
    await fleet.reject(job)
    await add_event(fleet, job.workload, "the check said no")
    result = await fleet.run_mkgc("explain", f"{fleet.namespace}/{job.workload_name}")

    assert result.code == 0
    assert list_verdicts(result) == {
        ("worker1", f"Workload/{job.workload_name}", "delete", "rejected"),
        ("worker1", "Job/train", "delete", "rejected"),
    }
    for expected in (
        "active, holds quota, dispatched to worker1",
        "dispatch is Rejected: refused by policy",
        "unless the Workload is reactivated",
        f"kubectl annotate -n {fleet.namespace} workloads.kueue.x-k8s.io/{job.workload_name} mkgc/keep=true",
        f"mkgc apply --cluster worker1 -n {fleet.namespace} --job train",
        "No mirror on worker2",
        "the check said no",
    ):
        assert expected in unwrap_text(result.stdout)
    requests = [request for name in ("manager", *fleet.workers) for request in fleet.list_requests(name)]
    lists = [r for r in requests if r.verb == "list" and r.resource in ("workloads", "jobs", "pods")]
    # Orphaned pods have no predictable name, so they are selected by their job's label.
    assert {r.name for r in lists if "job-name%3Dtrain" not in r.uri} == {job.workload_name, "train"}
    assert fleet.list_writes() == []


async def test_verdicts_equal_the_plans_where_they_depend_on_other_objects(fleet):
    await fleet.create_namespace(other_namespace := f"{fleet.namespace}-other")
    group, orphan, other_orphan, duplicate, renamed = await asyncio.gather(
        fleet.start("group", kind=KINDS["Pod"], pods=2),
        fleet.start("orphan"),
        fleet.start("orphan", namespace=other_namespace),
        fleet.start("duplicate"),
        fleet.start("renamed", "worker2"),
    )
    await fleet.reject(group)
    await fleet.delete(orphan)
    await fleet.delete(other_orphan)
    await fleet.run(duplicate, "worker2", alone=False)
    # An earlier job of the same name is still there, and is another Workload's.
    await fleet.worker1.create(jobs.build_mirror_job(renamed.job, "job-renamed-00000", fleet.origin))
    await fleet.release_quota(group)
    flags = ("--max-orphans", "1", "--grace", "0")

    items = (await fleet.run_mkgc("plan", "--all", "-o", "json", *flags)).json()["items"]
    cases = [(group, "rejected"), (orphan, "orphaned"), (duplicate, "duplicate"), (renamed, "live")]
    for job, reason in cases:
        result = await fleet.run_mkgc("explain", f"{fleet.namespace}/{job.workload_name}", *flags)
        assert list_verdicts(result) == {
            (item["cluster"], f"{item['kind']}/{item['name']}", item["action"], item["reason"])
            for item in items
            if item["workload"] == job.workload_name
        }
        assert {verdict[3] for verdict in list_verdicts(result)} == {reason}
        assert ("--override breaker" in unwrap_text(result.stdout)) == (job is orphan)


async def test_job_name_is_found_after_the_managers_objects_are_deleted(fleet):
    job = await fleet.start("train")
    await add_event(fleet, job.workload, "it was evicted")
    cluster = {"kind": "MultiKueueCluster", "metadata": {"name": "worker1"}}
    for name in ("train", "train-2"):
        await add_event(fleet, cluster, f"deleted Job {fleet.namespace}/{name}.", "default")
    await fleet.delete(job)

    left = await fleet.run_mkgc("explain", "train")
    assert {verdict[3] for verdict in list_verdicts(left)} == {"orphaned"}
    assert "Manager: has no such Workload" in unwrap_text(left.stdout)

    for mirror in (job.workload, job.job):
        await fleet.worker1.delete(mirror)
    gone, unknown = await asyncio.gather(
        fleet.run_mkgc("explain", "train", "-n", fleet.namespace),
        fleet.run_mkgc("explain", f"{fleet.namespace}/trian"),
    )
    assert gone.code == 0
    assert "it was evicted" in gone.stdout
    assert f"deleted Job {fleet.namespace}/train." in gone.stdout
    assert "train-2" not in gone.stdout
    assert f"mkgc audit --from-cluster --job {fleet.namespace}/train" in gone.stdout
    assert unknown.code == 1
    assert "no Workload, job or mirror is named" in unknown.stderr


async def test_stranded_quota_is_shown_with_its_command(fleet):
    job = await fleet.start("train")
    await fleet.reject(job)
    await fleet.reset(job)
    for mirror in (job.workload, job.job):
        await fleet.worker1.delete(mirror)
    command = f"mkgc apply -n {fleet.namespace} --workload {job.workload_name}"
    target = f"{fleet.namespace}/{job.workload_name}"
    plan, explained = await asyncio.gather(fleet.run_mkgc("plan"), fleet.run_mkgc("explain", target))

    assert command in unwrap_text(plan.stdout)
    assert "was Rejected, and Kueue has reset it" in explained.stdout
    assert command in explained.stdout
    assert "Quota: still held" in unwrap_text(explained.stdout)


async def test_namespaced_user_is_told_that_the_breaker_was_not_evaluated(fleet):
    await fleet.delete(await fleet.start("train"))
    await become_viewer(fleet)
    result = await fleet.run_mkgc(
        "explain", f"{fleet.namespace}/train", *CONTEXTS, "--grace", "0", "--max-orphans", "1"
    )

    assert result.code == 0
    assert ("worker1", "Job/train", "delete", "orphaned") in list_verdicts(result)
    assert "Guard breaker could not be evaluated" in result.stdout


@pytest.mark.parametrize(
    ("target", "namespaces", "expected"),
    [
        ("ml/sweep", [], [("ml", "sweep", "")]),
        ("sweep", ["ml"], [("ml", "sweep", "")]),
        ("job/sweep", ["ml"], [("ml", "sweep", "Job")]),
        ("jobs.batch/sweep", [], [(None, "sweep", "Job")]),
        ("RayJob/sweep", ["ml", "web"], [(None, "sweep", "RayJob")]),
        ("wl/sweep", ["ml"], [("ml", "sweep", "Workload")]),
        ("jobs/sweep", [], [("jobs", "sweep", ""), (None, "sweep", "Job")]),
    ],
)
def test_prefix_is_a_namespace_or_a_kind(target, namespaces, expected):
    assert parse_target(target, namespaces) == expected


async def test_kind_prefix_selects_only_that_kind(fleet):
    await fleet.start("train")
    namespaced, everywhere, other_kind = await asyncio.gather(
        fleet.run_mkgc("explain", "job/train", "-n", fleet.namespace),
        fleet.run_mkgc("explain", "job/train", "-n", "other", "-A"),
        fleet.run_mkgc("explain", "jobset/train", "-n", fleet.namespace),
    )
    for result in (namespaced, everywhere):
        assert ("worker1", "Job/train", "keep", "live") in list_verdicts(result)
    assert (other_kind.code, "no JobSet is named" in other_kind.stderr) == (1, True)

"""Two releases that split one fleet by --cluster or by --namespace, each with its own Lease."""

import asyncio
from collections import Counter
from contextlib import asynccontextmanager

from tests.support.scenarios import (
    build_finalizer_patch,
    get_active_count,
    list_quota_patches,
    list_worker_writes,
    reject_and_reset,
    start_duplicate,
    start_jobs,
)
from tests.support.waiting import assert_remains, wait_until


@asynccontextmanager
async def run_shards(fleet, flag, first_value, second_value):
    common = ("--grace", "0.5s", "--leader-elect", "--lease-name")
    async with (
        fleet.run_daemon(*common, "mkgc-first", flag, first_value) as first,
        fleet.run_daemon(*common, "mkgc-second", flag, second_value) as second,
    ):
        for shard in (first, second):
            await shard.wait_for_records("leading")
        yield first, second


async def wait_until_cleared(fleet, submissions):
    for job in submissions:
        await fleet.wait_until_collected(job)
        await wait_until(lambda job=job: get_active_count(fleet, job), 0)


def assert_each_write_happened_once(fleet, shards, submissions, mirror_count):
    deleted_uids = Counter(write.body["preconditions"]["uid"] for write in list_worker_writes(fleet))
    assert list(deleted_uids.values()) == [1] * mirror_count
    assert (
        Counter(r["object"]["uid"] for shard in shards for r in shard.list_records("deleted")) == deleted_uids
    )
    expected = sorted(job.name for job in submissions)
    assert sorted(patch.name for patch in list_quota_patches(fleet) if patch.code == 200) == expected
    released = [record for shard in shards for record in shard.list_records("quota_released")]
    assert sorted(record["workload"]["job"] for record in released) == expected


async def test_shards_by_cluster_delete_each_mirror_once_and_release_quota_after_the_last_copy(fleet):
    rejected = [job for worker in fleet.workers for job in await start_jobs(fleet, worker, 3, worker)]
    duplicate, live = await start_duplicate(fleet, "duplicate"), await fleet.start("live", "worker2")
    await fleet.worker2.patch(duplicate.job, build_finalizer_patch("example.com/operator"))
    async with run_shards(fleet, "--cluster", "worker1", "worker2") as shards:
        await asyncio.gather(*(reject_and_reset(fleet, job) for job in (*rejected, duplicate)))
        await wait_until_cleared(fleet, rejected)
        await wait_until(lambda: fleet.get_mirror_kinds(duplicate), {"worker2": ["Job"]})
        await assert_remains(lambda: get_active_count(fleet, duplicate), 1, seconds=1.5)
        await fleet.worker2.patch(duplicate.job, build_finalizer_patch())
        await wait_until_cleared(fleet, [duplicate])
    assert_each_write_happened_once(fleet, shards, [*rejected, duplicate], mirror_count=16)
    assert [{r["cluster"] for r in shard.list_records("intent")} for shard in shards] == [
        {"worker1"},
        {"worker2"},
    ]
    assert await fleet.get_mirror_kinds(live) == {"worker2": ["Workload", "Job"]}


async def test_shard_releases_no_quota_while_another_shards_worker_runs_an_unassigned_copy(fleet):
    duplicate = await start_duplicate(fleet, "duplicate")
    assigned = duplicate.workload["status"]["clusterName"]
    [other] = fleet.workers.keys() - {assigned}
    async with fleet.run_daemon("--cluster", assigned, "--stuck-after", "0.5s") as daemon:
        await reject_and_reset(fleet, duplicate)
        [stranded] = await daemon.wait_for_records("quota_stranded")
        assert f"its job is on {other}" in stranded["evidence"]
        assert list_quota_patches(fleet) == []
        await fleet.workers[other].delete(duplicate.job)
        await daemon.wait_for_records("quota_released")
    assert fleet.list_writes(other) == []


async def test_shards_by_namespace_delete_each_mirror_once_and_release_only_their_own_quota(fleet):
    namespaces = [fleet.namespace, f"{fleet.namespace}-second"]
    await fleet.create_namespace(namespaces[1])
    rejected = [
        await fleet.start(f"job-{index}-{worker}", worker, namespace=namespace)
        for index, namespace in enumerate(namespaces)
        for worker in fleet.workers
    ]
    live = await fleet.start("live", namespace=namespaces[1])
    async with run_shards(fleet, "--namespace", *namespaces) as shards:
        await asyncio.gather(*(reject_and_reset(fleet, job) for job in rejected))
        await wait_until_cleared(fleet, rejected)
    assert_each_write_happened_once(fleet, shards, rejected, mirror_count=8)
    for shard, namespace in zip(shards, namespaces, strict=True):
        assert {r["object"]["namespace"] for r in shard.list_records() if r["object"]} == {namespace}
    assert await get_active_count(fleet, live) == 1

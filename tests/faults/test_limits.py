"""Objects that are large, deep, many or undecodable, and watches that overflow or stall."""

import asyncio
import json
from functools import partial

import pytest

from mkgc.kube import reflector
from mkgc.kube.client import connect
from mkgc.kube.errors import InvalidResponseError, TooLargeError
from mkgc.kube.kubeconfig import UserKubeconfig
from mkgc.kube.listing import Query
from mkgc.kube.meta import decode_metadata
from mkgc.kube.resource import JOBS
from mkgc.kube.response import DEPTH_LIMIT, OBJECT_LIMIT, decode
from mkgc.runtime.tasks import run_in_background
from mkgc.sandbox.client import MERGE_PATCH
from tests.faults.steps import assert_collects_new_job, wait_until_workers_synced
from tests.support.waiting import assert_remains, wait_until


def count_workload_lists(fleet):
    requests = [request for cluster in ("manager", "worker1") for request in fleet.list_requests(cluster)]
    return sum((request.verb, request.resource) == ("list", "workloads") for request in requests)


async def add_nested_field(client, workload, depth):
    """The patch is built as text, because Python's json module cannot encode this depth."""
    patch = '{"spec": {"note": ' + '{"a": ' * depth + "1" + "}" * (depth + 2)
    headers = {"Content-Type": MERGE_PATCH}
    async with client.session.patch(
        client.get_object_path(workload), data=patch, headers=headers
    ) as response:
        assert response.ok, await response.text()


async def test_object_as_large_as_kubernetes_allows_is_watched_and_collected(fleet):
    async with fleet.run_daemon() as daemon:
        await wait_until_workers_synced(daemon)
        job = await fleet.start("large", workers=["worker1"], size=1_200_000)
        await fleet.reject(job)
        await fleet.wait_until_collected(job)
    assert count_workload_lists(fleet) == 2


async def test_deeply_nested_object_fails_neither_a_list_nor_a_watch(fleet):
    async def submit_nested_job(name):
        job = await fleet.submit(name, workers=["worker1"])
        await fleet.manager.patch(job.workload, {"metadata": {"finalizers": None}})
        await fleet.reject(job)
        for client in (fleet.manager, fleet.worker1):
            await add_nested_field(client, job.workload, 2000)
        return job

    jobs = []
    try:
        jobs.append(await submit_nested_job("listed"))
        async with fleet.run_daemon() as daemon:
            await daemon.wait_for_records("deleted")
            await add_nested_field(fleet.manager, jobs[0].workload, 2001)
            await assert_collects_new_job(fleet, "train")
        assert count_workload_lists(fleet) == 2
    finally:
        for job in jobs:
            for client in (fleet.manager, fleet.worker1):
                (await client.session.delete(client.get_object_path(job.workload))).close()


def test_only_values_beyond_the_depth_limit_are_pruned():
    text = r'a "quoted" ]} [{ \\'
    deep = "[" * 200_000 + json.dumps(text) + "]" * 200_000
    decoded = decode(f'{{"a": {json.dumps(text)}, "deep": [{deep}, {deep}], "z": [1]}}'.encode(), dict)
    assert (decoded["a"], decoded["z"], len(decoded["deep"])) == (text, [1], 2)
    assert json.dumps(decoded["deep"][1]) == "[" * (DEPTH_LIMIT - 3) + "null" + "]" * (DEPTH_LIMIT - 3)


def test_truncated_deep_response_is_refused():
    with pytest.raises(InvalidResponseError):
        decode(b'{"a": ' + b"[" * 200_000, dict)


async def test_undecodable_object_is_held_and_reported_and_blocks_no_other(fleet):
    owner, mirror = await fleet.start("live-invalid-owner"), await fleet.start("live-invalid-mirror")
    await fleet.manager.patch(owner.workload, {"spec": {"active": "perhaps"}})
    await fleet.worker1.patch(mirror.workload, {"spec": {"podSets": 7}})
    await fleet.manager.create({"kind": "MultiKueueCluster", "metadata": {"name": "invalid"}, "spec": 7})
    async with fleet.run_daemon("--grace", "0") as daemon:
        held = await daemon.wait_for_records("held", 4)
        await daemon.wait_for_records("worker_down", cluster="invalid")
        await assert_collects_new_job(fleet, "train")
    assert {record["evidence"].partition(" cannot be decoded")[0] for record in held} == {
        f"manager Workload {owner.workload_name}",
        f"mirror Workload {mirror.workload_name}",
    }


async def test_more_watches_than_the_librarys_pool_holds_do_not_block_a_delete(fleet):
    namespaces = ",".join([fleet.namespace, *(f"team-{n}" for n in range(26))])
    async with fleet.run_daemon("--namespace", namespaces) as daemon:
        await wait_until_workers_synced(daemon)
        await wait_until(lambda: sum(r.verb == "watch" for r in fleet.list_requests("worker1")) > 100)
        await assert_collects_new_job(fleet, "train")


class NameHandler:
    """An EventHandler that stores object names and errors."""

    convert = staticmethod(decode_metadata)

    def __init__(self):
        self.names, self.errors = set(), []
        self.fail = self.errors.append

    def interrupt(self):
        pass

    def replace(self, items, requested_at):
        self.names = {item.name for item in items}

    def put(self, item):
        self.names.add(item.name)


async def test_response_or_watch_event_over_the_limit_is_refused(fleet):
    proxy, handler = await fleet.add_proxy("manager"), NameHandler()
    proxy.respond(200, "x" * (OBJECT_LIMIT + 2**20), when=lambda request: "limit" not in request.query)
    async with connect(UserKubeconfig(fleet.kubeconfig)) as client:
        with pytest.raises(TooLargeError, match="the response exceeds the limit of 16 MiB"):
            await client.read(JOBS, fleet.namespace, "any")
        async with run_in_background(
            partial(reflector.Reflector(client, Query(JOBS), handler).run, watch=True)
        ):
            await wait_until(lambda: handler.errors)
    assert str(handler.errors[0]) == "a watch event exceeds the limit of 16 MiB"


async def test_one_silent_watch_is_replaced_after_its_timeout(fleet, monkeypatch):
    monkeypatch.setattr(reflector, "WATCH_TIMEOUT_RANGE", (1, 1))
    monkeypatch.setattr(reflector, "WATCH_TIMEOUT_MARGIN", 1)
    proxy, handler = await fleet.add_proxy("manager"), NameHandler()
    silent = proxy.hold(when=lambda request: request.watch, times=1)
    async with (
        connect(UserKubeconfig(fleet.kubeconfig)) as client,
        run_in_background(partial(reflector.Reflector(client, Query(JOBS), handler).run, watch=True)),
    ):
        await asyncio.gather(silent.wait_for_hits(), wait_until(lambda: handler.names))
        await fleet.submit("later")
        await wait_until(lambda: "later" in handler.names)


@pytest.mark.parametrize(("workers", "concurrency_limit"), [(2, 32), (11, 12)])
async def test_fewer_deletions_are_in_flight_on_each_worker_of_a_large_fleet(
    fleet, workers, concurrency_limit
):
    proxy = await fleet.add_proxy("worker1")
    for number in range(2, workers):
        await fleet.register(f"worker{number + 1}", fleet.get_cluster("worker2").build_kubeconfig())
    jobs = await asyncio.gather(
        *(fleet.submit(f"job-{n}", workers=["worker1"]) for n in range(concurrency_limit + 3))
    )
    async with fleet.run_daemon():
        with proxy.hold(method="DELETE") as held:
            await asyncio.gather(*map(fleet.reject, jobs))
            await held.wait_for_hits(concurrency_limit)
            await assert_remains(lambda: len(held.hits), concurrency_limit)
        for job in jobs:
            await fleet.wait_until_collected(job)

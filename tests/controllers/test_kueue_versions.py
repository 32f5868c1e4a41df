"""Kueue's API versions, and a Kueue that is installed late, in another namespace or down."""

import asyncio

import pytest

from mkgc.sandbox.crds import build_kueue_crds
from mkgc.sandbox.processes import get_free_port
from tests.support.waiting import assert_remains, wait_until


@pytest.mark.parametrize(("manager", "worker"), [("v1alpha1", "v1beta2"), ("v1beta2", "v1beta1")])
async def test_manager_and_worker_may_be_on_different_releases(fleet, manager, worker):
    await fleet.manager.purge("MultiKueueCluster")
    await asyncio.gather(
        fleet.manager.uninstall(build_kueue_crds()), fleet.worker1.install(build_kueue_crds(worker))
    )
    await fleet.manager.install(build_kueue_crds(manager))
    await fleet.configure()
    job = await fleet.run(await fleet.submit("train"), link="label")
    async with fleet.run_daemon() as daemon:
        await fleet.reject(job)
        deleted = await daemon.wait_for_records("deleted", 2)
    assert deleted[0]["object"]["apiVersion"] == f"kueue.x-k8s.io/{worker}"
    assert await fleet.get_mirror_kinds(job) == {}


async def test_kueue_is_upgraded_under_a_running_mkgc(fleet):
    await asyncio.gather(*(client.uninstall(build_kueue_crds()) for client in fleet.clients))
    await fleet.install(build_kueue_crds("v1beta1"))
    await fleet.configure()
    before, after, live = await asyncio.gather(*map(fleet.start, ("before", "after", "live")))
    async with fleet.run_daemon("--grace", "0") as daemon:
        await fleet.reject(before)
        await fleet.wait_until_collected(before)
        await fleet.install(build_kueue_crds("v1beta1", "v1beta2"))
        await fleet.install(build_kueue_crds("v1beta2"))
        await fleet.reject(after)
        await fleet.wait_until_collected(after, timeout=30)
        deleted = await daemon.wait_for_records("deleted", 4)
    versions = [r["object"]["apiVersion"] for r in deleted if r["object"]["kind"] == "Workload"]
    assert versions == ["kueue.x-k8s.io/v1beta1", "kueue.x-k8s.io/v1beta2"]
    assert await fleet.get_mirror_kinds(live) == {"worker1": ["Workload", "Job"]}


async def test_stored_version_is_read_while_kueues_conversion_webhook_is_down(fleet):
    await asyncio.gather(*(client.uninstall(build_kueue_crds()) for client in fleet.clients))
    # As in Kueue 0.15, the preferred version is not the stored one.
    crds = build_kueue_crds("v1beta1", "v1beta2", stored="v1beta1")
    unreachable_webhook = {
        "conversionReviewVersions": ["v1"],
        "clientConfig": {"url": f"https://127.0.0.1:{get_free_port()}"},
    }
    for crd in crds:
        crd["spec"]["conversion"] = {"strategy": "Webhook", "webhook": unreachable_webhook}
    await fleet.install(crds)
    await fleet.configure()
    job = await fleet.start("train")
    await fleet.reject(job)
    async with fleet.run_daemon() as daemon:
        await fleet.wait_until_collected(job)
    assert not daemon.list_records("failed")


async def test_daemon_waits_for_kueue_and_finds_it_in_openshifts_namespace(fleet):
    await fleet.manager.uninstall(build_kueue_crds())
    for kind in ("ConfigMap", "Secret"):
        await fleet.manager.purge(kind, fleet.kueue_namespace)
    result = await fleet.run_mkgc("run", "--once")
    assert (result.code, "Kueue is not installed" in result.stderr) == (1, True)
    async with fleet.run_daemon(ready=False) as daemon:
        await wait_until(lambda: "Kueue is not installed" in daemon.stderr)
        assert ((await daemon.get("/healthz"))[0], await daemon.is_ready()) == (200, False)
        await fleet.manager.install(build_kueue_crds())
        await assert_remains(daemon.is_ready, False, seconds=2)
        fleet.kueue_namespace = "openshift-kueue-operator"
        await fleet.configure()
        job = await fleet.start("train")
        await fleet.reject(job)
        await fleet.wait_until_collected(job)
        assert await daemon.is_ready()

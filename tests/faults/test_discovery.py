"""Repeated discovery is cheap, and still detects every change of a CRD."""

from mkgc.kube.client import connect
from mkgc.kube.discovery import discover
from mkgc.kube.kubeconfig import UserKubeconfig
from mkgc.sandbox.crds import KUEUE, build_crd
from tests.support.waiting import wait_until

WORKLOAD, WIDGET, GADGET = (KUEUE, "Workload"), ("example.com", "Widget"), ("example.com", "Gadget")


async def test_cached_result_follows_a_new_kind_a_new_storage_version_and_a_terminating_crd(fleet):
    proxy = await fleet.add_proxy("manager")

    async def get_versions():
        proxy.requests.clear()
        resources = await discover(client, {WORKLOAD, WIDGET, GADGET})
        return {kind: resource.version for (_, kind), resource in resources.items()}

    async def wait_until_cached(expected_versions, expected_statuses):
        async def get_state():
            return await get_versions(), [request.status for request in proxy.requests]

        await wait_until(get_state, ({"Workload": "v1beta2", **expected_versions}, expected_statuses))

    widgets = build_crd(*WIDGET, "widgets", ["v1"])
    await fleet.manager.install([widgets])
    async with connect(UserKubeconfig(fleet.kubeconfig)) as client:
        await wait_until_cached({"Widget": "v1"}, [304])
        for stored in ("v1", "v2"):
            await fleet.manager.install([build_crd(*GADGET, "gadgets", ["v1", "v2"], stored=stored)])
            await wait_until_cached({"Widget": "v1", "Gadget": stored}, [304, 200])
        metadata = {"name": "last", "namespace": fleet.namespace, "finalizers": ["example.com/block"]}
        widget = await fleet.manager.create({"kind": "Widget", "metadata": metadata})
        await fleet.manager.delete(widgets)
        try:
            await wait_until_cached({"Gadget": "v2"}, [304, 200])
        finally:
            await fleet.manager.delete(widget, force=True)

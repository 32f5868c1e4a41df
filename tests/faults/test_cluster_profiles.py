"""Workers that a MultiKueueCluster references by ClusterProfile."""

import asyncio
import json
from base64 import b64encode

import pytest

from mkgc.kueue.cluster_profiles import CLUSTER_PROFILE
from mkgc.sandbox.crds import build_crd
from tests.faults.invariants import find_secret_leaks
from tests.faults.steps import assert_collects_new_job, wait_until_workers_synced
from tests.support.waiting import wait_until


async def install_profile_crd(fleet, version):
    definition = build_crd(*CLUSTER_PROFILE, "clusterprofiles", [version])
    await fleet.manager.install([definition])


def build_exec_config(fleet):
    """A plugin that counts its runs and prints the token of the user mkgc."""
    credential = fleet.directory / "credential"
    credential.write_text(json.dumps({"status": {"token": fleet.sandbox.tokens["mkgc"]}}))
    script = f"echo >> {fleet.directory}/runs; cat {credential}"
    return {"apiVersion": "client.authentication.k8s.io/v1", "command": "sh", "args": ["-c", script]}


def write_provider_file(fleet):
    unused = {"name": "second", "execConfig": build_exec_config(fleet) | {"command": "false"}}
    providers = [{"name": "first", "execConfig": build_exec_config(fleet)}, unused]
    (path := fleet.directory / "providers.json").write_text(json.dumps({"providers": providers}))
    return "--clusterprofile-provider-file", path


async def write_profile(fleet, name, url, *, field="accessProviders", providers=("second", "first")):
    ca_data = b64encode(fleet.sandbox.authority.certificate).decode()
    cluster = {"server": url, "certificate-authority-data": ca_data}
    metadata = {"name": name, "namespace": fleet.kueue_namespace}
    profile = await fleet.manager.apply({"kind": "ClusterProfile", "metadata": metadata, "spec": {}})
    await fleet.manager.patch_status(profile, {field: [{"name": p, "cluster": cluster} for p in providers]})
    return profile


async def register_profile(fleet, name):
    spec = {"clusterSource": {"kubeConfig": None, "clusterProfileRef": {"name": name}}}
    await fleet.manager.patch({"kind": "MultiKueueCluster", "metadata": {"name": name}}, {"spec": spec})


@pytest.mark.parametrize(
    ("version", "field"), [("v1alpha2", "accessProviders"), ("v1alpha1", "credentialProviders")]
)
async def test_workers_share_one_plugin_run_and_one_watch(fleet, version, field):
    await install_profile_crd(fleet, version)
    for name in fleet.workers:
        await write_profile(fleet, name, fleet.get_cluster(name).url, field=field)
        await register_profile(fleet, name)
    async with fleet.run_daemon(*write_provider_file(fleet)):
        await asyncio.gather(
            assert_collects_new_job(fleet, "east"), assert_collects_new_job(fleet, "west", "worker2")
        )
    assert (fleet.directory / "runs").read_text() == "\n"
    verbs = [
        request.verb for request in fleet.list_requests("manager") if request.resource == "clusterprofiles"
    ]
    assert sorted(verbs) == ["get", "get", "list", "watch"]
    assert await find_secret_leaks(fleet, [fleet.sandbox.tokens["mkgc"]]) == []


async def test_profile_is_followed_through_its_creation_changes_and_deletion(fleet):
    proxy = await fleet.add_proxy("worker1")
    await register_profile(fleet, "worker1")
    async with fleet.run_daemon(*write_provider_file(fleet)) as daemon:
        [record] = await daemon.wait_for_records("worker_down")
        assert "ClusterProfile worker1 does not exist" in record["error"]
        await install_profile_crd(fleet, "v1alpha2")
        await write_profile(fleet, "worker1", fleet.get_cluster("worker1").url)
        await wait_until_workers_synced(daemon)
        profile = await write_profile(fleet, "worker1", proxy.url)
        await wait_until(lambda: any(request.watch for request in proxy.requests))
        await assert_collects_new_job(fleet, "train")
        await fleet.manager.delete(profile)
        await wait_until_workers_synced(daemon, "worker1", value=0)


async def test_command_from_kueues_configmap_is_never_run(fleet):
    await install_profile_crd(fleet, "v1alpha2")
    providers = [{"name": "kueue", "execConfig": build_exec_config(fleet)}]
    await fleet.write_configmap(origin=fleet.origin, clusterProfile={"accessProviders": providers})
    await write_profile(fleet, "worker1", fleet.get_cluster("worker1").url, providers=["kueue"])
    await register_profile(fleet, "worker1")
    without_file, with_file = await asyncio.gather(
        fleet.run_mkgc("plan"), fleet.run_mkgc("plan", *write_provider_file(fleet))
    )
    assert (without_file.code, with_file.code) == (3, 3)
    assert "needs --clusterprofile-provider-file" in without_file.stdout + without_file.stderr
    assert (
        "has no provider of ClusterProfile kueue-system/worker1: kueue" in with_file.stdout + with_file.stderr
    )
    assert not (fleet.directory / "runs").exists()

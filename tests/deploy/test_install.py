"""The chart on a real API server, and mkgc with only the permissions that it grants."""

import re
import shlex

from tests.deploy.chart import CHART, WORKER_ROLES, Manifests, run_helm
from tests.deploy.release import Release, build_admin_environment, list_forbidden_requests, run_controller
from tests.support.waiting import wait_until

ROLES = ("ClusterRole", "ClusterRoleBinding", "Role", "RoleBinding")


async def start_and_reject_job(fleet, name, **options):
    job = await fleet.start(name, **options)
    await fleet.reject(job)
    await fleet.reset(job)
    return job


async def assert_no_permission_missing(fleet, release):
    """The daemon got no HTTP 403, and doctor reports no missing permission."""
    assert list_forbidden_requests(fleet, "manager", release.user) == set()
    [_, *flags], env = await release.build_pod_command()
    doctor = await fleet.run_mkgc("doctor", *flags, env=env)
    assert doctor.code == 0, doctor.stdout + doctor.stderr
    # doctor also attempts optional reads.
    fleet.get_cluster("manager").api_audit_log.discard_entries()


async def assert_collects_garbage(fleet, release, daemon, rejected):
    """It collects, releases quota, writes Events for a Workload and for an orphan, and holds its Lease."""
    orphan = await fleet.start("orphan", "worker2")
    await fleet.delete(orphan)
    for job in (rejected, orphan):
        await fleet.wait_until_collected(job)
    await daemon.wait_for_records("quota_released")
    assert not (await fleet.manager.read(rejected.job))["status"].get("active")

    async def list_events():
        return {(e["metadata"]["namespace"], e["reason"]) for e in await fleet.manager.list_objects("Event")}

    expected = {
        (fleet.namespace, "MirrorDeleted"),
        (fleet.namespace, "QuotaReleased"),
        ("default", "MirrorDeleted"),
    }

    async def list_missing_events():
        return expected - await list_events()

    await wait_until(list_missing_events, set())
    lease = await fleet.manager.get("Lease", "mkgc", release.namespace)
    assert lease["spec"]["holderIdentity"]
    assert await daemon.get_metric("mkgc_leader") == 1


async def test_release_upgrades_from_a_dry_run_to_deleting_and_retains_only_its_audit_volumes(fleet):
    release, manager = Release(fleet), fleet.manager

    async def get_pod_checksums():
        pods = await manager.list_objects("Pod", release.namespace)
        return {pod["metadata"]["name"]: pod["metadata"]["annotations"]["checksum/settings"] for pod in pods}

    async def get_expected_checksum():
        return (await release.get_installed_manifests()).pod["metadata"]["annotations"]["checksum/settings"]

    with run_controller(fleet, "manager", "statefulset"):
        notes = await release.install({"settings": {"grace": "1s"}, "networkPolicy": {"enabled": True}})
        assert "DRY RUN" in notes
        # Pod Security admission checks the pods, not their StatefulSet.
        first = await get_expected_checksum()
        await wait_until(get_pod_checksums, {"mkgc-0": first, "mkgc-1": first}, timeout=60)

        job = await start_and_reject_job(fleet, "train")
        async with await release.create_daemon() as daemon:
            await daemon.wait_for_records("would_delete", 2)
        assert not fleet.list_writes(user=release.user) + fleet.list_writes()
        await assert_no_permission_missing(fleet, release)

        [upgrade_command] = re.findall(r"^ +helm (upgrade .*)", notes, re.MULTILINE)
        assert "DELETES" in run_helm(
            *shlex.split(upgrade_command.replace("CHART", str(CHART))), env=build_admin_environment(fleet)
        )
        # The sandbox has no node, so mkgc-1 never becomes ready and the rollout stops. tests/e2e has nodes.
        second = await get_expected_checksum()
        assert second != first
        await wait_until(get_pod_checksums, {"mkgc-0": first, "mkgc-1": second}, timeout=60)

    async with await release.create_daemon() as daemon:
        await assert_collects_garbage(fleet, release, daemon, job)
    assert not (await manager.get("Lease", "mkgc", release.namespace))["spec"].get("holderIdentity")
    await assert_no_permission_missing(fleet, release)

    release.run_helm("uninstall")
    roles = [name for kind in ROLES for name in await manager.list_names(kind)]
    assert not [name for name in roles if release.namespace in name]
    assert not await release.get_installed_manifests()
    claims = [
        claim["metadata"] for claim in await manager.list_objects("PersistentVolumeClaim", release.namespace)
    ]
    assert [claim["name"] for claim in claims] == ["audit-mkgc-0", "audit-mkgc-1"]
    assert not [claim for claim in claims if claim.keys() & {"ownerReferences", "deletionTimestamp"}]


async def test_namespaced_permissions_are_sufficient_for_mkgc_and_for_a_viewer(fleet):
    release, other = Release(fleet), f"{fleet.namespace}-other"
    settings = {"namespace": [fleet.namespace], "grace": "1s", "localQueueMetrics": True}
    await release.install(
        {
            "dryRun": False,
            "settings": settings | {"localQueueNamespaceSelector": "!hidden"},
            "workers": {"kueueSecretNames": list(fleet.workers)},
            "rbac": {"viewers": [{"kind": "User", "name": "reader"}]},
        }
    )
    await fleet.create_namespace(other)
    outside = await start_and_reject_job(fleet, "outside", namespace=other)
    job = await start_and_reject_job(fleet, "train")

    [worker_role] = Manifests((WORKER_ROLES / "read.yaml").read_text()).filter_by_kind("ClusterRole")
    for worker in fleet.workers.values():
        await worker.grant("reader", worker_role["rules"], fleet.namespace)
    env = {"KUBECONFIG": fleet.write_yaml("laptop", fleet.sandbox.build_kubeconfig("reader"))}
    contexts = [f"--worker-context={name}={name}" for name in fleet.workers]
    plan = await fleet.run_mkgc("plan", "-o", "json", "-n", fleet.namespace, *contexts, env=env)
    assert plan.code == 0, plan.stderr
    assert {(item["name"], item["action"]) for item in plan.json()["items"]} == {
        (job.workload_name, "delete"),
        ("train", "delete"),
    }
    explained = await fleet.run_mkgc("explain", f"{fleet.namespace}/train", *contexts, env=env)
    assert explained.code == 0, explained.stderr
    assert job.workload_name in explained.stdout
    assert [list_forbidden_requests(fleet, name, "reader") for name in ("manager", *fleet.workers)] == [
        set()
    ] * 3

    async with await release.create_daemon() as daemon:
        await assert_collects_garbage(fleet, release, daemon, job)
    assert await fleet.get_mirror_kinds(outside) == {"worker1": ["Workload", "Job"]}
    await assert_no_permission_missing(fleet, release)


async def test_operator_role_is_sufficient_for_apply_in_a_dry_run_release(fleet):
    await Release(fleet).install({"rbac": {"operators": [{"kind": "User", "name": "reader"}]}})
    job = await start_and_reject_job(fleet, "train")
    roles = Manifests("\n---\n".join(path.read_text() for path in WORKER_ROLES.glob("*.yaml")))
    for worker in fleet.workers.values():
        await worker.grant(
            "reader", [rule for role in roles.filter_by_kind("ClusterRole") for rule in role["rules"]]
        )

    env = {"KUBECONFIG": fleet.write_yaml("laptop", fleet.sandbox.build_kubeconfig("reader"))}
    contexts = [f"--worker-context={name}={name}" for name in fleet.workers]
    result = await fleet.run_mkgc(
        "apply", "--yes", "--audit-log", fleet.directory / "audit", *contexts, env=env
    )
    assert result.code == 0, result.stdout + result.stderr
    assert await fleet.get_mirror_kinds(job) == {}
    assert not (await fleet.manager.read(job.job))["status"].get("active")
    assert [list_forbidden_requests(fleet, name, "reader") for name in ("manager", *fleet.workers)] == [
        set()
    ] * 3

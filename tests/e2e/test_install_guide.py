"""docs/install.md, step by step. Each test continues from the state that the previous one left."""

import json
import os
import signal
import statistics
from base64 import b64encode
from contextlib import suppress

import aiohttp
import pytest

from mkgc import __version__
from mkgc.sandbox import crds, workloads
from tests.deploy.chart import CommandError
from tests.e2e import processes
from tests.e2e.images import BUSYBOX_IMAGE, MKGC_REPOSITORY
from tests.e2e.jobs import is_running
from tests.e2e.shell import run_documented, run_shell
from tests.support.commands import select_records
from tests.support.waiting import assert_remains, wait_until

UPGRADE = "helm upgrade mkgc ./helm -n mkgc --reset-then-reuse-values"
ROLLOUT_STATUS = "kubectl -n mkgc rollout status statefulset/mkgc"
DOCTOR = "kubectl -n mkgc exec mkgc-0 -- mkgc doctor --config /etc/mkgc/settings/settings.yaml"
# Generous, since two nodes and their control planes may share two cores.
POLLING = {"timeout": 120, "step": 0.5}


def apply_manifest(manifest):
    run_shell("kubectl apply -f -", stdin=json.dumps(manifest))


def create_volume(sandbox, name, storage_class, source_type):
    """Create a root-owned volume. The kubelet applies fsGroup to a `local` one, and not to a `hostPath`."""
    directory = sandbox.directory / f"volume-{name}"
    directory.mkdir(mode=0o755)
    node = {"key": "kubernetes.io/hostname", "operator": "In", "values": ["manager"]}
    spec = {
        "storageClassName": storage_class,
        "capacity": {"storage": "1Gi"},
        "accessModes": ["ReadWriteOnce"],
        "nodeAffinity": {"required": {"nodeSelectorTerms": [{"matchExpressions": [node]}]}},
        source_type: {"path": str(directory)},
    }
    apply_manifest({"apiVersion": "v1", "kind": "PersistentVolume", "metadata": {"name": name}, "spec": spec})
    return directory


def list_audit_records(event):
    return select_records(run_shell("mkgc audit --from-cluster -o json"), event)


async def get_leader(kueue, lease_name="mkgc"):
    """Return the identity of the Lease's holder, or None."""
    lease = await kueue.manager.get("Lease", lease_name, "mkgc")
    return lease and lease["spec"].get("holderIdentity")


async def is_leader(process):
    async with aiohttp.request(
        "GET", f"http://{processes.get_pod_address(process)}:8080/metrics"
    ) as response:
        return "\nmkgc_leader 1" in await response.text()


async def wait_until_only_job_ends(name):
    await wait_until(lambda: is_running(name), False, **POLLING)
    assert is_running("live")


async def replace_pod(pod_name):
    """Delete the pod, and return its successor's process as soon as that exists."""
    previous = await wait_until(lambda: processes.find_replica_process(pod_name), **POLLING)
    run_shell(f"kubectl -n mkgc delete pod {pod_name} --wait=false")
    await wait_until(previous.exists, False, timeout=60)
    return await wait_until(lambda: processes.find_replica_process(pod_name), timeout=120, step=0.02)


async def test_notes_explain_pods_that_are_pending_without_a_storage_class(kueue):
    notes = run_documented(
        "helm install mkgc ./helm -n mkgc --create-namespace --set image.repository=REGISTRY/mkgc"
    )
    run_shell("kubectl label namespace mkgc pod-security.kubernetes.io/enforce=restricted")
    assert "DRY RUN" in notes
    assert "a default StorageClass" in notes
    [command] = [line for line in notes.splitlines() if "describe pvc" in line]
    await wait_until(lambda: "no storage class is set" in run_shell(command), **POLLING)


def test_pods_become_ready_with_a_default_storage_class(sandbox):
    annotations = {"storageclass.kubernetes.io/is-default-class": "true"}
    apply_manifest(
        {
            "apiVersion": "storage.k8s.io/v1",
            "kind": "StorageClass",
            "metadata": {"name": "standard", "annotations": annotations},
            "provisioner": "kubernetes.io/no-provisioner",
        }
    )
    for name in ("first", "second"):
        create_volume(sandbox, name, "standard", "local")
    run_documented(ROLLOUT_STATUS)
    assert run_shell("kubectl -n mkgc get pods -o jsonpath={..qosClass}") == "Guaranteed Guaranteed"


def test_doctor_passes_in_the_pod_and_does_not_ask_to_renew_the_projected_token():
    report = run_documented(DOCTOR)
    assert "worker1" in report
    assert "Renew" not in report


async def test_dry_run_records_a_rejected_job_and_leaves_its_process(kueue, submissions):
    await kueue.reject(submissions["first"])
    await kueue.reset(submissions["first"])
    command = "mkgc audit --from-cluster --event would_delete"
    await wait_until(lambda: "first" in run_documented(command), **POLLING)
    assert is_running("first")


async def test_enforcement_ends_the_process_once_its_namespace_is_labelled(kueue, submissions):
    notes = run_documented(
        f"{UPGRADE} --set dryRun=false --set 'settings.enforceReasons={{rejected}}' "
        "--set settings.enforceNamespaceSelector=mkgc/enforce=true"
    )
    assert "DELETES" in notes
    run_documented(ROLLOUT_STATUS)
    run_documented(DOCTOR)
    await wait_until(lambda: get_leader(kueue), **POLLING)
    await assert_remains(lambda: is_running("first"), seconds=3, step=0.5)

    run_documented("kubectl label namespace team-a mkgc/enforce=true")
    await wait_until_only_job_ends("first")
    await wait_until(lambda: list_audit_records("quota_released"), **POLLING)
    assert not (await kueue.manager.read(submissions["first"].job))["status"].get("active")


def test_enforcement_extends_to_every_reason_and_namespace():
    run_documented(
        f"{UPGRADE} --set 'settings.enforceReasons={{rejected,orphaned,finished,withdrawn}}' "
        "--set settings.enforceNamespaceSelector="
    )
    run_documented(ROLLOUT_STATUS)
    # The following tests now delete jobs in an unlabelled namespace.
    run_shell("kubectl label namespace default mkgc/enforce-")


async def test_standby_takes_over_when_the_leaders_pod_is_deleted(kueue, submissions):
    async def list_leading_pods():
        pod_names = ("mkgc-0", "mkgc-1")
        return [name for name in pod_names if await is_leader(processes.find_replica_process(name))]

    [pod_name] = await wait_until(list_leading_pods, **POLLING)
    leader = await get_leader(kueue)
    run_shell(f"kubectl -n mkgc delete pod {pod_name}")
    await kueue.reject(submissions["failover"])
    await wait_until_only_job_ends("failover")
    assert await get_leader(kueue) != leader
    run_documented(ROLLOUT_STATUS)


async def test_real_kueue_releases_the_quota_and_keeps_the_live_job(kueue, submissions, manager_kueue):
    if not manager_kueue:
        pytest.skip("requires --kueue-binary and --kueue-config")
    await manager_kueue.start(kueue.manager)
    await kueue.reject(submissions["beside-kueue"])
    await wait_until_only_job_ends("beside-kueue")

    async def list_reserved():
        names = ("live", "first", "failover", "beside-kueue")
        current = {name: await kueue.manager.read(submissions[name].workload) for name in names}
        return [name for name in names if workloads.is_condition_true(current[name], "QuotaReserved")]

    await wait_until(list_reserved, ["live"], **POLLING)
    await manager_kueue.stop(kueue.manager)


async def test_sigterm_during_startup_ends_pid_1():
    process = await replace_pod("mkgc-1")
    # The first extension module of a dependency is mapped early in the imports.
    await wait_until(lambda: "site-packages" in (process / "maps").read_text(), timeout=60, step=0.01)
    os.kill(int(process.name), signal.SIGTERM)
    await wait_until(process.exists, False, timeout=10)


async def test_replica_becomes_ready_under_the_charts_cpu_limit(capsys):
    async def is_ready(address):
        with suppress(aiohttp.ClientConnectionError):
            async with aiohttp.request("GET", f"http://{address}:8080/readyz") as response:
                return response.ok

    samples = []
    for _ in range(3):
        process = await replace_pod("mkgc-1")
        await wait_until(lambda process=process: is_ready(processes.get_pod_address(process)), timeout=60)
        samples.append(processes.get_age_and_cpu_seconds(process))
    wall_seconds, cpu_seconds = map(statistics.median, zip(*samples, strict=True))
    with capsys.disabled():
        print(f"\nMedian start to /readyz at 500m: {wall_seconds:.2f} s, {cpu_seconds:.2f} s of CPU")
    assert (process / "root/sys/fs/cgroup/cpu/cpu.cfs_quota_us").read_text() == "50000\n"
    # Without bytecode, a read-only root would compile every module on every start.
    for module in ("mkgc/__pycache__/app", "asyncio/__pycache__/tasks"):
        assert run_shell(f"find {process}/root/ -xdev -path '*/{module}.*.pyc' -print -quit")
    run_documented(ROLLOUT_STATUS)


def test_drain_evicts_a_replica_without_extra_flags():
    output = run_shell("kubectl drain manager --pod-selector statefulset.kubernetes.io/pod-name=mkgc-1")
    assert "pod/mkgc-1 evicted" in output
    run_shell("kubectl uncordon manager")


async def test_replaced_workers_secret_takes_effect_without_a_restart(kueue, submissions):
    make_kubeconfig = "kubeconfigs.example/make-kubeconfig.sh east > ~/mkgc-workers/gpu-east"
    apply_read_role = "kubectl --context east apply -f kubeconfigs.example/rbac/read.yaml"
    for command in (
        apply_read_role,
        "kubectl --context east apply -f kubeconfigs.example/rbac/delete.yaml",
        "mkdir -p -m 700 ~/mkgc-workers",
        make_kubeconfig,
        "kubectl -n mkgc create secret generic workers --from-file ~/mkgc-workers",
        f"{UPGRADE} --set workers.kubeconfigsSecret=workers --set workers.useKueueSecrets=false",
        ROLLOUT_STATUS,
        DOCTOR,
    ):
        run_documented(command)
    replicas = [processes.find_replica_process(name) for name in ("mkgc-0", "mkgc-1")]

    # Re-creating the ServiceAccount revokes the first token.
    run_shell("kubectl --context worker1 -n mkgc delete serviceaccount collector")
    run_documented(apply_read_role)
    run_documented(make_kubeconfig)
    run_documented(
        "kubectl -n mkgc create secret generic workers --from-file ~/mkgc-workers --dry-run=client -o yaml "
        "| kubectl -n mkgc replace -f -"
    )
    run_documented(
        'kubectl -n mkgc annotate pods -l app.kubernetes.io/name=mkgc --overwrite synced-at="$(date +%s)"'
    )
    expected = run_shell("cat ~/mkgc-workers/worker1")
    mounted = [process / "root/etc/mkgc/kubeconfigs/worker1" for process in replicas]
    # The kubelet's periodic sync, without the annotation, takes 60 to 90 s.
    await wait_until(lambda: all(path.read_text() == expected for path in mounted), timeout=30)
    await kueue.reject(submissions["rotation"])
    await wait_until_only_job_ends("rotation")
    assert all(process.exists() for process in replicas)


async def test_plugin_from_an_init_container_authenticates_to_a_cluster_profile(sandbox, kueue, submissions):
    [worker] = sandbox.workers
    await kueue.manager.install(
        [crds.build_crd("multicluster.x-k8s.io", "ClusterProfile", "clusterprofiles", ["v1alpha2"])]
    )
    cluster = {
        "server": worker.url,
        "certificate-authority-data": b64encode(sandbox.authority.certificate).decode(),
    }
    await kueue.manager.create(
        {
            "kind": "ClusterProfile",
            "metadata": {"name": "worker1", "namespace": "kueue-system"},
            "spec": {"clusterManager": {"name": "e2e"}},
            "status": {"accessProviders": [{"name": "static-token", "cluster": cluster}]},
        }
    )
    source = {"kubeConfig": None, "clusterProfileRef": {"name": "worker1"}}
    registration = await kueue.manager.get("MultiKueueCluster", "worker1")
    await kueue.manager.patch(registration, {"spec": {"clusterSource": source}})

    # The plugin is busybox's `cat`, which prints an ExecCredential from a Secret.
    api_version = "client.authentication.k8s.io/v1"
    credential = {
        "apiVersion": api_version,
        "kind": "ExecCredential",
        "status": {"token": sandbox.tokens["mkgc"]},
    }
    run_shell(
        "kubectl -n mkgc create secret generic identity --from-file credential=/dev/stdin",
        json.dumps(credential),
    )
    exec_config = {"apiVersion": api_version, "command": "/plugins/cat", "args": ["/identity/credential"]}
    mounts = [{"name": name, "mountPath": f"/{name}"} for name in ("plugins", "identity")]
    init_container = {
        "name": "install-plugin",
        "image": BUSYBOX_IMAGE,
        "command": ["cp", "/bin/busybox", "/plugins/cat"],
        "volumeMounts": mounts[:1],
        "securityContext": {"allowPrivilegeEscalation": False, "capabilities": {"drop": ["ALL"]}},
    }
    values = {
        "workers": {
            "kubeconfigsSecret": "",
            "clusterProfileProviders": [{"name": "static-token", "execConfig": exec_config}],
        },
        "initContainers": [init_container],
        "extraVolumes": [
            {"name": "plugins", "emptyDir": {}},
            {"name": "identity", "secret": {"secretName": "identity"}},
        ],
        "extraVolumeMounts": mounts,
    }
    run_shell(f"{UPGRADE} -f -", stdin=json.dumps(values))
    run_documented(ROLLOUT_STATUS)
    run_documented(DOCTOR)
    await kueue.reject(submissions["profile"])
    await wait_until_only_job_ends("profile")
    assert {
        write.resource for write in worker.api_audit_log.list_writes("mkgc") if write.verb == "delete"
    } == {
        "workloads",
        "jobs",
    }


async def test_second_release_reports_a_volume_that_ignores_fs_group_and_has_its_own_lease(sandbox, kueue):
    directory = create_volume(sandbox, "shard", "host-path", "hostPath")
    run_shell(
        f"helm install shard ./helm -n mkgc --set image.repository={MKGC_REPOSITORY},dryRun=false,replicas=1 "
        "--set auditVolume.storageClassName=host-path --set 'settings.namespace={kube-public}'"
    )
    get_message = (
        "kubectl -n mkgc get pods -l app.kubernetes.io/instance=shard -o jsonpath={..terminated.message}"
    )
    assert "owned by" in await wait_until(lambda: run_shell(get_message), **POLLING)

    os.chown(directory, 65532, 65532)
    run_shell("kubectl -n mkgc delete pod mkgc-shard-0")
    shard_leader = await wait_until(lambda: get_leader(kueue, "mkgc-shard"), **POLLING)
    assert await get_leader(kueue) not in (None, "", shard_leader)
    run_shell("helm uninstall shard -n mkgc")


async def test_dry_run_stops_the_leader_while_the_rollout_is_blocked(kueue, submissions):
    old_process = processes.find_replica_process("mkgc-0")
    run_shell(f"{UPGRADE} --set image.tag=missing,image.pullPolicy=Never")
    await wait_until(lambda: is_leader(old_process), **POLLING)
    notes = run_documented(f"{UPGRADE} --set dryRun=true")
    assert "deletes nothing" not in notes
    assert "STILL DELETE for up to 10 s" in notes
    await wait_until(lambda: is_leader(old_process), False, timeout=20, step=0.5)
    await kueue.reject(submissions["blocked"])
    await assert_remains(
        lambda: kueue.get_mirror_kinds(submissions["blocked"]),
        {"worker1": ["Workload", "Job"]},
        seconds=5,
        step=0.5,
    )
    assert processes.find_replica_process("mkgc-0") == old_process


async def test_audit_volume_can_be_disabled_and_enabled_again():
    for enabled in ("false", "true"):
        upgrade = f"{UPGRADE} --set auditVolume.enabled={enabled},image.tag={__version__}"
        with pytest.raises(CommandError, match="delete statefulset mkgc --cascade=foreground"):
            run_shell(upgrade)
        run_documented("kubectl -n mkgc delete statefulset mkgc --cascade=foreground")
        run_shell(upgrade)
        run_documented(ROLLOUT_STATUS)
    deleted_jobs = {record["object"]["name"] for record in list_audit_records("deleted")}
    assert {"first", "failover", "rotation", "profile"} <= deleted_jobs
    run_shell("mkgc audit --from-cluster --verify")


async def test_uninstall_leaves_the_audit_volumes_and_the_running_jobs(kueue):
    run_documented("helm uninstall mkgc -n mkgc")
    await wait_until(lambda: kueue.manager.list_names("Pod", "mkgc"), [], **POLLING)
    assert {"audit-mkgc-0", "audit-mkgc-1"} <= set(
        await kueue.manager.list_names("PersistentVolumeClaim", "mkgc")
    )
    assert is_running("live")
    assert is_running("blocked")

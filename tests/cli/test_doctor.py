import asyncio
import base64
import json
import re
import sys
import time

import pytest
import yaml

from mkgc.diagnostics.checks import Severity, check_credentials
from mkgc.diagnostics.sampling import SAMPLE_SIZE
from mkgc.kube.config import ClientConfig
from mkgc.sandbox import jobs, workloads
from tests.cli.output import unwrap_text
from tests.cli.rbac import CONTEXTS, KUEUE, USER, become_viewer, build_mirror_rules, build_rule, grant_rules
from tests.support.scenarios import start_orphans


def get_section(result, title):
    return unwrap_text(re.search(rf"^{title}\n((?: .*\n)+)", result.stdout, re.MULTILINE)[1])


async def run_doctor_beside_kueue(fleet, version):
    pod = jobs.build_pod_spec() | {"restartPolicy": "Always"}
    pod["containers"][0]["image"] = f"example.com:5000/kueue/kueue:{version}"
    labels = {"control-plane": "controller-manager"}
    deployment = await fleet.manager.create(
        {
            "kind": "Deployment",
            "metadata": {"name": "kueue", "namespace": fleet.kueue_namespace, "labels": labels},
            "spec": {
                "selector": {"matchLabels": labels},
                "template": {"metadata": {"labels": labels}, "spec": pod},
            },
            "status": {"replicas": 1, "readyReplicas": 1},
        }
    )
    result = await fleet.run_mkgc("doctor")
    await fleet.manager.delete(deployment)
    return result


async def test_healthy_fleet_passes_with_no_write(fleet):
    result = await run_doctor_beside_kueue(fleet, "v0.21.9")

    assert (result.code, result.stderr) == (0, "")
    assert result.stdout.endswith("All is well.\n")
    for expected in ("kueue.x-k8s.io/v1beta2", "Kueue v0.21.9 runs", f'the origin is "{fleet.origin}"'):
        assert expected in get_section(result, "Manager")
    assert "delete mirrors" in get_section(result, "Worker worker2")
    assert "the circuit breaker is closed" in get_section(result, "Worker worker2")
    assert fleet.list_writes() == []


async def test_kueue_newer_than_the_tested_release_is_a_warning(fleet):
    result = await run_doctor_beside_kueue(fleet, "v0.22.0-rc.1")
    assert result.code == 0
    assert "warn Kueue v0.22.0-rc.1 is newer than 0.21" in get_section(result, "Manager")


async def test_printed_rules_fix_the_missing_permissions(fleet):
    await fleet.register("worker1", fleet.get_cluster("worker1").build_kubeconfig(USER))
    await grant_rules(fleet, fleet.worker1, build_mirror_rules("list watch"))
    result, dry = await asyncio.gather(fleet.run_mkgc("doctor"), fleet.run_mkgc("doctor", "--dry-run"))

    assert dry.code == 0
    assert result.code == 1
    assert "FAIL lacks the permissions to delete mirrors" in get_section(result, "Worker worker1")
    assert "FAIL" not in get_section(result, "Worker worker2")
    rules = yaml.safe_load("\n".join(re.findall(r"- \{apiGroups.*", result.stdout)))
    assert {"apiGroups": ["batch"], "resources": ["jobs"], "verbs": ["get", "delete"]} in rules

    await grant_rules(fleet, fleet.worker1, build_mirror_rules("list watch") + rules)
    assert (await fleet.run_mkgc("doctor")).stdout.endswith("All is well.\n")


async def test_viewer_passes_only_with_a_namespace_and_contexts(fleet):
    await become_viewer(fleet)
    flags = ("doctor", "--dry-run", "--once")
    cluster_wide, namespaced = await asyncio.gather(
        fleet.run_mkgc(*flags), fleet.run_mkgc(*flags, "-n", fleet.namespace, *CONTEXTS)
    )

    assert cluster_wide.code == 1
    assert "resources: [workloads], verbs: [get, list]" in get_section(cluster_wide, "Manager")
    assert "--worker-context worker2=CONTEXT" in get_section(cluster_wide, "Worker worker2")
    assert namespaced.code == 0, namespaced.stdout


async def test_expiry_of_each_kind_of_credential_is_read(fleet):
    worker, sandbox = fleet.get_cluster("worker1"), fleet.sandbox
    pair = sandbox.authority.issue_client_certificate("someone", "system:masters")
    claims = base64.urlsafe_b64encode(b'{"sub": "old", "exp": 1700000000}').decode().rstrip("=")
    expiry = time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime(time.time() + 3600))
    credential = json.dumps({"status": {"token": sandbox.tokens["mkgc"], "expirationTimestamp": expiry}})
    plugin = {"apiVersion": "client.authentication.k8s.io/v1", "command": sys.executable}
    users = {
        "certificate": {
            "client-certificate-data": base64.b64encode(pair.certificate).decode(),
            "client-key-data": base64.b64encode(pair.key).decode(),
        },
        "expiring": {"token": await fleet.worker1.request_token("collector", fleet.namespace, seconds=3600)},
        "expired": {"token": f"e30.{claims}.c2VjcmV0"},
    }
    for name, user in users.items():
        await fleet.register(name, worker.build_kubeconfig(user))
    fleet.write_yaml(
        "own/worker1", worker.build_kubeconfig({"exec": plugin | {"args": ["-c", f"print({credential!r})"]}})
    )
    result = await fleet.run_mkgc("doctor", "--kubeconfigs", fleet.directory / "own")

    assert re.search(
        r"ok the client certificate of CN=someone.*? is valid until",
        get_section(result, "Worker certificate"),
    )
    assert re.search(
        r"warn the token of \S+:collector expires in \d+m", get_section(result, "Worker expiring")
    )
    assert "FAIL the token of old expired on 2023-11-14 22:13 UTC Renew it" in get_section(
        result, "Worker expired"
    )
    assert "ok the exec plugin's credential expires in" in get_section(result, "Worker worker1")
    assert result.code == 1
    assert not any(user.get("token", "token:") in result.stdout + result.stderr for user in users.values())


@pytest.mark.parametrize(
    ("is_from_file", "bindings", "expected"),
    [(True, {"pod": {}}, Severity.OK), (False, {"pod": {}}, Severity.WARN), (True, {}, Severity.WARN)],
)
def test_only_a_projected_token_needs_no_renewal(is_from_file, bindings, expected):
    claims = json.dumps({"exp": time.time() + 3600, "kubernetes.io": bindings}).encode()
    token = f"e30.{base64.urlsafe_b64encode(claims).decode()}.c2ln"
    [result] = check_credentials(ClientConfig(server="", token=token, is_token_from_file=is_from_file))
    assert (result.severity, "Renew" in result.remediation) == (expected, expected is Severity.WARN)


async def test_open_breaker_and_two_workers_of_one_cluster_are_reported(fleet):
    await start_orphans(fleet, "orphan", 2)
    await fleet.register("alias", fleet.get_cluster("worker2").build_kubeconfig())
    await fleet.add_proxy("worker2")
    result, tolerant = await asyncio.gather(
        fleet.run_mkgc("doctor", "--grace", "0"),
        fleet.run_mkgc("doctor", "--grace", "0", "--max-orphans", "2"),
    )

    assert "warn the circuit breaker is open and holds 2 orphans" in get_section(result, "Worker worker1")
    assert "breaker is closed" in get_section(result, "Worker worker2")
    assert "workers alias and worker2 point at the same cluster" in get_section(result, "Manager")
    assert result.stdout.endswith("0 failures, 2 warnings.\n")
    assert "breaker is closed" in get_section(tolerant, "Worker worker1")


async def test_large_fleet_is_sampled_and_a_daemons_events_extend_the_sample(fleet):
    template = await fleet.start("template")

    async def create_workload(client, index):
        workload = workloads.build_workload(template.job, name=f"a-{index}")
        del workload["metadata"]["ownerReferences"]
        await client.create(workload | {"status": None})

    # The orphan's name sorts after the first page.
    await asyncio.gather(*(create_workload(fleet.worker1, index) for index in range(SAMPLE_SIZE)))
    await fleet.delete(template)
    proxy = await fleet.add_proxy("manager")
    large_page = {"metadata": {"continue": "next", "remainingItemCount": 33_000}, "items": []}
    proxy.respond(200, large_page, path="v1beta2/workloads$")
    partial = await fleet.run_mkgc("doctor", "--grace", "0")

    assert "info the circuit breaker check was partial" in get_section(partial, "Worker worker1")
    assert (partial.code, "All is well" in partial.stdout) == (0, False)
    lists = [r for name in ("manager", "worker1") for r in fleet.list_requests(name) if r.verb == "list"]
    for request in (r for r in lists if r.resource in ("workloads", "jobs", "pods")):
        assert (request.namespace and request.name) or request.uri.endswith(f"?limit={SAMPLE_SIZE}")

    await fleet.run_mkgc("run", "--once", "--no-dry-run", "--grace", "0", "-n", fleet.namespace)
    reported = await fleet.run_mkgc("doctor", "--grace", "0")
    assert "breaker is open and holds at least 1 orphan" in get_section(reported, "Worker worker1")


async def test_kind_that_kueues_credentials_may_not_create_is_no_failure(fleet):
    verbs = "create get list watch delete patch"
    rules = [build_rule(KUEUE, "workloads workloads/status", verbs), build_rule("batch", "jobs", verbs)]
    await grant_rules(fleet, fleet.worker1, [*rules, build_rule("", "pods", verbs)])
    kubeconfig = fleet.get_cluster("worker1").build_kubeconfig(USER)
    await fleet.register("worker1", kubeconfig)
    directory = fleet.write_yaml("own/worker1", kubeconfig).parent
    result, own = await asyncio.gather(
        fleet.run_mkgc("doctor"), fleet.run_mkgc("doctor", "--kubeconfigs", directory)
    )

    assert result.stdout.endswith("All is well.\n"), result.stdout
    assert "may not create StatefulSet" in get_section(result, "Worker worker1")
    assert "resources: [statefulsets], verbs: [list]" in get_section(own, "Worker worker1")


async def test_provider_file_of_kueues_configuration_is_printed(fleet):
    exec_config = {"apiVersion": "client.authentication.k8s.io/v1", "command": "/plugins/login"}
    providers = [{"name": "cloud", "execConfig": exec_config}]
    await fleet.write_configmap(clusterProfile={"credentialsProviders": providers})
    spec = {"clusterSource": {"kubeConfig": None, "clusterProfileRef": {"name": "east"}}}
    await fleet.manager.patch({"kind": "MultiKueueCluster", "metadata": {"name": "worker1"}}, {"spec": spec})
    result = await fleet.run_mkgc("doctor")

    [provider] = json.loads(re.search(r"\{.*\}", get_section(result, "Manager"))[0])["providers"]
    assert (provider["name"], provider["execConfig"]["command"]) == ("cloud", "/plugins/login")

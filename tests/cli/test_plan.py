import asyncio
import os
import pty
import subprocess
import time
from datetime import datetime

import yaml

from tests.cli.output import list_commands, unwrap_text
from tests.cli.rbac import CONTEXTS, USER, become_viewer
from tests.support.commands import MKGC, build_environment
from tests.support.scenarios import (
    build_finalizer_patch,
    delete_multikueue_cluster,
    start_duplicate,
    start_orphans,
)
from tests.support.waiting import wait_until

GPUS = {"cpu": "1500m", "nvidia.com/gpu": "4"}


def list_verdicts(result):
    return sorted((i["cluster"], i["kind"], i["action"], i["reason"]) for i in result.json()["items"])


async def test_plan_lists_the_garbage_and_writes_nothing(fleet):
    rejected, _, queued = await asyncio.gather(
        fleet.start("rejected", pods=3, requests=GPUS),
        fleet.start("healthy", "worker2", requests=GPUS),
        fleet.submit("queued", requests=GPUS),
    )
    await fleet.reject(rejected)
    await fleet.reject(queued)
    unmatched, table, as_json, as_yaml, everything = await asyncio.gather(
        fleet.run_mkgc("plan", "-n", "misspelled"),
        fleet.run_mkgc("plan", env={"COLUMNS": None}),
        fleet.run_mkgc("plan", "-o", "json"),
        fleet.run_mkgc("plan", "-o", "yaml"),
        fleet.run_mkgc("plan", "--all", "--cluster", "worker2", "-o", "json"),
    )

    assert (table.code, table.stderr) == (0, "")
    evidence = "check dispatch was Rejected: refused by policy"
    rows = [line.split(maxsplit=7) for line in table.stdout.splitlines()[1:4]]
    assert [row[:2] + row[3:] for row in rows] == [
        ["delete", "rejected", "worker1", fleet.namespace, queued.workload_name, "-", evidence],
        ["delete", "rejected", "worker1", fleet.namespace, rejected.workload_name, "Job/rejected", evidence],
        ["delete", "rejected", "worker2", fleet.namespace, queued.workload_name, "-", evidence],
    ]
    assert "3 to delete, 1 in use" in table.stdout
    assert "Running garbage holds 4.5 CPUs and 12 GPUs." in table.stdout

    assert (
        f'--namespace misspelled matches nothing (no mirror of origin "{fleet.origin}")' in unmatched.stdout
    )

    document = as_json.json()
    assert document["clusters"] == [
        {"name": name, "reachable": True, "error": None} for name in fleet.workers
    ]
    assert document["manager"]["origin"] == fleet.origin
    assert document["totals"].items() >= {"delete": 3, "keep": 1, "cpus": 4.5, "gpus": 12}.items()
    yaml_document = yaml.safe_load(as_yaml.stdout)
    for each in (document, yaml_document):
        for timestamp in (each.pop("time"), *(item.pop("garbageSince") for item in each["items"])):
            assert abs(time.time() - datetime.fromisoformat(timestamp).timestamp()) < 120
    assert [item for item in document["items"] if item["kind"] == "Job"] == [
        {
            "cluster": "worker1",
            "apiVersion": "batch/v1",
            "kind": "Job",
            "namespace": fleet.namespace,
            "name": "rejected",
            "uid": (await fleet.worker1.read(rejected.job))["metadata"]["uid"],
            "workload": rejected.workload_name,
            "action": "delete",
            "reason": "rejected",
            "evidence": evidence,
            "workloadUid": rejected.workload["metadata"]["uid"],
            "job": "rejected",
            "guard": None,
            "override": None,
            "command": None,
            "localQueue": "team",
            "clusterQueue": "main",
            "requests": {"cpu": "4500m", "nvidia.com/gpu": "12"},
            "admitted": True,
            "activePods": None,
            "terminating": False,
            "finalizers": [],
        }
    ]
    assert yaml_document == document
    assert list_verdicts(everything) == [
        ("worker2", "Job", "keep", "live"),
        ("worker2", "Workload", "delete", "rejected"),
        ("worker2", "Workload", "keep", "live"),
    ]
    assert fleet.list_requests("worker1")
    assert fleet.list_writes() == []


async def test_unreadable_worker_is_never_shown_as_clean(fleet):
    await fleet.reject(await fleet.start("rejected"))
    (await fleet.add_proxy("worker2")).refuse()
    table, as_json = await asyncio.gather(fleet.run_mkgc("plan"), fleet.run_mkgc("plan", "-o", "json"))

    assert table.code == as_json.code == 3
    assert "Read 1 of 2 workers: 1 to delete." in table.stdout
    assert "Worker worker2 could not be read" in table.stdout
    _, worker2 = as_json.json()["clusters"]
    assert not worker2["reachable"]
    assert "connection refused" in worker2["error"]
    assert len(list_verdicts(as_json)) == 2

    selected = await fleet.run_mkgc("plan", "--cluster", "worker1", "-o", "json")
    assert selected.code == 0
    assert [(g["guard"], g["cluster"]) for g in selected.json()["unevaluatedGuards"]] == [
        ("duplicate", "worker2")
    ]


async def test_namespaced_user_with_no_access_to_secrets_can_plan(fleet):
    await fleet.reject(await fleet.start("rejected"))
    await become_viewer(fleet)
    everywhere, by_secret, by_context = await asyncio.gather(
        fleet.run_mkgc("plan"),
        fleet.run_mkgc("plan", "-n", fleet.namespace),
        fleet.run_mkgc("plan", "-n", fleet.namespace, "--context", "manager", *CONTEXTS, "-o", "json"),
    )

    assert everywhere.code == 1
    assert "pass --namespace" in everywhere.stderr
    assert by_secret.code == 3
    assert "pass --worker-context worker1=CONTEXT" in unwrap_text(by_secret.stdout)
    assert "no garbage" not in by_secret.stdout
    assert by_context.code == 0
    assert list_verdicts(by_context) == [
        ("worker1", kind, "delete", "rejected") for kind in ("Job", "Workload")
    ]
    assert fleet.list_writes(user=USER) == []


async def test_control_characters_of_a_tenant_are_escaped(fleet):
    job = await fleet.start("rejected")
    await fleet.reject(job, "\x1b[2J\x9b[red]no\nkeep  live")
    results = await asyncio.gather(
        *(fleet.run_mkgc("plan", "-o", output) for output in ("table", "json", "yaml")),
        fleet.run_mkgc("explain", f"{fleet.namespace}/rejected"),
    )
    for result in results:
        assert "[red]no\\nkeep" in result.stdout
        assert result.stdout.replace("\n", "").isprintable()


async def test_terminal_shows_the_worker_that_a_slow_plan_waits_for(fleet):
    await fleet.reject(await fleet.start("rejected"))
    slow = (await fleet.add_proxy("worker2")).hold(path="/workloads")
    screen, device = pty.openpty()
    os.set_blocking(screen, False)
    displayed = bytearray()

    def has_displayed(text):
        try:
            displayed.extend(os.read(screen, 65536))
        except BlockingIOError:
            return text in displayed
        return has_displayed(text)

    env = build_environment({"KUBECONFIG": fleet.kubeconfig, "NO_COLOR": None, "TERM": "xterm"})
    try:
        with subprocess.Popen([*MKGC, "plan"], stdout=device, stderr=device, env=env) as process:
            with slow:
                await wait_until(
                    lambda: has_displayed(b"Read 2 of 3 clusters; waiting for worker2"), timeout=25
                )
            await wait_until(process.poll, 0)
        assert has_displayed(b"\r\x1b[K\x1b[1mACTION")
        assert has_displayed(b"\x1b[31mdelete\x1b[0m")
    finally:
        os.close(screen)
        os.close(device)


async def test_plan_imports_none_of_the_client_librarys_generated_models(fleet):
    result = await fleet.run_mkgc("plan", env={"PYTHONPROFILEIMPORTTIME": "1"})
    assert result.code == 0
    assert "kubernetes_asyncio.client.rest" in result.stderr
    assert "kubernetes_asyncio.client.models" not in result.stderr


async def test_filters_formats_and_exit_code(fleet):
    rejected, _ = await asyncio.gather(fleet.start("rejected"), fleet.start("live"))
    await fleet.reject(rejected)
    names, wide, live, unmatched = await asyncio.gather(
        fleet.run_mkgc("plan", "-o", "name", "--job", f"{fleet.namespace}/rejected,other", "--exit-code"),
        fleet.run_mkgc("plan", "-o", "wide", "--reason", "rejected", "-n", "other", "-A"),
        fleet.run_mkgc("plan", "--job", "live", "--exit-code"),
        fleet.run_mkgc("plan", "--job", "other", "-o", "json", "--exit-code"),
    )

    expected_names = [f"workload.kueue.x-k8s.io/{rejected.workload_name}", "job.batch/rejected"]
    assert (names.code, names.stdout.split()) == (4, expected_names)
    assert (wide.code, wide.stdout.split()[7:10]) == (0, ["GUARD", "QUEUE", "REQUESTS"])
    assert "To apply this plan: mkgc apply --reason rejected" in wide.stdout
    assert (live.code, live.stdout) == (0, "Read 2 workers: no garbage, 1 in use.\n")
    assert (unmatched.code, unmatched.json()["items"]) == (0, [])
    assert "--job other matches nothing" in unmatched.stderr


async def test_filter_never_changes_a_verdict(fleet):
    await fleet.create_namespace(other_namespace := f"{fleet.namespace}-other")
    await start_duplicate(fleet, "duplicate")
    await start_orphans(fleet, "orphan", 1)
    await start_orphans(fleet, "orphan", 1, namespace=other_namespace)
    flags = ("plan", "-o", "json", "--grace", "0", "--max-orphans", "1", "--cluster", "worker1")
    result = await fleet.run_mkgc(*flags, "-n", fleet.namespace)

    assert {(item["job"], item["guard"]) for item in result.json()["items"]} == {
        ("duplicate", "duplicate"),
        ("orphan-0", "breaker"),
    }
    assert result.json()["unevaluatedGuards"] == []


async def test_terminating_object_is_shown_with_its_finalizers_and_the_workers_context(fleet):
    job = await fleet.start("train")
    await fleet.reject(job)
    await fleet.worker1.patch(job.job, build_finalizer_patch("example.com/cleanup"))
    for mirror in (job.workload, job.job):
        await fleet.worker1.delete(mirror)
    kubeconfig = fleet.sandbox.build_kubeconfig()
    next(context for context in kubeconfig["contexts"] if context["name"] == "worker1")["name"] = "my-east"
    fleet.kubeconfig = fleet.write_yaml("kubeconfig", kubeconfig)
    flags = ("plan", "--worker-context", "worker1=my-east")
    table, as_json = await asyncio.gather(fleet.run_mkgc(*flags), fleet.run_mkgc(*flags, "-o", "json"))

    assert table.stdout.splitlines()[1].startswith("terminating  rejected")
    assert "finalizers: example.com/cleanup" in table.stdout
    [command] = list_commands(table.stdout, "kubectl")
    assert command[:6] == ["--context", "my-east", "patch", "-n", fleet.namespace, "jobs.batch/train"]
    [item] = as_json.json()["items"]
    assert (item["terminating"], item["finalizers"]) == (True, ["example.com/cleanup"])


async def test_anomaly_is_shown_with_its_command(fleet):
    job = await fleet.start("train")
    await delete_multikueue_cluster(fleet, "worker1")
    flags = ("--stuck-after", "0", "--context", "manager")
    table, as_json, explained = await asyncio.gather(
        fleet.run_mkgc("plan", *flags, "--exit-code"),
        fleet.run_mkgc("plan", *flags, "-o", "json"),
        fleet.run_mkgc("explain", "train", *flags),
    )

    [anomaly] = as_json.json()["anomalies"]
    assert (anomaly["anomaly"], anomaly["workload"]) == ("worker_unregistered", job.workload_name)
    assert anomaly["command"].startswith("kubectl --context manager patch")
    assert table.code == 4
    for result in (table, explained):
        assert anomaly["command"] in result.stdout

"""The metrics of a real mkgc, and the chart's dashboard and alerts on a real Prometheus that scrapes it."""

import re
import shutil
from functools import partial
from string import Template

import pytest

from tests.deploy.chart import MONITORING, ROOT, render_alerts, render_chart
from tests.deploy.prometheus import JOB, run_prometheus
from tests.support.commands import run_mkgc
from tests.support.scenarios import start_duplicate
from tests.support.waiting import assert_remains, wait_until

LABELS = {
    "mkgc_deletions_total": {"cluster", "kind", "reason"},
    "mkgc_delete_failures_total": {"cluster", "code"},
    "mkgc_garbage": {"cluster", "reason", "action"},
    "mkgc_oldest_due_garbage_seconds": {"cluster"},
    "mkgc_collection_seconds": set(),
    "mkgc_worker_up": {"cluster"},
    "mkgc_breaker_open": {"cluster"},
    "mkgc_stranded_quota_workloads": set(),
    "mkgc_stranded_quota_dry_run_workloads": set(),
    "mkgc_garbage_held": {"cluster", "guard"},
    "mkgc_garbage_dry_run": {"cluster", "reason"},
    "mkgc_garbage_resources": {"cluster", "resource"},
    "mkgc_anomalies": {"type"},
    "mkgc_audit_writable": set(),
    "mkgc_leader": set(),
    "mkgc_local_queue_deletions_total": {"namespace", "local_queue", "reason"},
    "mkgc_local_queue_garbage": {"namespace", "local_queue"},
}
ALERT_VALUES = {"dryRun": False, "monitoring": {"alerts": {"enabled": True, "garbageStaysSeconds": 0}}}
DRY_RUN_METRIC = "mkgc_garbage_dry_run"
# The expected values of the panels for dry runs, holds, anomalies and resources.
GARBAGE_PANELS = {
    "Dry-run garbage": {"finished": 2},
    "Holds by guard": {"keep": 2, "duplicate": 4},
    "Holds to review": {"": 4},
    "Anomalies": {"": 1},
    "Anomalies by type": {"cluster_mismatch": 1, "eviction_stalled": 0, "worker_unregistered": 0},
    "CPUs held by garbage": {"worker1": 3},
    "Memory held by garbage": {"worker1": 2**30},
    "GPUs held by garbage": {"worker1 nvidia.com/gpu": 8},
}
READ = {"apiGroups": ["*"], "resources": ["*"], "verbs": ["get", "list", "watch"]}


def build_panel_queries():
    """Each of the dashboard's queries by its panel's title, with the variables substituted as in Grafana."""
    variables = {"job": JOB, "cluster": ".*", "__interval": "5m", "__rate_interval": "5m"}
    return {
        panel["title"]: [Template(target["expr"]).safe_substitute(variables) for target in panel["targets"]]
        for panel in render_chart(MONITORING).dashboard["panels"]
    }


async def get_label_names(daemon):
    """The label names of each of mkgc's own metrics."""
    samples = [sample for sample in await daemon.list_metric_samples() if sample.name.startswith("mkgc_")]
    return {re.sub("_(bucket|count|sum)$", "", s.name): set(s.labels) - {"le"} for s in samples}


async def get_firing_alerts(server, rules):
    """The label values of each rule whose expression is true now, regardless of its `for`."""
    return {name: set(series) for name, rule in rules.items() if (series := await server.query(rule["expr"]))}


async def add_queue(fleet, name, namespace, **labels):
    metadata = {"name": name, "namespace": namespace, "labels": labels}
    return await fleet.manager.create({"kind": "LocalQueue", "metadata": metadata, "spec": {}})


async def test_faults_and_their_recovery_appear_in_the_metrics_the_dashboard_and_the_alerts(fleet):
    # worker1 forbids deletions, worker2 has orphans, and worker3 rejects its token.
    await fleet.worker1.grant("limited", [READ])
    await fleet.register("worker1", fleet.get_cluster("worker1").build_kubeconfig("limited"))
    await fleet.register("worker3", fleet.get_cluster("worker2").build_kubeconfig({"token": "expired"}))
    await add_queue(fleet, "team", fleet.namespace)
    orphans = [await fleet.start(name, "worker2") for name in ("one", "two")]
    for orphan in orphans:
        await fleet.delete(orphan)
    refused, lost, later = [await fleet.start(name) for name in ("refused", "lost", "later")]
    for obj in (lost.workload, lost.job):
        await fleet.worker1.delete(obj)
    await fleet.reject(refused)
    await fleet.reject(lost)
    await fleet.reset(lost)

    flags = ("--leader-elect", "--grace", "1s", "--max-orphans", "1", "--local-queue-metrics")
    queue, queries = f"team {fleet.namespace}", build_panel_queries()
    rules = render_alerts(ALERT_VALUES)
    leader, standby = fleet.run_daemon(*flags), fleet.run_daemon(*flags)

    with run_prometheus([leader.port, standby.port]) as server:
        query = server.query

        async def wait_for_panel(title, expected):
            await wait_until(partial(query, queries[title][0]), expected, timeout=30)

        get_alerts = partial(get_firing_alerts, server, rules)

        await wait_until(get_alerts, {"MkgcNoLeader": {""}}, timeout=60)
        async with leader:
            await leader.wait_for_records("leading")
            async with standby:
                await wait_until(
                    partial(query, "sum by (pod) (mkgc_leader)"), {"mkgc-0": 1, "mkgc-1": 0}, timeout=30
                )
                await wait_for_panel("Leading", {"": 1})
                await wait_for_panel("Workers up", {"worker1": 1, "worker2": 1, "worker3": 0})
                await wait_for_panel("Workers down", {"": 1})
                await wait_for_panel("Breakers open", {"": 1})
                await wait_for_panel("Holds to review", {"": 4})
                await wait_for_panel("Stranded quota", {"": 1})
                await wait_for_panel("Unwritable audit logs", {"": 0})
                # Both replicas report the garbage, and the dashboard counts it once.
                await wait_until(partial(standby.get_metric, "mkgc_garbage"), 6)
                await wait_for_panel("Due garbage", {"": 2})
                await wait_for_panel("Garbage by LocalQueue", {queue: 6})
                await wait_for_panel("Garbage", {"delete rejected": 2, "hold orphaned": 4})
                await wait_until(
                    partial(leader.get_metric, "mkgc_delete_failures_total", cluster="worker1", code="403")
                )
                faults = {
                    "MkgcGarbageStays": {"worker1"},
                    "MkgcWorkerDown": {"worker3"},
                    "MkgcBreakerOpen": {"worker2"},
                    "MkgcQuotaStranded": {""},
                }
                await wait_until(get_alerts, faults)

                await fleet.worker1.grant("limited", [READ | {"verbs": ["*"]}])
                # Quota stays stranded until worker3 has been listed. The manager's API server has no mirrors.
                await fleet.register("worker3", fleet.get_cluster("manager").build_kubeconfig())
                await wait_for_panel("Workers down", {"": 0})
                await fleet.unregister("worker3")
                await fleet.wait_until_collected(refused, timeout=60)
                await wait_until(get_alerts, {"MkgcBreakerOpen": {"worker2"}})
                await wait_for_panel("Due garbage", {"": 0})
                await wait_for_panel("Workers up", {"worker1": 1, "worker2": 1})
                deletions = partial(query, "sum by (cluster, kind, reason) (mkgc_deletions_total) > 0")
                await wait_until(deletions, {"worker1 Job rejected": 1, "worker1 Workload rejected": 1})
                # A counter's first value counts too, which rate() alone would miss.
                await wait_for_panel("Deletions", {"worker1 rejected": 2})
                await wait_for_panel("Deletions by LocalQueue", {queue: 2})
                assert await leader.get_metric("mkgc_collection_seconds_count") == 2
                assert await get_label_names(leader) | {DRY_RUN_METRIC: LABELS[DRY_RUN_METRIC]} == LABELS

                # Every panel has had a positive value, even if its counter was incremented only once.
                for title, expressions in queries.items():
                    for expression in expressions:
                        peak_query = f"max_over_time(({expression})[5m:500ms]) > 0"
                        if title not in ("Unwritable audit logs", *GARBAGE_PANELS):
                            await wait_until(partial(query, peak_query))

                shutil.rmtree(leader.audit_log)
                leader.audit_log.write_text("No longer a directory.")
                await fleet.reject(later)
                await wait_for_panel("Unwritable audit logs", {"": 1})
                assert (await get_alerts())["MkgcAuditLogUnwritable"] == {"mkgc-0"}
                leader.audit_log.unlink()
                await wait_for_panel("Unwritable audit logs", {"": 0})


async def test_holds_and_anomalies_raise_alerts_and_what_is_configured_raises_none(fleet):
    requests = {"cpu": "2", "memory": "1Gi", "nvidia.com/gpu": "8"}
    await fleet.finish(await fleet.start("unenforced", requests=requests))
    kept = await fleet.start("kept")
    await fleet.manager.patch(kept.workload, {"metadata": {"annotations": {"mkgc/keep": "true"}}})
    await fleet.finish(kept)
    unenforced_quota = await fleet.start("unenforced-quota")
    await fleet.deactivate(unenforced_quota)
    for obj in (unenforced_quota.workload, unenforced_quota.job):
        await fleet.worker1.delete(obj)

    queries = build_panel_queries()
    rules = render_alerts(ALERT_VALUES)
    daemon = fleet.run_daemon("--grace", "1s", "--stuck-after", "2s", "--enforce-reasons", "rejected")
    with run_prometheus([daemon.port]) as server:
        async with daemon:
            await wait_until(
                partial(server.query, "sum(mkgc_stranded_quota_dry_run_workloads)"), {"": 1}, timeout=60
            )
            await wait_until(partial(server.query, queries["Dry-run garbage"][0]), {"finished": 2})
            await assert_remains(partial(get_firing_alerts, server, rules), {}, seconds=3)
            assert (await get_label_names(daemon))[DRY_RUN_METRIC] == LABELS[DRY_RUN_METRIC]

            await start_duplicate(fleet, "duplicate")
            misplaced = await fleet.start("misplaced")
            await fleet.manager.patch_status(misplaced.workload, {"clusterName": "worker2"})
            expected_alerts = {
                "MkgcGarbageHeld": {"worker1 duplicate", "worker2 duplicate"},
                "MkgcAnomaly": {"cluster_mismatch"},
            }
            await wait_until(partial(get_firing_alerts, server, rules), expected_alerts)
            for title, expected in GARBAGE_PANELS.items():
                await wait_until(partial(server.query, queries[title][0]), expected)


async def test_local_queue_series_follow_the_labels_of_the_queue_and_of_its_namespace(fleet):
    namespace, other_namespace = fleet.namespace, f"{fleet.namespace}-ci"
    await fleet.create_namespace(namespace, {"metrics": fleet.origin})
    await fleet.create_namespace(other_namespace)
    gpu = await add_queue(fleet, "gpu", namespace, tier="gpu")
    cpu = await add_queue(fleet, "cpu", namespace, tier="cpu")
    await add_queue(fleet, "hidden", namespace, tier="gpu", hidden="yes")
    await add_queue(fleet, "builds", other_namespace, tier="ci")
    # Its grace period outlasts the test, so it remains garbage.
    await fleet.finish(await fleet.start("waits", queue="cpu"))

    flags = ["--grace", "1h", "--local-queue-selector", "tier in (gpu, ci), !hidden"]
    flags += ["--local-queue-namespace-selector", f"metrics=={fleet.origin}"]
    async with fleet.run_daemon(*flags, "--local-queue-metrics") as daemon:

        async def get_queue_counts():
            """Each queue that has a series, with its garbage and its deletions."""
            counts_by_queue = {}
            for sample in await daemon.list_metric_samples():
                if "local_queue" in sample.labels:
                    counts = counts_by_queue.setdefault(
                        (sample.labels["namespace"], sample.labels["local_queue"]), [0, 0]
                    )
                    counts[sample.name.endswith("_total")] += sample.value
            return counts_by_queue

        await wait_until(get_queue_counts, {(namespace, "gpu"): [0, 0]})
        for queue in ("gpu", "hidden", "absent"):
            await fleet.reject(await fleet.start(queue, queue=queue))
        await daemon.wait_for_records("deleted", 6)
        await wait_until(get_queue_counts, {(namespace, "gpu"): [0, 2]})

        await fleet.manager.patch(cpu, {"metadata": {"labels": {"tier": "ci"}}})
        await fleet.create_namespace(other_namespace, {"metrics": fleet.origin})
        await wait_until(
            get_queue_counts,
            {(namespace, "gpu"): [0, 2], (namespace, "cpu"): [2, 0], (other_namespace, "builds"): [0, 0]},
        )

        await fleet.manager.patch(gpu, {"metadata": {"labels": {"hidden": "yes"}}})
        await fleet.create_namespace(other_namespace, {"metrics": "no"})
        await wait_until(get_queue_counts, {(namespace, "cpu"): [2, 0]})

        await fleet.manager.delete(cpu)
        await wait_until(get_queue_counts, {})


async def test_local_queues_are_neither_read_nor_exported_by_default(fleet):
    await add_queue(fleet, "team", fleet.namespace)
    await fleet.reject(await fleet.start("train"))
    async with fleet.run_daemon() as daemon:
        await wait_until(partial(daemon.get_metric, "mkgc_deletions_total"), 2)
        assert not [name for name in await get_label_names(daemon) if "local_queue" in name]
    assert not {request.resource for request in fleet.list_requests("manager")} & {
        "localqueues",
        "namespaces",
    }


@pytest.mark.parametrize("flag", ["--local-queue-selector", "--local-queue-namespace-selector"])
async def test_bad_selector_is_an_error_at_start(flag):
    result = await run_mkgc("run", "--local-queue-metrics", flag, "tier in gpu")
    assert result.code == 2
    assert f'{flag}: "tier in gpu" is not a label requirement' in result.stderr


def test_docs_list_every_metric_with_its_labels():
    rows = re.findall(r"^\| `(mkgc_\w+)` \|(.*?)\|", (ROOT / "docs/metrics.md").read_text(), re.MULTILINE)
    assert {name: set(re.findall(r"\w+", labels)) for name, labels in rows} == LABELS

"""The chart's alert rules, on a real Prometheus loaded with the last 20 minutes of each case."""

import re
import time
from http.server import BaseHTTPRequestHandler, HTTPServer
from threading import Thread

import pytest

from mkgc.units import parse_duration
from tests.deploy.chart import ROOT, render_alerts
from tests.deploy.prometheus import JOB, run_prometheus
from tests.support.waiting import wait_until

MINUTES = 21
ONE, ZERO = [1] * MINUTES, [0] * MINUTES


def build_series(metric, values, pod="mkgc-0", job=JOB):
    """One sample a minute. `metric` is NAME, NAME:WORKER or NAME:WORKER:FURTHER_LABELS."""
    name, worker, labels, *_ = f"{metric}::".split(":")
    return f'mkgc_{name}{{job="{job}",pod="{pod}",cluster="{worker}",{labels}}}', values


def build_replica_series(metric, first, second):
    return [build_series(metric, first), build_series(metric, second, "mkgc-1")]


def build_quota_series(stranded, by_choice):
    return [
        *build_replica_series("stranded_quota_workloads", stranded, stranded),
        *build_replica_series("stranded_quota_dry_run_workloads", by_choice, by_choice),
    ]


def build_drop_to_zero(value, minutes_ago):
    return [value] * (MINUTES - minutes_ago - 1) + [0] * (minutes_ago + 1)


EAST = {"cluster": "east"}
OLDEST = "oldest_due_garbage_seconds:east"
STAYS = "Worker east has had garbage due for 21m 0s."
HELD = "The guard rollback holds 1 mirrors on worker east."
ANOMALY = "The anomaly cluster_mismatch affects 1 Workloads."
DOWN = "No replica can read worker east, so its garbage is neither detected nor deleted."
BREAKER = "Worker east runs orphaned jobs whose deletion on the manager mkgc did not observe."
STRANDED = "The quota of 3 Workloads is stranded on the manager."
UNWRITABLE = "Replica mkgc-1 deletes nothing until it can write its audit log."
NO_LEADER = "No replica is the leader, or none is scraped, so garbage may remain undetected."

# The alert, the samples, and the labels and description with which it fires, once, at the last sample.
CASES = {
    "garbage stays": (
        "MkgcGarbageStays",
        build_replica_series(OLDEST, range(60, 1261, 60), range(0, 1201, 60)),
        (EAST, STAYS),
    ),
    "garbage is overdue in a dry run": (
        "MkgcGarbageStays",
        build_replica_series(OLDEST, [3600] * MINUTES, [3600] * MINUTES)
        + build_replica_series("garbage_dry_run:east", ONE, ONE),
        None,
    ),
    "garbage is held": (
        "MkgcGarbageHeld",
        build_replica_series('garbage_held:east:guard="rollback"', ONE, ONE),
        (EAST | {"guard": "rollback"}, HELD),
    ),
    "garbage is held by choice or by the breaker": (
        "MkgcGarbageHeld",
        [
            build_series(f'garbage_held:east:guard="{guard}"', ONE)
            for guard in ("keep", "paused", "excluded_namespace", "disabled_reason", "breaker")
        ],
        None,
    ),
    "anomaly persists": (
        "MkgcAnomaly",
        build_replica_series('anomalies::type="cluster_mismatch"', ONE, ONE),
        ({"type": "cluster_mismatch"}, ANOMALY),
    ),
    "no anomaly": (
        "MkgcAnomaly",
        build_replica_series('anomalies::type="cluster_mismatch"', ZERO, ZERO),
        None,
    ),
    "garbage is deleted promptly": (
        "MkgcGarbageStays",
        build_replica_series(OLDEST, [30] * MINUTES, [30] * MINUTES),
        None,
    ),
    "worker is down": (
        "MkgcWorkerDown",
        build_replica_series("worker_up:east", build_drop_to_zero(1, 10), ZERO),
        (EAST, DOWN),
    ),
    "worker is down briefly": (
        "MkgcWorkerDown",
        build_replica_series("worker_up:east", build_drop_to_zero(1, 9), ZERO),
        None,
    ),
    "one replica reads the worker": (
        "MkgcWorkerDown",
        build_replica_series("worker_up:east", ONE, ZERO),
        None,
    ),
    "worker of another release": (
        "MkgcWorkerDown",
        [build_series("worker_up:east", ZERO, job="other")],
        None,
    ),
    "breaker is open": (
        "MkgcBreakerOpen",
        build_replica_series("breaker_open:east", ONE, ZERO),
        (EAST, BREAKER),
    ),
    "breaker has closed": (
        "MkgcBreakerOpen",
        build_replica_series("breaker_open:east", build_drop_to_zero(1, 10), ZERO),
        None,
    ),
    "quota is stranded": (
        "MkgcQuotaStranded",
        build_quota_series([4] * MINUTES, ONE),
        ({}, STRANDED),
    ),
    "quota is stranded by choice": ("MkgcQuotaStranded", build_quota_series(ONE, ONE), None),
    "quota was released": ("MkgcQuotaStranded", build_quota_series(build_drop_to_zero(3, 5), ZERO), None),
    "one log is unwritable": (
        "MkgcAuditLogUnwritable",
        build_replica_series("audit_writable", ONE, ZERO),
        ({"pod": "mkgc-1"}, UNWRITABLE),
    ),
    "both logs are writable": (
        "MkgcAuditLogUnwritable",
        build_replica_series("audit_writable", ONE, ONE),
        None,
    ),
    "no leader": ("MkgcNoLeader", build_replica_series("leader", ZERO, ZERO), ({}, NO_LEADER)),
    "no replica is scraped": ("MkgcNoLeader", [build_series("leader", ONE, job="other")], ({}, NO_LEADER)),
    "failover in progress": (
        "MkgcNoLeader",
        build_replica_series("leader", build_drop_to_zero(1, 2), ZERO),
        None,
    ),
}


def build_case_rule(case):
    """Each case has its own job label, so that all cases share one Prometheus."""
    rule = render_alerts()[CASES[case][0]]
    return rule | {"expr": rule["expr"].replace(JOB, case), "labels": rule["labels"] | {"job": case}}


@pytest.fixture(scope="module")
def loaded_prometheus():
    """The Prometheus, and the time of the last sample."""
    end = int(time.time())
    exposition = "".join(
        f"{name.replace(JOB, case)} {value} {1000 * (end - 60 * ago)}\n"
        for case, (_, samples, _) in CASES.items()
        for name, values in samples
        for ago, value in zip(reversed(range(MINUTES)), values, strict=True)
    )

    class ScrapeTarget(BaseHTTPRequestHandler):
        def do_GET(self):
            self.send_response_only(200)
            self.send_header("Content-Type", "text/plain; version=0.0.4")
            self.end_headers()
            self.wfile.write(exposition.encode())

    groups = [{"name": case, "rules": [build_case_rule(case)]} for case in CASES]
    with (
        HTTPServer(("127.0.0.1", 0), ScrapeTarget) as target,
        run_prometheus([target.server_port], groups) as server,
    ):
        Thread(target=target.serve_forever, daemon=True).start()
        yield server, end
        target.shutdown()


@pytest.mark.parametrize("case", CASES)
async def test_alert_fires_only_in_the_expected_cases(case, loaded_prometheus):
    (server, end), rule, firing = loaded_prometheus, build_case_rule(case), CASES[case][2]
    await wait_until(lambda: server.query("up == 1"), timeout=60)
    # An alert fires once its expression has held at every evaluation of its `for`.
    for_seconds = int(parse_duration(rule["for"]))
    response = await server.get("query_range", query=rule["expr"], start=end - for_seconds, end=end, step=60)
    sustained = [result for result in response["result"] if len(result["values"]) == for_seconds // 60 + 1]
    assert len(sustained) == bool(firing)

    async def list_active_alerts():
        active = (await server.get("alerts"))["alerts"]
        return [(alert["labels"], alert["annotations"]) for alert in active if alert["labels"]["job"] == case]

    if firing:
        labels = rule["labels"] | firing[0] | {"alertname": rule["alert"]}
        await wait_until(list_active_alerts, [(labels, rule["annotations"] | {"description": firing[1]})])


def test_every_alert_has_a_case_that_fires_and_can_be_disabled():
    names = sorted(render_alerts())
    assert names == sorted({name for name, _, firing in CASES.values() if firing})
    for kept in (names[:3], names[3:]):
        disabled = [name for name in names if name not in kept]
        assert (
            sorted(render_alerts({"monitoring": {"alerts": {"enabled": True, "disabled": disabled}}})) == kept
        )


def test_every_alert_links_to_its_entry_in_the_docs():
    values = {"monitoring": {"alerts": {"enabled": True, "docsUrl": f"{ROOT}/docs/"}}}
    headings = re.findall(r"^#+ (.+)", (ROOT / "docs/operations.md").read_text(), re.MULTILINE)
    entries = {f"{ROOT}/docs/operations.md#{heading.lower().replace(' ', '-')}" for heading in headings}
    assert {rule["annotations"]["runbook_url"] for rule in render_alerts(values).values()} <= entries

"""The permissions that the chart and the worker roles grant, and that each feature adds."""

import re

import pytest

from mkgc.kinds import JOB_KINDS, WORKLOAD
from tests.deploy.chart import ROOT, WORKER_ROLES, Manifests, render_chart

KUEUE = "kueue.x-k8s.io"


def build_permissions(verbs, resource, namespace="", name=""):
    return {(namespace, verb, resource, name) for verb in verbs.split()}


def build_kind_permissions(verbs, kinds, subresource=""):
    names = (f"{kind.plural}{subresource}.{kind.group}".rstrip(".") for kind in kinds)
    return {permission for name in names for permission in build_permissions(verbs, name)}


ORIGIN = build_permissions("get", "configmaps", "kueue-system", "kueue-manager-config")
SECRETS = build_permissions("get", "secrets", "kueue-system")
FLEET = build_permissions("list watch", f"admissionchecks.{KUEUE}") | build_permissions(
    "list watch", f"multikueueclusters.{KUEUE}"
)
FLEET |= build_permissions("list", f"multikueueconfigs.{KUEUE}")
NAMESPACES = build_permissions("list watch", "namespaces")
PROFILES = build_permissions("get list watch", "clusterprofiles.multicluster.x-k8s.io", "kueue-system")
PROVIDER = {"name": "a", "execConfig": {"apiVersion": "client.authentication.k8s.io/v1", "command": "plugin"}}
DRY_RUN = ORIGIN | SECRETS | FLEET | build_permissions("get list watch", f"workloads.{KUEUE}")
EVENTS = build_permissions("create", "events.events.k8s.io")
LEASES = "leases.coordination.k8s.io"
LEASE = build_permissions("create", LEASES, "mkgc") | build_permissions("get update", LEASES, "mkgc", "mkgc")
RELEASABLE = [kind for kind in JOB_KINDS.values() if kind.build_inactive_patch]
QUOTA = build_kind_permissions("get", RELEASABLE) | build_kind_permissions("patch", RELEASABLE, "/status")
QUEUES = build_permissions("list watch", f"localqueues.{KUEUE}")


def build_deleting_values(**settings):
    return {"dryRun": False, "replicas": 1, "settings": settings}


@pytest.mark.parametrize(
    ("values", "expected"),
    [
        (None, DRY_RUN),
        (build_deleting_values(), DRY_RUN | EVENTS | LEASE | QUOTA),
        (build_deleting_values(events=False), DRY_RUN | LEASE | QUOTA),
        (build_deleting_values(leaderElect=False), DRY_RUN | EVENTS | QUOTA),
        (build_deleting_values(releaseQuota=False), DRY_RUN | EVENTS | LEASE),
        ({"settings": {"localQueueMetrics": True}}, DRY_RUN | QUEUES),
        ({"settings": {"localQueueNamespaceSelector": "a=b"}}, DRY_RUN),
        (
            {"settings": {"localQueueMetrics": True, "localQueueNamespaceSelector": "a=b"}},
            DRY_RUN | QUEUES | NAMESPACES,
        ),
        (
            {"workers": {"kueueSecretNames": ["east"]}},
            DRY_RUN - SECRETS | build_permissions("get", "secrets", "kueue-system", "east"),
        ),
        ({"workers": {"useKueueSecrets": False, "kubeconfigsSecret": "workers"}}, DRY_RUN - SECRETS),
        ({"workers": {"clusterProfileProviders": [PROVIDER]}}, DRY_RUN | PROFILES),
        ({"settings": {"enforceNamespaceSelector": "a=b"}}, DRY_RUN),
        (
            build_deleting_values(enforceNamespaceSelector="a=b"),
            DRY_RUN | EVENTS | LEASE | QUOTA | NAMESPACES,
        ),
        (build_deleting_values(enforceReasons=["rejected"]), DRY_RUN | EVENTS | LEASE | QUOTA),
        (build_deleting_values(enforceReasons=["orphaned", "finished"]), DRY_RUN | EVENTS | LEASE),
        ({"rbac": {"create": False}}, set()),
    ],
)
def test_mkgc_gets_exactly_the_permissions_of_its_features(values, expected):
    assert render_chart(values).list_permissions() == expected


def test_with_namespaces_only_the_fleet_is_read_cluster_wide():
    granted = render_chart(
        build_deleting_values(namespace=["a", "default"], localQueueMetrics=True)
    ).list_permissions()
    assert {permission for permission in granted if not permission[0]} == FLEET
    for namespace in ("a", "default"):
        namespaced = {("", *permission[1:]) for permission in granted if permission[0] == namespace}
        assert (
            namespaced == build_permissions("get list watch", f"workloads.{KUEUE}") | QUOTA | EVENTS | QUEUES
        )


def test_viewer_reads_and_gets_no_secret():
    granted = render_chart({"rbac": {"viewers": [{"kind": "Group", "name": "on-call"}]}}).list_permissions(
        "on-call"
    )
    assert {verb for _, verb, _, _ in granted} == {"get", "list"}
    assert {permission for permission in granted if permission[0]} == ORIGIN
    assert "secrets" not in {resource for _, _, resource, _ in granted}


def test_operator_has_the_permissions_of_a_viewer_and_of_a_deleting_daemon_but_no_secret_or_lease():
    subjects = {
        "viewers": [{"kind": "Group", "name": "all"}],
        "operators": [{"kind": "Group", "name": "sre"}],
    }
    chart = render_chart({"rbac": subjects})
    assert chart.list_permissions("sre") == chart.list_permissions("all") | DRY_RUN - SECRETS | EVENTS | QUOTA
    assert chart.list_permissions() == DRY_RUN


def test_audit_reader_can_forward_only_to_the_replicas():
    readers = {"rbac": {"auditReaders": [{"kind": "User", "name": "reader"}]}}
    forwards = [
        build_permissions("get create", "pods/portforward", "mkgc", pod) for pod in ("mkgc-0", "mkgc-1")
    ]
    assert render_chart(readers).list_permissions("reader") == build_permissions(
        "get list", "pods", "mkgc"
    ).union(*forwards)
    assert not render_chart(readers | {"auditVolume": {"enabled": False}}).list_permissions("reader")


def test_worker_roles_cover_exactly_the_job_kinds():
    def list_granted(name):
        return Manifests((WORKER_ROLES / name).read_text()).list_permissions("collector")

    kinds = [WORKLOAD, *JOB_KINDS.values()]
    patches = build_kind_permissions("patch", [WORKLOAD]) | build_kind_permissions(
        "patch", [WORKLOAD], "/status"
    )
    assert list_granted("read.yaml") == build_kind_permissions("get list watch", kinds)
    assert list_granted("delete.yaml") == build_kind_permissions("get delete", kinds) | patches


@pytest.mark.parametrize("page", ["rules.md", "compatibility.md"])
def test_docs_have_a_table_row_for_every_job_kind(page):
    first_cells = re.findall(r"^\|(.+?)\|", (ROOT / "docs" / page).read_text(), re.MULTILINE)
    assert {kind for _, kind in JOB_KINDS} - set(re.findall(r"\w+", " ".join(first_cells))) == set()

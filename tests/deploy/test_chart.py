"""The rendered manifests. No cluster is needed."""

import re

import pytest
import yaml

from mkgc import __version__
from mkgc.settings import Settings
from tests.deploy import schema
from tests.deploy.chart import CHART, MONITORING, ROOT, CommandError, render_chart, run_helm

ALL_FEATURES = MONITORING | {
    "dryRun": False,
    "networkPolicy": {"enabled": True},
    "rbac": {"viewers": [{"kind": "Group", "name": "on-call"}]},
    "settings": {"namespace": ["team-a"]},
}


def test_chart_passes_strict_lint():
    assert "0 chart(s) failed" in run_helm("lint", "--strict", CHART)
    assert "0 chart(s) failed" in run_helm("lint", "--strict", CHART, values=ALL_FEATURES)


def test_chart_and_image_have_the_version_of_the_package():
    assert yaml.safe_load((CHART / "Chart.yaml").read_text())["appVersion"] == __version__
    assert f"ARG VERSION={__version__}\n" in (ROOT / "Containerfile").read_text()


def test_schema_matches_the_values_and_the_settings_model():
    assert schema.SCHEMA_PATH.read_text() == schema.generate_schema(), "Run: python -m tests.deploy.schema"


def test_rendering_is_repeatable():
    assert run_helm("template", CHART, values=ALL_FEATURES) == run_helm(
        "template", CHART, values=ALL_FEATURES
    )


def test_default_is_a_dry_run_of_two_guaranteed_replicas():
    chart = render_chart()
    assert chart.settings["dryRun"] is True
    assert chart.get_only("StatefulSet")["spec"]["replicas"] == 2
    assert chart.container["resources"]["requests"] == chart.container["resources"]["limits"]
    assert chart.container["securityContext"]["readOnlyRootFilesystem"]
    assert chart.get_only("PodDisruptionBudget")["spec"]["maxUnavailable"] == 1
    assert not [obj for obj in chart if obj["apiVersion"].startswith(("monitoring", "apiext", "admission"))]


def test_mkgc_reads_the_settings_as_configured(tmp_path):
    configured = {
        "grace": "1m30s",
        "maxOrphans": 2_000_000,
        "auditMaxSize": 500_000_000,
        "namespace": ["no", "123"],
        "reasons": ["rejected"],
        "releaseQuota": False,
        "localQueueSelector": "tier in (gpu, ci),!hidden",
    }
    config = tmp_path / "settings.yaml"
    config.write_text(render_chart({"dryRun": False, "settings": configured}).settings_file)

    settings = Settings(config=config)
    assert (settings.dry_run, settings.release_quota, settings.leader_elect) == (False, False, True)
    assert (settings.grace, settings.max_orphans, settings.audit_max_size) == (90, 2_000_000, 500_000_000)
    assert (settings.namespace, settings.reasons) == (["no", "123"], ["rejected"])
    assert settings.local_queue_selector == configured["localQueueSelector"]
    assert (settings.lease_namespace, settings.lease_name) == ("mkgc", "mkgc")


@pytest.mark.parametrize(
    ("values", "expected_message"),
    [
        ({"dryrun": False}, "dryrun"),
        ({"dryRun": "false"}, "dryRun"),
        ({"dryRun": None}, "dryRun"),
        ({"settings": {"maxOrphan": 5}}, "maxOrphan"),
        ({"settings": {"dryRun": False}}, "dryRun"),
        ({"settings": {"grace": "15 seconds"}}, "grace"),
        ({"settings": {"reasons": ["rejcted"]}}, "reasons"),
        ({"settings": {"namespace": ["a,b"]}}, "namespace"),
        ({"settings": {"leaderElect": False}}, "Set replicas to 1"),
        ({"auditVolume": {"size": "1G"}}, "size"),
        ({"auditVolume": {"enable": False}}, "enable"),
        ({"resources": {"limit": {"cpu": 1}}}, "limit"),
        ({"monitoring": {"alerts": {"disabled": ["NoLeader"]}}}, "MkgcNoLeader"),
        ({"networkPolicy": {"egress": [{"port": 443}]}}, "port"),
        ({"serviceAccount": {"create": False}}, "Set serviceAccount.name"),
        ({"settings": {"namespace": None}}, "namespace"),
        ({"settings": {"namespace": []}}, "namespace"),
        ({"settings": {"enforceReasons": None}}, "enforceReasons"),
        ({"settings": {"enforceReasons": []}}, "enforceReasons"),
        ({"settings": {"enforceNamespaceSelector": None}}, "enforceNamespaceSelector"),
        ({"fullnameOverride": "x" * 53}, "fullnameOverride"),
        ({"extraContainers": [{"name": "mkgc", "image": "proxy"}]}, "extraContainers"),
        ({"workers": {"clusterProfileProviders": [{"name": "eks", "execconfig": {}}]}}, "execconfig"),
        ({"port": 8081}, "port"),
        ({"rbac": {"jobKinds": ["*.*"]}}, "jobKinds"),
        ({"workers": {"useKueueSecrets": False}}, "Set workers.kubeconfigsSecret"),
        ({"extraEnv": [{"name": "MKGC_DRY_RUN", "value": "false"}]}, "Put it under `settings`"),
    ],
)
def test_bad_value_is_rejected_by_name(values, expected_message):
    with pytest.raises(CommandError, match=expected_message):
        render_chart(values)


def test_null_value_is_equivalent_to_an_empty_one():
    def set_empty_to_null(values):
        return {
            key: set_empty_to_null(value) if value else None
            for key, value in values.items()
            if isinstance(value, dict) or value in ("", [])
        }

    defaults = yaml.safe_load((CHART / "values.yaml").read_text())
    nulls = set_empty_to_null(defaults)
    for part in nulls["monitoring"].values():
        if part is not None:
            part["enabled"] = True
    assert render_chart(nulls) == render_chart(MONITORING)


def test_only_a_change_of_settings_changes_the_checksum():
    def get_checksum(values):
        return render_chart(values).pod["metadata"]["annotations"]["checksum/settings"]

    assert get_checksum(None) == get_checksum(MONITORING)
    variants = [None, {"dryRun": False}, {"settings": {"grace": "1m"}}]
    for command in ("/plugins/first", "/plugins/second"):
        exec_config = {"apiVersion": "client.authentication.k8s.io/v1", "command": command}
        variants.append({"workers": {"clusterProfileProviders": [{"name": "a", "execConfig": exec_config}]}})
    assert len(set(map(get_checksum, variants))) == len(variants)


@pytest.mark.parametrize(("size", "limit"), [("1Gi", "900Mi"), ("10Gi", "9000Mi"), ("256Mi", "225Mi")])
def test_audit_log_stays_within_its_volume(size, limit):
    assert render_chart({"auditVolume": {"size": size}}).settings["auditMaxSize"] == limit


def test_one_replica_with_no_volume_has_no_claim_budget_or_audit_port():
    chart = render_chart({"replicas": 1, "auditVolume": {"enabled": False}})
    assert "volumeClaimTemplates" not in chart.get_only("StatefulSet")["spec"]
    assert not chart.filter_by_kind("PodDisruptionBudget")
    assert "auditLog" not in chart.settings
    assert "MKGC_AUDIT_PORT" not in chart.variables


def test_audit_port_is_in_no_service_or_port_list():
    chart = render_chart()
    assert chart.variables["MKGC_AUDIT_PORT"] == "8081"
    assert [port["containerPort"] for port in chart.container["ports"]] == [8080]
    assert [port["targetPort"] for port in chart.get_only("Service")["spec"]["ports"]] == ["metrics"]


@pytest.mark.parametrize(
    "flags", [("--set", "openshift=true"), ("--api-versions", "security.openshift.io/v1")]
)
def test_openshift_chooses_the_user_and_the_group(flags):
    assert render_chart(None, *flags).pod["spec"]["securityContext"].keys() == {
        "runAsNonRoot",
        "seccompProfile",
    }


def test_pod_takes_the_scheduling_values():
    scheduling = {
        "priorityClassName": "high",
        "nodeSelector": {"pool": "infra"},
        "tolerations": [{"key": "infra", "operator": "Exists"}],
        "imagePullSecrets": [{"name": "pull"}],
    }
    digest = "sha256:" + "0" * 64
    labels = {"team": "platform", "app.kubernetes.io/name": "other"}
    chart = render_chart(scheduling | {"image": {"digest": digest}, "podLabels": labels})
    assert scheduling.items() <= chart.pod["spec"].items()
    assert chart.container["image"] == f"mkgc@{digest}"
    assert chart.pod["metadata"]["labels"]["team"] == "platform"
    assert chart.pod["metadata"]["labels"]["app.kubernetes.io/name"] == "mkgc"


def test_pod_has_no_empty_dir_and_extra_env_overrides_its_temporary_directory():
    chart = render_chart()
    assert not [volume for volume in chart.pod["spec"]["volumes"] if "emptyDir" in volume]
    assert chart.variables["TMPDIR"] == chart.variables["HOME"] == "/dev/shm"
    variables = render_chart({"extraEnv": [{"name": "HOME", "value": "/home"}]}).container["env"]
    assert [variable["value"] for variable in variables if variable["name"] == "HOME"] == ["/home"]


def test_pod_security_context_overrides_and_removes_single_keys():
    values = {"podSecurityContext": {"runAsUser": 1000, "runAsGroup": 0, "fsGroup": None}}
    assert render_chart(values).pod["spec"]["securityContext"] == {
        "runAsNonRoot": True,
        "seccompProfile": {"type": "RuntimeDefault"},
        "runAsUser": 1000,
        "runAsGroup": 0,
        "fsGroupChangePolicy": "OnRootMismatch",
    }


def test_extra_containers_follow_mkgc_which_stays_the_default_for_kubectl():
    init_container, sidecar = {"name": "plugin", "image": "a"}, {"name": "proxy", "image": "b"}
    chart = render_chart({"initContainers": [init_container], "extraContainers": [sidecar]})
    assert chart.pod["spec"]["initContainers"] == [init_container]
    assert chart.pod["spec"]["containers"] == [render_chart().container, sidecar]
    assert chart.pod["metadata"]["annotations"]["kubectl.kubernetes.io/default-container"] == "mkgc"


def test_common_labels_are_on_every_object_and_change_no_immutable_field():
    labels = {"cost-center": "42", "app.kubernetes.io/name": "other"}
    chart = render_chart(ALL_FEATURES | {"commonLabels": labels})
    for obj in (*chart, chart.pod):
        assert obj["metadata"]["labels"]["cost-center"] == "42"
        assert obj["metadata"]["labels"]["app.kubernetes.io/name"] == "mkgc"
    labelled, default = (manifests.get_only("StatefulSet")["spec"] for manifests in (chart, render_chart()))
    for field in ("selector", "volumeClaimTemplates"):
        assert labelled[field] == default[field]


def test_fullname_override_names_the_objects_and_the_lease():
    chart = render_chart(ALL_FEATURES | {"fullnameOverride": "collector"})
    names = {obj["metadata"]["name"] for obj in chart if "Role" not in obj["kind"]}
    assert names == {"collector", "collector.dashboard"}
    assert chart.settings["leaseName"] == chart.pod["spec"]["serviceAccountName"] == "collector"


@pytest.mark.parametrize(
    ("values", "expected_warning"),
    [({}, "STILL DELETE for up to 10 s"), ({"rbac": {"create": False}}, "CONTINUES TO DELETE")],
)
def test_notes_of_an_upgrade_to_a_dry_run_warn_about_the_previous_pods(values, expected_warning, tmp_path):
    # `helm template` omits NOTES.txt, so a copy of the chart renders it as a manifest.
    chart_copy = CHART.copy(tmp_path / "chart")
    (chart_copy / "templates/notes.yaml").write_text(
        'notes: {{ include "mkgc/templates/NOTES.txt" . | toJson }}'
    )
    flags = ["--is-upgrade", "--show-only=templates/notes.yaml"]
    notes = yaml.safe_load(run_helm("template", chart_copy, *flags, values=values))["notes"]
    assert expected_warning in notes
    assert "deletes nothing" not in notes


def test_network_policy_allows_no_ingress_until_a_scraper_is_named():
    assert "ingress" not in render_chart(ALL_FEATURES).get_only("NetworkPolicy")["spec"]
    peers = [{"namespaceSelector": {"matchLabels": {"name": "monitoring"}}}]
    policy = render_chart({"networkPolicy": {"enabled": True, "metricsFrom": peers}}).get_only(
        "NetworkPolicy"
    )
    assert policy["spec"]["ingress"] == [{"from": peers, "ports": [{"port": "metrics", "protocol": "TCP"}]}]


def test_releases_share_no_name():
    releases = [("mkgc", name) for name in ("mkgc", "mkgc-mkgc", "dashboard", "a.b", "a-b", "7")]
    releases += [
        ("mkgc", "x" * 52 + "1"),
        ("mkgc", "x" * 52 + "2"),
        ("a", "b-c"),
        ("a-b", "c"),
        ("a", "mkgc"),
    ]
    names = []
    for namespace, release in releases:
        chart = render_chart(ALL_FEATURES, release=release, namespace=namespace)
        names += [(obj["kind"], obj["metadata"].get("namespace"), obj["metadata"]["name"]) for obj in chart]
        names += [("Lease", namespace, chart.settings["leaseName"]), ("uid", chart.dashboard["uid"])]
        assert re.fullmatch(r"[a-z][a-z0-9-]{0,51}", chart.get_only("StatefulSet")["metadata"]["name"])
    assert len(names) == len(set(names))

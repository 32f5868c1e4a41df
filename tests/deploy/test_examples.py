"""Every example in helm/examples renders, with the expected settings and permissions."""

import json
from pathlib import Path

import pytest
import yaml

from mkgc.sandbox.programs import find_program
from tests.deploy.chart import CHART, ROOT, Manifests, render_chart, run_program

EXAMPLES = CHART / "examples"


def load_example(name):
    return yaml.safe_load((EXAMPLES / name).read_text())


def test_argo_cd_application_installs_a_dry_run_after_kueue():
    application = load_example("argocd.yaml")
    source, namespace = application["spec"]["source"], application["spec"]["destination"]["namespace"]
    assert int(application["metadata"]["annotations"]["argocd.argoproj.io/sync-wave"]) > 0
    assert ROOT / source["path"] == CHART
    chart = render_chart(
        source["helm"]["valuesObject"], release=source["helm"]["releaseName"], namespace=namespace
    )
    assert chart.settings["dryRun"] is True


@pytest.mark.parametrize(("overlay", "dry_run"), [("staging", True), ("production", False)])
def test_kustomize_overlay_renders_the_chart_and_a_restricted_namespace(overlay, dry_run):
    directory = EXAMPLES / "kustomize" / overlay
    flags = ["--enable-helm", "--helm-command", find_program("helm")]
    built = Manifests(run_program(find_program("kustomize"), "build", *flags, directory))
    assert built.settings["dryRun"] is dry_run
    assert (
        built.get_only("Namespace")["metadata"]["labels"]["pod-security.kubernetes.io/enforce"]
        == "restricted"
    )
    assert (
        built.list_permissions() == render_chart(load_example(directory / "values.yaml")).list_permissions()
    )


def test_openshift_values_use_the_operators_namespace_and_no_fixed_user():
    chart = render_chart(load_example("openshift.yaml"))
    assert {namespace for namespace, *_ in chart.list_permissions()} == {"", "openshift-kueue-operator"}
    assert "runAsUser" not in chart.pod["spec"]["securityContext"]


def test_tekton_values_grant_no_permission_on_jobs():
    chart = render_chart(load_example("tekton.yaml") | {"dryRun": False})
    assert chart.settings["localQueueMetrics"] is True
    assert "patch" not in {verb for _, verb, _, _ in chart.list_permissions()}


@pytest.mark.parametrize(
    ("cloud", "identity_annotation"),
    [
        ("eks", "eks.amazonaws.com/role-arn"),
        ("gke", "iam.gke.io/gcp-service-account"),
        ("aks", "azure.workload.identity/client-id"),
    ],
)
def test_cloud_values_mount_the_plugin_that_their_provider_runs(cloud, identity_annotation):
    chart = render_chart(load_example(f"{cloud}.yaml"))
    assert identity_annotation in chart.get_only("ServiceAccount")["metadata"]["annotations"]
    provider_file = Path(chart.settings["clusterprofileProviderFile"])
    [provider] = json.loads(chart.get_only("ConfigMap")["data"][provider_file.name])["providers"]
    command = Path(provider["execConfig"]["command"])
    [init_container] = chart.pod["spec"]["initContainers"]
    assert init_container["command"][-1] == str(command)
    for container in (init_container, chart.container):
        mounts = {mount["mountPath"]: mount["name"] for mount in container["volumeMounts"]}
        assert mounts[str(command.parent)] == "plugins"
    resources = {resource for _, _, resource, _ in chart.list_permissions()}
    assert "clusterprofiles.multicluster.x-k8s.io" in resources
    assert "secrets" not in resources

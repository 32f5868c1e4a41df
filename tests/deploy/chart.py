"""Renders the chart, and queries the rendered manifests."""

import json
import subprocess
from functools import cache
from pathlib import Path

import yaml

from mkgc.sandbox.programs import find_program
from tests.support.commands import build_environment

ROOT = Path(__file__).parents[2]
CHART = ROOT / "helm"
WORKER_ROLES = ROOT / "kubeconfigs.example" / "rbac"
MONITORING = {"monitoring": {part: {"enabled": True} for part in ("podMonitor", "alerts", "dashboard")}}


class CommandError(Exception):
    """A program exited with a non-zero code. The message is its output."""


def run_program(*argv, stdin="", env=None):
    """Return the program's standard output. The user's own kubeconfig is hidden from it."""
    result = subprocess.run(argv, input=stdin, capture_output=True, text=True, env=build_environment(env))
    if result.returncode:
        raise CommandError(result.stderr + result.stdout)
    return result.stdout


def run_helm(*args, values=None, env=None):
    return run_program(
        find_program("helm"), *args, *(["-f", "-"] if values else []), stdin=json.dumps(values), env=env
    )


class Manifests(list):
    def __init__(self, text):
        super().__init__(filter(None, yaml.load_all(text, yaml.CSafeLoader)))

    def filter_by_kind(self, kind):
        return [obj for obj in self if obj["kind"] == kind]

    def get_only(self, kind):
        [obj] = self.filter_by_kind(kind)
        return obj

    @property
    def pod(self):
        return self.get_only("StatefulSet")["spec"]["template"]

    @property
    def container(self):
        [container] = self.pod["spec"]["containers"]
        return container

    @property
    def variables(self):
        return {variable["name"]: variable["value"] for variable in self.container["env"]}

    @property
    def settings_file(self):
        [text] = [text for c in self.filter_by_kind("ConfigMap") if (text := c["data"].get("settings.yaml"))]
        return text

    @property
    def settings(self):
        return yaml.safe_load(self.settings_file)

    @property
    def dashboard(self):
        [text] = [
            v for c in self.filter_by_kind("ConfigMap") for k, v in c["data"].items() if k.endswith(".json")
        ]
        return json.loads(text)

    def list_permissions(self, subject="mkgc"):
        """Each (namespace, verb, resource.group, name) granted to `subject`. "" is a wildcard."""
        roles = {
            (role["metadata"].get("namespace"), role["metadata"]["name"]): role["rules"]
            for role in self.filter_by_kind("Role") + self.filter_by_kind("ClusterRole")
        }
        permissions = set()
        for binding in self.filter_by_kind("RoleBinding") + self.filter_by_kind("ClusterRoleBinding"):
            if any(bound_subject["name"] == subject for bound_subject in binding["subjects"]):
                namespace, role = binding["metadata"].get("namespace", ""), binding["roleRef"]
                permissions |= {
                    (namespace, verb, f"{resource}.{group}".rstrip("."), name)
                    for rule in roles[namespace if role["kind"] == "Role" else None, role["name"]]
                    for verb in rule["verbs"]
                    for group in rule["apiGroups"]
                    for resource in rule["resources"]
                    for name in rule.get("resourceNames", [""])
                }
        return permissions


def render_chart(values=None, *flags, release="mkgc", namespace="mkgc"):
    return Manifests(_render_template(json.dumps(values), release, "--namespace", namespace, *flags))


def render_alerts(values=MONITORING):
    [group] = render_chart(values).get_only("PrometheusRule")["spec"]["groups"]
    return {rule["alert"]: rule for rule in group["rules"]}


@cache
def _render_template(values, release, *flags):
    return run_helm("template", release, CHART, *flags, values=json.loads(values))

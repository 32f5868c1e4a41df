"""Installs the chart on the sandbox, and runs its pod's command as a local process."""

import json
from contextlib import contextmanager

from mkgc.sandbox.processes import get_free_port
from mkgc.sandbox.programs import find_program
from tests.deploy.chart import CHART, Manifests, run_helm

RESTRICTED = {"pod-security.kubernetes.io/enforce": "restricted"}


def build_admin_environment(fleet):
    """Environment variables that point helm and kubectl at the sandbox."""
    kubeconfig = fleet.write_yaml("admin", fleet.sandbox.build_kubeconfig("admin"))
    return {"KUBECONFIG": kubeconfig, "KUBECACHEDIR": fleet.directory / "discovery"}


def list_forbidden_requests(fleet, cluster, user):
    """The user's requests that got HTTP 403. Fails if the user sent no request."""
    requests = fleet.list_requests(cluster, user)
    assert requests
    return {(request.verb, request.uri) for request in requests if request.code == 403}


@contextmanager
def run_controller(fleet, cluster, name, *flags):
    """Run a Kubernetes controller that the sandbox does not start."""
    kubeconfig = fleet.write_yaml(name, fleet.get_cluster(cluster).build_kubeconfig("controllers"))
    process = fleet.sandbox.processes.spawn(
        name,
        find_program("kube-controller-manager"),
        f"--kubeconfig={kubeconfig}",
        f"--controllers={name}",
        "--leader-elect=false",
        "--secure-port=0",
        *flags,
    )
    try:
        yield
    finally:
        process.kill()
        process.wait()


class Release:
    """The release `mkgc`, in its own namespace that enforces `restricted`."""

    def __init__(self, fleet):
        self.fleet, self.namespace = fleet, f"{fleet.namespace}-mkgc"
        self.user = f"system:serviceaccount:{self.namespace}:mkgc"

    def run_helm(self, command, *args, values=None):
        return run_helm(
            command,
            "mkgc",
            *args,
            "-n",
            self.namespace,
            values=values,
            env=build_admin_environment(self.fleet),
        )

    async def install(self, values=None):
        """Returns the notes."""
        await self.fleet.manager.create_namespace(self.namespace, RESTRICTED)
        return self.run_helm("install", CHART, values=values)

    async def get_installed_manifests(self):
        """The StatefulSet and the ConfigMaps, as stored by the API server."""
        kinds = ("StatefulSet", "ConfigMap")
        objects = [
            obj for kind in kinds for obj in await self.fleet.manager.list_objects(kind, self.namespace)
        ]
        return Manifests("\n---\n".join(map(json.dumps, objects)))

    async def create_token(self):
        return await self.fleet.manager.request_token("mkgc", self.namespace)

    async def build_pod_command(self):
        """The container's arguments and variables, with the ServiceAccount as its only credential."""
        fleet, installed = self.fleet, await self.get_installed_manifests()
        settings = fleet.directory / "settings.yaml"
        settings.write_text(installed.settings_file)
        mounts = {mount["name"]: mount["mountPath"] for mount in installed.container["volumeMounts"]}
        args = [arg.replace(mounts["settings"], str(fleet.directory)) for arg in installed.container["args"]]
        kubeconfig = fleet.write_yaml(
            "account", fleet.get_cluster("manager").build_kubeconfig({"token": await self.create_token()})
        )
        local_variables = {
            "HOME": fleet.directory,
            "TMPDIR": fleet.directory,
            "MKGC_AUDIT_PORT": get_free_port(),
        }
        return args, installed.variables | local_variables | {"KUBECONFIG": kubeconfig}

    async def create_daemon(self):
        [command, *flags], env = await self.build_pod_command()
        assert command == "run"
        # dry_run=True passes no flag, which leaves the choice to the chart.
        return self.fleet.run_daemon(*flags, dry_run=True, env=env)

"""Runs a controller binary, Kueue or a job operator, against one cluster of a sandbox."""

import asyncio
import urllib.request
from base64 import b64encode

import yaml

from mkgc.errors import MkgcError
from mkgc.sandbox.processes import get_free_port


class ControllerProcess:
    """`webhook_manifest` is the release's file of webhook configurations, or None to register no webhook."""

    def __init__(self, name, cluster, binary, webhook_manifest=None):
        self.cluster, self._name, self._binary = cluster, f"{cluster.name}-{name}", binary.absolute()
        self.health_address, self._webhook_port = f"127.0.0.1:{get_free_port()}", get_free_port()
        self._process = None
        # This is also controller-runtime's default below TMPDIR, for a controller that has no such setting.
        self._certificate_directory = cluster.sandbox.directory / "k8s-webhook-server/serving-certs"
        if not self._certificate_directory.exists():
            self._certificate_directory.mkdir(parents=True)
            cluster.sandbox.authority.issue_server_certificate().write(self._certificate_directory, "tls")
        documents = yaml.safe_load_all(webhook_manifest.read_bytes()) if webhook_manifest else []
        self._webhook_configurations = list(filter(None, documents))
        for configuration in self._webhook_configurations:
            configuration["metadata"] = {"name": f"{name}-{configuration['metadata']['name']}"}
            for webhook in configuration["webhooks"]:
                webhook["clientConfig"] = self.build_client_config(webhook["clientConfig"]["service"]["path"])

    def build_client_config(self, path):
        """Build the `clientConfig` of the webhook that the process serves at `path`."""
        ca_bundle = b64encode(self.cluster.sandbox.authority.certificate).decode()
        return {"url": f"https://127.0.0.1:{self._webhook_port}{path}", "caBundle": ca_bundle}

    def write_config(self, shipped_path, **overrides):
        """Write the release's configuration with every listener on loopback. Return the `--config` flag."""
        config = yaml.safe_load(shipped_path.read_bytes()) | {
            "health": {"healthProbeBindAddress": self.health_address},
            "metrics": {"bindAddress": "0"},
            "leaderElection": {"leaderElect": False},
            "webhook": {"host": "127.0.0.1", "port": self._webhook_port},
        }
        # Kubeflow Trainer has another schema for its certificates.
        if "certManagement" in config:
            config["certManagement"] = {"enable": False}
        else:
            config["internalCertManagement"] = {"enable": False}
            config["webhook"]["certDir"] = str(self._certificate_directory)
        return f"--config={self.cluster.sandbox.write(f'{self._name}.yaml', config | overrides)}"

    async def start(self, client, *flags, env=None):
        """Start the process if it is stopped, wait until it is ready, and register its webhooks."""
        if self._process:
            return
        sandbox = self.cluster.sandbox
        kubeconfig = sandbox.write(f"{self._name}-kubeconfig.yaml", self.cluster.build_kubeconfig("kueue"))
        env = {"KUBECONFIG": str(kubeconfig), "TMPDIR": str(sandbox.directory), **(env or {})}
        self._process = sandbox.processes.spawn(self._name, self._binary, *flags, env=env)
        try:
            await asyncio.to_thread(sandbox.wait_for_process, self._name, self._process, self._is_ready)
        except MkgcError as error:
            raise MkgcError(f'{error}\nSee "Run the suite" in docs/compatibility.md.') from None
        for configuration in self._webhook_configurations:
            await client.apply(configuration)

    async def stop(self, client):
        """Kill the process, and delete its webhooks, which would otherwise fail every write."""
        self._process.kill()
        self._process.wait()
        self._process = None
        for configuration in self._webhook_configurations:
            await client.delete(configuration)

    def _is_ready(self):
        opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        with opener.open(f"http://{self.health_address}/readyz", timeout=5):
            return True

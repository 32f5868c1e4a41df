"""One etcd, and an API server for the manager and for each worker. There is no kubelet: pods run nothing."""

import json
import secrets
import ssl
import subprocess
import time
from base64 import b64decode, b64encode
from collections.abc import Callable, Sequence
from contextlib import closing, suppress
from http.client import HTTPConnection, HTTPException, HTTPSConnection
from pathlib import Path
from typing import Any, Self

import yaml

from mkgc.errors import MkgcError
from mkgc.sandbox.api_audit_log import POLICY, ApiAuditLog
from mkgc.sandbox.client import BUILT_IN, Object, SandboxClient
from mkgc.sandbox.pki import Authority
from mkgc.sandbox.processes import Processes, get_free_port
from mkgc.sandbox.programs import find_program

SUPERUSERS = ("admin", "mkgc", "controllers", "kueue")
UNPRIVILEGED_USERS = ("limited", "reader", "tenant")
_START_TIMEOUT = 120
_BACKUP_PAGE_SIZE = 100
"""etcd's JSON gateway refuses a response over 4 MiB."""


class Sandbox:
    """`with Sandbox() as sandbox` starts the servers, with no CRDs, and kills them on exit.

    `flags` are passed to every API server. `api_audit_log=False` disables their audit logs, for benchmarks.
    `manager_port` defaults to a free port.
    """

    def __init__(
        self,
        workers: int = 2,
        *,
        api_audit_log: bool = True,
        flags: Sequence[str] = (),
        manager_port: int | None = None,
    ) -> None:
        self._manager_port = manager_port or get_free_port()
        self._worker_count, self.api_audit_log, self.flags = workers, api_audit_log, flags
        self.authority = Authority()
        self.tls = ssl.create_default_context(cadata=self.authority.certificate.decode())
        self.tokens = {user: secrets.token_hex(16) for user in SUPERUSERS + UNPRIVILEGED_USERS}
        self.etcd_port = get_free_port()

    def __enter__(self) -> Self:
        etcd = find_program("etcd")
        find_program("kube-apiserver")
        self.processes = Processes()
        self.directory = self.processes.directory
        try:
            self._write_files()
            self._start_etcd(etcd)
            self.manager = SandboxCluster(self, "manager", self._manager_port)
            self.workers = [
                SandboxCluster(self, f"worker{n + 1}", get_free_port()) for n in range(self._worker_count)
            ]
            self.clusters = [self.manager, *self.workers]
            for cluster in self.clusters:
                cluster.launch()
            for cluster in self.clusters:
                cluster.start()
        except BaseException:
            self.processes.close()
            raise
        return self

    def __exit__(self, *_: object) -> None:
        self.processes.close()

    def build_kubeconfig(self, user: str = "mkgc") -> Object:
        """Build a kubeconfig with one context per cluster, named after it. The manager's is current."""
        parts = [cluster.build_kubeconfig(user) for cluster in self.clusters]
        return parts[0] | {key: [part[key][0] for part in parts] for key in ("clusters", "users", "contexts")}

    def write(self, name: str, content: Object) -> Path:
        """Write `content` as YAML to the file `name` in the sandbox's temporary directory."""
        path = self.directory / name
        path.write_text(yaml.safe_dump(content))
        return path

    def call_etcd(self, call: str, **fields: bytes | int) -> Any:
        """Send the request `call` to etcd's JSON gateway, and return the decoded response."""
        body = json.dumps(fields, default=lambda value: b64encode(value).decode())
        with closing(HTTPConnection("127.0.0.1", self.etcd_port, timeout=30)) as connection:
            connection.request("POST", f"/v3/{call}", body)
            response = connection.getresponse()
            if response.status != 200:
                raise HTTPException(f"etcd {call}: {response.status} {response.read(500)!r}")
            return json.load(response)

    def wait_for_process(
        self, name: str, process: subprocess.Popen[bytes], is_ready: Callable[[], object]
    ) -> None:
        """Wait until `is_ready()` is true. On timeout or exit, raise with the tail of the log `name`."""
        deadline = time.monotonic() + _START_TIMEOUT
        while process.poll() is None and time.monotonic() < deadline:
            with suppress(OSError, HTTPException):
                if is_ready():
                    return
            time.sleep(0.1)
        cause = f"was not ready in {_START_TIMEOUT} s" if process.poll() is None else "exited during startup"
        tail = "\n".join(self.processes.get_log_path(name).read_text(errors="replace").splitlines()[-5:])
        raise MkgcError(
            f"the sandbox's {name} {cause}. The last lines of its log:\n{tail}\n"
            "Check that about 2 GiB of memory are free, and that any etcd and kube-apiserver "
            "on PATH or in KUBEBUILDER_ASSETS are recent."
        )

    def _write_files(self) -> None:
        (self.directory / "ca.crt").write_bytes(self.authority.certificate)
        self.authority.issue_server_certificate().write(self.directory, "tls")
        (self.directory / "tokens.csv").write_text(
            "".join(
                f"{token},{user},{user}{',system:masters' if user in SUPERUSERS else ''}\n"
                for user, token in self.tokens.items()
            )
        )
        self.write("audit-policy.yaml", POLICY)

    def _start_etcd(self, etcd: Path) -> None:
        url, peer = f"http://127.0.0.1:{self.etcd_port}", f"http://127.0.0.1:{get_free_port()}"
        process = self.processes.spawn(
            "etcd",
            etcd,
            "--data-dir=etcd",
            "--unsafe-no-fsync",
            f"--quota-backend-bytes={8 << 30}",
            f"--listen-client-urls={url}",
            f"--advertise-client-urls={url}",
            f"--listen-peer-urls={peer}",
            f"--initial-advertise-peer-urls={peer}",
            f"--initial-cluster=default={peer}",
        )
        self.wait_for_process("etcd", process, lambda: self.call_etcd("kv/range", key=b"/"))


class SandboxCluster:
    """One cluster's API server. Its methods block: in a coroutine, call them through `asyncio.to_thread`."""

    def __init__(self, sandbox: Sandbox, name: str, port: int) -> None:
        self.sandbox, self.name, self.port = sandbox, name, port
        self.url = f"https://127.0.0.1:{self.port}"
        self.api_audit_log = ApiAuditLog(sandbox.directory / f"{name}-audit.jsonl")
        # Shared by its clients, so that each knows the CRDs that another installed.
        self._resources = dict(BUILT_IN)
        self._key_range = {"key": f"/{name}/".encode(), "range_end": f"/{name}0".encode()}
        self._server: subprocess.Popen[bytes] | None = None
        self._controllers: subprocess.Popen[bytes] | None = None

    def connect(self, user: str = "admin") -> SandboxClient:
        """Create a client for `user`: `async with cluster.connect() as client`."""
        return SandboxClient(
            self.name, self.url, self.sandbox.tokens[user], self.sandbox.tls, self._resources
        )

    def build_kubeconfig(self, user: str | Object = "mkgc", *, url: str | None = None) -> Object:
        """Build a kubeconfig for a sandbox user's name or a user entry. `url` replaces the server's URL."""
        credentials = {"token": self.sandbox.tokens[user]} if isinstance(user, str) else user
        authority = b64encode(self.sandbox.authority.certificate).decode()
        cluster = {"server": url or self.url, "certificate-authority-data": authority}
        return {
            "apiVersion": "v1",
            "kind": "Config",
            "current-context": self.name,
            "clusters": [{"name": self.name, "cluster": cluster}],
            "users": [{"name": self.name, "user": credentials}],
            "contexts": [{"name": self.name, "context": {"cluster": self.name, "user": self.name}}],
        }

    def launch(self) -> subprocess.Popen[bytes]:
        """Start the API server if it is stopped, without waiting for readiness."""
        has_service_accounts = "--enable-admission-plugins=ServiceAccount" in self.sandbox.flags
        audit_flags = [
            "--audit-policy-file=audit-policy.yaml",
            f"--audit-log-path={self.api_audit_log.path}",
            "--audit-log-maxsize=100000",
        ]
        self._server = self._server or self.sandbox.processes.spawn(
            self.name,
            find_program("kube-apiserver"),
            f"--etcd-servers=http://127.0.0.1:{self.sandbox.etcd_port}",
            f"--etcd-prefix=/{self.name}",
            "--bind-address=127.0.0.1",
            "--advertise-address=127.0.0.1",
            "--endpoint-reconciler-type=none",
            f"--secure-port={self.port}",
            "--tls-cert-file=tls.crt",
            "--tls-private-key-file=tls.key",
            "--client-ca-file=ca.crt",
            "--token-auth-file=tokens.csv",
            "--authorization-mode=RBAC",
            f"--service-account-issuer=https://{self.name}.sandbox.invalid",
            "--service-account-key-file=tls.key",
            "--service-account-signing-key-file=tls.key",
            "--service-cluster-ip-range=10.96.0.0/16",
            # This plugin requires the default ServiceAccounts, which no controller here creates.
            *([] if has_service_accounts else ["--disable-admission-plugins=ServiceAccount"]),
            "--enable-admission-plugins=PodSecurity",
            # With etcd 3.4, WatchList closes every watch that has no resourceVersion.
            "--feature-gates=WatchList=false",
            *(audit_flags if self.sandbox.api_audit_log else []),
            *self.sandbox.flags,
        )
        return self._server

    def start(self) -> None:
        """Start the API server if it is stopped, and wait until it is ready."""
        self.sandbox.wait_for_process(self.name, self.launch(), self._is_ready)

    def stop(self) -> None:
        """Kill the API server. Its data and port are retained for a restart."""
        _kill_process(self._server)
        self._server = None

    def start_controllers(self, *extra_controllers: str) -> None:
        """Run the Job controller and the garbage collector, which discovers new CRDs only every 30 s."""
        kubeconfig = self.sandbox.write(f"{self.name}-controllers.yaml", self.build_kubeconfig("controllers"))
        self._controllers = self._controllers or self.sandbox.processes.spawn(
            f"{self.name}-controllers",
            find_program("kube-controller-manager"),
            f"--kubeconfig={kubeconfig}",
            f"--controllers={','.join(['job', 'garbagecollector', *extra_controllers])}",
            "--leader-elect=false",
            "--secure-port=0",
            "--kube-api-qps=500",
            "--kube-api-burst=1000",
            f"--flex-volume-plugin-dir={self.sandbox.directory}/volume-plugins",
        )

    def stop_controllers(self) -> None:
        _kill_process(self._controllers)
        self._controllers = None

    def save(self) -> dict[bytes, bytes]:
        """Return a backup of this cluster's etcd keys."""
        backup: dict[bytes, bytes] = {}
        request: dict[str, bytes | int] = {**self._key_range, "limit": _BACKUP_PAGE_SIZE}
        while True:
            page = self.sandbox.call_etcd("kv/range", **request)
            backup |= {b64decode(pair["key"]): b64decode(pair["value"]) for pair in page["kvs"]}
            if not page.get("more"):
                return backup
            # Every page is read at the first one's revision, so that the backup is consistent.
            request.setdefault("revision", int(page["header"]["revision"]))
            request["key"] = next(reversed(backup)) + b"\0"

    def restore(self, backup: dict[bytes, bytes]) -> None:
        """Restart from `backup`. Resource versions keep increasing, as with etcdutl's --bump-revision."""
        self.stop()
        self.sandbox.call_etcd("kv/deleterange", **self._key_range)
        for key, value in backup.items():
            self.sandbox.call_etcd("kv/put", key=key, value=value)
        self.start()

    def _is_ready(self) -> bool:
        sandbox = self.sandbox
        with closing(HTTPSConnection("127.0.0.1", self.port, timeout=5, context=sandbox.tls)) as connection:
            connection.request(
                "GET", "/readyz", headers={"Authorization": f"Bearer {sandbox.tokens['admin']}"}
            )
            return connection.getresponse().status == 200


def _kill_process(process: subprocess.Popen[bytes] | None) -> None:
    if process:
        process.kill()
        process.wait()

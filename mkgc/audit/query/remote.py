"""For `mkgc audit --from-cluster`: copies each replica's log to a scratch directory."""

import socket
import time
from collections.abc import Iterable
from functools import partial
from http.client import HTTPConnection, HTTPException, HTTPResponse
from pathlib import Path

import anyio
from msgspec import Struct, field

from mkgc.audit.files import FILE_NAME
from mkgc.audit.query.filters import RecordFilter
from mkgc.audit.query.reader import print_warning
from mkgc.audit.query.scratch import translate_scratch_errors
from mkgc.audit.query.sources import CHUNK_BYTES, Source
from mkgc.errors import MkgcError
from mkgc.kube.client import Client, connect
from mkgc.kube.errors import ClusterError, has_status
from mkgc.kube.kubeconfig import UserKubeconfig
from mkgc.kube.listing import Query, list_all
from mkgc.kube.meta import Metadata
from mkgc.kube.portforward import forward_port
from mkgc.kube.resource import PODS
from mkgc.kube.response import OBJECT_LIMIT, decode
from mkgc.runtime.tasks import run

LABEL_SELECTOR = "app.kubernetes.io/name=mkgc"
_POLL_INTERVAL = 2
_TIMEOUT = 30
_ROLE_HINT = "Request a binding to the audit reader Role (the chart's rbac.auditReaders)."


class _EnvVar(Struct):
    name: str
    value: str = ""


class _PodContainer(Struct):
    name: str
    env: list[_EnvVar] = []


class _ReplicaSpec(Struct):
    containers: list[_PodContainer]


class _ReplicaStatus(Struct):
    phase: str = "Pending"


class _ReplicaPod(Struct):
    metadata: Metadata
    spec: _ReplicaSpec
    status: _ReplicaStatus = field(default_factory=_ReplicaStatus)

    @property
    def environment(self) -> dict[str, str] | None:
        """The environment of the mkgc container, or None for another pod, such as a Helm test."""
        replica = next((container for container in self.spec.containers if container.name == "mkgc"), None)
        return {variable.name: variable.value for variable in replica.env} if replica else None


class ReplicaLogs:
    def __init__(
        self,
        kubeconfig: Path | None,
        context: str | None,
        as_user: str | None,
        namespace: str,
        record_filter: RecordFilter,
        scratch_directory: Path,
    ) -> None:
        self.errors: dict[str, str] = {}
        """An error message for each replica that could not be read."""
        self._credentials = UserKubeconfig(kubeconfig, context, as_user=as_user)
        self._namespace = namespace
        self._record_filter = record_filter
        self._scratch_directory = scratch_directory
        self._sources: dict[Source, None] = {}
        self._copied_at: float | None = None

    def fetch_sources(self) -> list[Source]:
        """Copy the logs. A later call copies only the appended data."""
        if self._copied_at is None or time.monotonic() > self._copied_at + _POLL_INTERVAL:
            previous_errors, self.errors = self.errors, {}
            try:
                run(self._copy_all)
            except ClusterError as error:
                if self._copied_at is None:
                    raise
                self.errors[""] = str(error)
            for name, message in sorted(self.errors.items()):
                if previous_errors.get(name) != message:
                    print_warning(message)
            self._copied_at = time.monotonic()
        return sorted(self._sources, key=lambda source: source.name)

    async def _copy_all(self) -> None:
        async with connect(self._credentials) as client:
            pods = await self._list_replicas(client)
            async with anyio.create_task_group() as group:
                for pod in pods:
                    group.start_soon(self._copy_replica, client, pod)

    async def _list_replicas(self, client: Client) -> list[_ReplicaPod]:
        try:
            listing = await list_all(
                client, Query(PODS, self._namespace, LABEL_SELECTOR), partial(decode, target_type=_ReplicaPod)
            )
        except ClusterError as error:
            hint = f" {_ROLE_HINT}" if has_status(error, 403) else ""
            raise ClusterError(
                f'cannot list the pods in namespace "{self._namespace}": {error}.{hint}'
            ) from None
        pods = [pod for pod in listing.items if pod.environment is not None]
        if not pods:
            raise ClusterError(
                f'namespace "{self._namespace}" has no mkgc pod with the label {LABEL_SELECTOR}. '
                "Pass --mkgc-namespace, and check that --context names the manager."
            )
        return pods

    async def _copy_replica(self, client: Client, pod: _ReplicaPod) -> None:
        name, port = pod.metadata.name, (pod.environment or {}).get("MKGC_AUDIT_PORT", "")
        try:
            if pod.status.phase != "Running":
                raise MkgcError(f"it is {pod.status.phase}. Retry once it is Running.")
            if not port.isdecimal():
                raise MkgcError(
                    "it serves no log, because MKGC_AUDIT_PORT is not set. Use `kubectl logs` instead."
                )
            await forward_port(
                client, self._namespace, name, int(port), partial(self._download, pod.metadata)
            )
        except MkgcError as error:
            hint = f". {_ROLE_HINT}" if has_status(error, 403) else ""
            self.errors[name] = f"The log of replica {name} could not be read: {error}{hint}"

    def _select_files(self, names: Iterable[str]) -> list[str]:
        files = [match for name in sorted(names) if (match := FILE_NAME.fullmatch(name))]
        # Always the newest: otherwise a period without records would look like an empty log.
        return [
            file[0] for file in files if file is files[-1] or self._record_filter.may_match_day(file["day"])
        ]

    def _download(self, pod: Metadata, connection: socket.socket) -> None:
        connection.settimeout(_TIMEOUT)
        http = HTTPConnection("localhost")
        http.sock, http.auto_open = connection, 0
        try:
            sizes = decode(_send_get(http, "/audit", {}).read(OBJECT_LIMIT), dict[str, int])
            for name in self._select_files(sizes):
                path = self._scratch_directory / f"{hash(pod.name):x}" / name
                copied_size = path.stat().st_size if path.exists() else 0
                if copied_size < sizes[name]:
                    response = _send_get(
                        http, f"/audit/{name}", {"Range": f"bytes={copied_size}-{sizes[name] - 1}"}
                    )
                    if response.status == 404:  # Retention has just removed it.
                        response.read()
                        continue
                    while chunk := response.read1(CHUNK_BYTES):
                        with translate_scratch_errors():
                            path.parent.mkdir(exist_ok=True)
                            with path.open("ab") as copy:
                                copy.write(chunk)
                        self._sources[Source(f"{pod.name}/{name}", path)] = None
                    if response.length:
                        raise ConnectionResetError
                    response.close()
        except (HTTPException, OSError) as error:
            raise ClusterError(
                f"the port-forward was interrupted ({type(error).__name__}). Try again."
            ) from None


def _send_get(http: HTTPConnection, path: str, headers: dict[str, str]) -> HTTPResponse:
    http.request("GET", path, headers=headers)
    response = http.getresponse()
    if response.status not in ((206, 404) if headers else (200,)):
        raise ClusterError(f"it returned HTTP {response.status} for {path}. Check that it has --audit-log.")
    return response

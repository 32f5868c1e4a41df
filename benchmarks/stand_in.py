"""One HTTPS server that stands in for every API server of a fleet too large for the machine.

It renders lists from a template, and serves watches, discovery, the Lease, live reads and deletions. It
validates nothing, and ignores selectors and preconditions.
"""

import asyncio
import json
import ssl
import tempfile
import time
from base64 import b64encode
from collections import Counter, defaultdict
from collections.abc import AsyncIterator, Iterable, Sequence
from contextlib import asynccontextmanager, suppress
from pathlib import Path

from aiohttp import web

from benchmarks.objects import JOB, NUMBER, ORIGIN, TIMESTAMP, Instance, encode_object
from mkgc.sandbox.client import BUILT_IN, Object
from mkgc.sandbox.crds import KUEUE
from mkgc.sandbox.jobs import MULTIKUEUE, SandboxJobKind
from mkgc.sandbox.pki import Authority
from mkgc.sandbox.processes import get_free_port
from mkgc.sandbox.workloads import CHECK
from tests.support.waiting import wait_until

MANAGER = "manager"
BOOKMARK_INTERVAL = 60

_BOOKMARK = b'{"type":"BOOKMARK","object":{"metadata":{"resourceVersion":"1"}}}\n'
_EXPIRED = b'{"type":"ERROR","object":{"kind":"Status","code":410}}\n'
_KUEUE_KINDS = [
    SandboxJobKind(f"{KUEUE}/v1beta2", kind, f"{kind.lower()}s")
    for kind in ("Workload", "AdmissionCheck", "MultiKueueCluster", "MultiKueueConfig")
]
_FIXED_RESPONSES = {
    "version": {},
    "events": {},
    "selfsubjectreviews": {"status": {"userInfo": {"username": "mkgc"}}},
    "kueue-manager-config": {"data": {"controller_manager_config.yaml": f"multiKueue: {{origin: {ORIGIN}}}"}},
}


def encode_template(template: Object, revision: int = 0) -> bytes:
    """Each `revision` (0 to 59) has other timestamps and another resourceVersion."""
    metadata = template["metadata"] | {"resourceVersion": f"{revision + 1}{NUMBER}"}
    return encode_object(template | {"metadata": metadata}, f"{TIMESTAMP[:-3]}{revision:02}Z")


def build_event(event_type: str, body: bytes) -> bytes:
    return b'{"type":"%s","object":%s}\n' % (event_type.encode(), body)


def frame_chunks(lines: Iterable[bytes]) -> bytes:
    """Frame each line as one HTTP chunk, as an API server does."""
    return b"".join(b"%x\r\n%s\r\n" % (len(line), line) for line in lines)


class StandIn:
    def __init__(self, directory: Path, worker_count: int, job_kinds: Iterable[SandboxJobKind]) -> None:
        self.port, self.authority = get_free_port(), Authority()
        self.worker_names = [f"worker{index + 1}" for index in range(worker_count)]
        self.kubeconfig = directory / "kubeconfig"
        self.kubeconfig.write_text(self._build_kubeconfig(MANAGER))
        self.revisions: Counter[str] = Counter()
        """By cluster: the revision of the objects in its next lists."""
        self.watches: dict[tuple[str, str], asyncio.Queue[bytes]] = {}
        """By cluster and plural. The queued bytes are sent unchanged, so they need `frame_chunks`."""
        self.request_count = 0
        self.lease_renewal_times: list[float] = []
        self._lease: Object | None = None
        self._instances: dict[str, list[Instance]] = defaultdict(list)
        self._rejections: dict[int, tuple[Instance, asyncio.Event]] = {}
        self._templates: dict[tuple[bool, str, int], bytes] = {}
        self._rejected_template = encode_template(JOB.rejected, 59)
        self._resources = defaultdict(list)
        for kind in (*_KUEUE_KINDS, *(kind for kind in job_kinds if kind.kind not in BUILT_IN)):
            self._resources[kind.api_version].append({"name": kind.plural, "kind": kind.kind})

    def add_jobs(self, instances: Sequence[Instance]) -> None:
        """No watch reports them, so call this before mkgc starts."""
        self._instances[MANAGER] += instances
        for instance in instances:
            self._instances[instance.worker].append(instance)

    def expire_watches(self, clusters: Sequence[str]) -> None:
        """End the Workload and Job watches of `clusters` with 410 Gone, which forces a relist."""
        for key in [key for key in self.watches if key[0] in clusters and key[1] in ("workloads", "jobs")]:
            self.watches.pop(key).put_nowait(frame_chunks([_EXPIRED]))

    async def reject_job(self, instance: Instance) -> asyncio.Event:
        """Return an event that is set when the mirror Job of `instance` is deleted."""
        watch, deleted = await self.wait_for_workload_watch(), asyncio.Event()
        self._rejections[instance.number] = (instance, deleted)
        event = build_event("MODIFIED", instance.render(self._rejected_template))
        watch.put_nowait(frame_chunks([event]))
        return deleted

    async def wait_for_workload_watch(self) -> asyncio.Queue[bytes]:
        """Return the queue of the manager's Workload watch."""
        return await wait_until(lambda: self.watches.get((MANAGER, "workloads")), timeout=120, step=0.01)

    async def handle_request(self, request: web.BaseRequest) -> web.StreamResponse:
        self.request_count += 1
        cluster, *segments = request.path.strip("/").split("/")
        *_, parent, name = ("", *segments)
        if name in _FIXED_RESPONSES:
            return web.json_response(_FIXED_RESPONSES[name])
        if segments[0] == "apis" and len(segments) <= 3:
            return self._handle_discovery(request, "/".join(segments[1:]))
        if "watch" in request.query:
            return await self._handle_watch(request, cluster, name)
        if "limit" in request.query:
            return self._handle_list(request, cluster, name)
        if "leases" in segments:
            return await self._handle_lease(request)
        if parent == "secrets":
            data = {"kubeconfig": b64encode(self._build_kubeconfig(name).encode()).decode()}
            return web.json_response({"metadata": {"name": name, "uid": name}, "data": data})
        return await self._handle_rejected_object(request, parent, name)

    def _handle_discovery(self, request: web.BaseRequest, api_version: str) -> web.Response:
        if api_version:
            return web.json_response({"resources": self._resources[api_version]})
        if "APIGroupDiscoveryList" in request.headers.get("Accept", ""):
            return web.Response(status=304 if request.if_none_match else 200, headers={"ETag": '"1"'})
        versions = defaultdict(list)
        for group, version in (name.split("/") for name in self._resources):
            versions[group].append({"version": version})
        return web.json_response({"groups": [{"name": g, "versions": v} for g, v in versions.items()]})

    def _handle_list(self, request: web.BaseRequest, cluster: str, plural: str) -> web.Response:
        metadata = {"resourceVersion": "1"}
        if plural == "workloads" or (plural == "jobs" and cluster != MANAGER):
            start = int(request.query.get("continue", 0))
            end, instances = start + int(request.query["limit"]), self._instances[cluster]
            template = self._get_template(cluster, plural)
            items = [
                instance.render(template)
                for instance in instances[start:end]
                if instance.number not in self._rejections
                or not self._rejections[instance.number][1].is_set()
            ]
            metadata["continue"] = str(end) if end < len(instances) else ""
        else:
            items = list(map(encode_object, self._list_configuration(plural)))
        body = b'{"items":[%s],"metadata":%s}' % (b",".join(items), json.dumps(metadata).encode())
        return web.Response(body=body)

    def _get_template(self, cluster: str, plural: str) -> bytes:
        key = (cluster == MANAGER, plural, self.revisions[cluster])
        if key not in self._templates:
            mirror = (
                JOB.mirror_workload if plural == "workloads" else {"metadata": JOB.mirror_job["metadata"]}
            )
            self._templates[key] = encode_template(JOB.workload if cluster == MANAGER else mirror, key[2])
        return self._templates[key]

    def _list_configuration(self, plural: str) -> list[Object]:
        specs = {
            "admissionchecks": {CHECK: {"controllerName": MULTIKUEUE}},
            "multikueueconfigs": {"fleet": {"clusters": self.worker_names}},
            "multikueueclusters": {
                name: {"clusterSource": {"kubeConfig": {"locationType": "Secret", "location": name}}}
                for name in self.worker_names
            },
        }.get(plural, {})
        return [{"metadata": {"name": name, "uid": name}, "spec": spec} for name, spec in specs.items()]

    async def _handle_watch(self, request: web.BaseRequest, cluster: str, plural: str) -> web.StreamResponse:
        response = web.StreamResponse()
        await response.prepare(request)
        queue = self.watches[cluster, plural] = asyncio.Queue()
        deadline = time.monotonic() + int(request.query.get("timeoutSeconds", 1800))
        try:
            while not queue.empty() or time.monotonic() < deadline:
                chunks = frame_chunks([_BOOKMARK])
                with suppress(TimeoutError):
                    async with asyncio.timeout(min(deadline - time.monotonic(), BOOKMARK_INTERVAL)):
                        chunks = await queue.get()
                request.transport.write(chunks)
                await request.writer.drain()
        finally:
            if self.watches.get((cluster, plural)) is queue:
                del self.watches[cluster, plural]
        return response

    async def _handle_lease(self, request: web.BaseRequest) -> web.Response:
        if request.method != "GET":
            self._lease = await request.json()
            self.lease_renewal_times.append(time.monotonic())
        if self._lease:
            return web.json_response(self._lease)
        details = {"name": request.url.name, "group": "coordination.k8s.io", "kind": "leases"}
        status = {"kind": "Status", "code": 404, "reason": "NotFound", "details": details}
        return web.json_response(status, status=404)

    async def _handle_rejected_object(self, request: web.BaseRequest, plural: str, name: str) -> web.Response:
        instance, deleted = self._rejections[int(name.split("-model-")[1][: len(NUMBER)])]
        if request.method == "GET":
            return web.Response(body=instance.render(self._rejected_template))
        uid = (await request.json())["preconditions"]["uid"]
        if watch := self.watches.get((instance.worker, plural)):
            body = instance.render(self._get_template(instance.worker, plural))
            watch.put_nowait(frame_chunks([build_event("DELETED", body)]))
        if plural == "jobs":
            deleted.set()
        return web.json_response({"kind": "Status", "details": {"uid": uid}})

    def _build_kubeconfig(self, name: str) -> str:
        cluster = {
            "server": f"https://127.0.0.1:{self.port}/{name}",
            "certificate-authority-data": b64encode(self.authority.certificate).decode(),
        }
        return json.dumps(
            {
                "current-context": name,
                "clusters": [{"name": name, "cluster": cluster}],
                "users": [{"name": name, "user": {"token": "unchecked"}}],
                "contexts": [{"name": name, "context": {"cluster": name, "user": name}}],
            }
        )


@asynccontextmanager
async def start_stand_in(
    worker_count: int, job_kinds: Iterable[SandboxJobKind] = ()
) -> AsyncIterator[StandIn]:
    """Every cluster serves Kueue's kinds, the built-in job kinds and `job_kinds`."""
    with tempfile.TemporaryDirectory() as directory:
        stand_in = StandIn(Path(directory), worker_count, job_kinds)
        tls = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
        tls.load_cert_chain(*stand_in.authority.issue_server_certificate().write(Path(directory), "tls"))
        server = web.Server(stand_in.handle_request, handler_cancellation=True)
        runner = web.ServerRunner(server)
        await runner.setup()
        try:
            await web.TCPSite(runner, "127.0.0.1", stand_in.port, ssl_context=tls, backlog=4096).start()
            yield stand_in
        finally:
            await runner.cleanup()

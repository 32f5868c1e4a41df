"""Real API servers, populated through etcd: creating 10,000 objects through the API would take minutes."""

import asyncio
import json
from base64 import b64decode, b64encode
from collections.abc import AsyncIterator, Callable, Sequence
from contextlib import asynccontextmanager, suppress
from functools import partial
from itertools import batched
from pathlib import Path

import aiohttp

from benchmarks.objects import NAMESPACE, TIMESTAMP, Instance, JobTemplate, encode_object
from mkgc.sandbox import workloads
from mkgc.sandbox.client import BUILT_IN, ApiError, Object, SandboxClient
from mkgc.sandbox.fake_kueue import FakeKueue, open_fake_kueue
from mkgc.sandbox.servers import Sandbox
from tests.support.waiting import wait_until

# etcd limits a transaction to 128 operations and 1.5 MiB.
MAX_BATCH_SIZE, MAX_BATCH_BYTES = 128, 2**20
WRITE_CONCURRENCY = 64


class Fleet:
    """No controller runs, so a Job has no pods."""

    def __init__(self, kueue: FakeKueue, etcd: aiohttp.ClientSession) -> None:
        self.kueue, self.sandbox = kueue, kueue.sandbox
        self.manager, self.workers = kueue.manager, kueue.workers
        self.kubeconfig: Path = self.sandbox.write("kubeconfig", self.sandbox.build_kubeconfig())
        self.mirror_workload_versions: dict[Instance, str] = {}
        self._etcd = etcd
        self._latest_revisions: dict[tuple[SandboxClient, str], str] = {}
        self._protobuf_templates: dict[str, bytes] = {}

    async def add_jobs(self, job: JobTemplate, instances: Sequence[Instance]) -> None:
        """Return when the API servers' caches have the objects."""
        namespaces = {instance.namespace for instance in instances}
        missing = namespaces - set(await self.manager.list_names("Namespace"))
        await asyncio.gather(*map(self.manager.create_namespace, missing))
        await self.put_in_batches(self.manager, job.workload, instances)
        for name, worker in self.workers.items():
            assigned = [instance for instance in instances if instance.worker == name]
            self.mirror_workload_versions |= await self.put_in_batches(worker, job.mirror_workload, assigned)
            await self.put_in_batches(worker, job.mirror_job, assigned)
        await self.wait_for_caches()

    async def put_in_batches(
        self, cluster: SandboxClient, template: Object, instances: Sequence[Instance]
    ) -> dict[Instance, str]:
        """Return each object's resourceVersion. A batch shares one, so mkgc must not be watching."""
        requests = await self._build_put_requests(cluster, template, instances)
        batch_size = min(MAX_BATCH_SIZE, MAX_BATCH_BYTES // max(map(len, requests.values()), default=1))
        versions = {}
        for batch in batched(instances, batch_size, strict=False):
            operations = b",".join(b'{"request_put":%s}' % requests[instance] for instance in batch)
            revision = (await self._call_etcd("kv/txn", b'{"success":[%s]}' % operations))["header"][
                "revision"
            ]
            self._latest_revisions[cluster, template["kind"]] = revision
            versions |= dict.fromkeys(batch, revision)
        return versions

    async def put_individually(
        self,
        cluster: SandboxClient,
        template: Object,
        instances: Sequence[Instance],
        on_stored: Callable[[Instance], None],
    ) -> None:
        """Give each object its own resourceVersion, as Kubernetes does."""
        remaining = iter((await self._build_put_requests(cluster, template, instances)).items())

        async def send_requests() -> None:
            for instance, request in remaining:
                await self._call_etcd("kv/put", request)
                on_stored(instance)

        await asyncio.gather(*(send_requests() for _ in range(WRITE_CONCURRENCY)))

    async def clear(self) -> None:
        """Delete every object of the kinds that were put."""
        for cluster, kind in self._latest_revisions:
            response = await self._call_etcd("kv/deleterange", json.dumps(_build_key_range(cluster, kind)))
            if response.get("deleted"):
                self._latest_revisions[cluster, kind] = response["header"]["revision"]
        await self.wait_for_caches()

    async def count_mirrors(self, *kinds: str) -> int:
        ranges = [_build_key_range(worker, kind) for worker in self.workers.values() for kind in kinds]
        responses = [await self._call_etcd("kv/range", json.dumps(r | {"count_only": True})) for r in ranges]
        return sum(int(response.get("count", 0)) for response in responses)

    @asynccontextmanager
    async def watch_deletions(self, kind: str) -> AsyncIterator[asyncio.Queue[None]]:
        """Yield a queue with an item for each deletion on any worker. It watches etcd, not an API server."""
        deletions: asyncio.Queue[None] = asyncio.Queue()

        async def read_events(response: aiohttp.ClientResponse) -> None:
            async for line in response.content:
                for _ in range(line.count(b'"DELETE"')):
                    deletions.put_nowait(None)

        responses = []
        for worker in self.workers.values():
            request = {"create_request": _build_key_range(worker, kind) | {"filters": ["NOPUT"]}}
            responses.append(await self._etcd.post("/v3/watch", json=request))
            await responses[-1].content.readline()
        tasks = [asyncio.create_task(read_events(response)) for response in responses]
        try:
            yield deletions
        finally:
            for task, response in zip(tasks, responses, strict=True):
                task.cancel()
                response.close()

    async def wait_for_caches(self) -> None:
        async def has_revision(cluster: SandboxClient, kind: str, revision: str) -> bool:
            # The API server returns 504 if its cache does not reach `revision` within 3 s.
            with suppress(ApiError):
                await cluster.request("GET", cluster.path(kind, "", NAMESPACE), resourceVersion=revision)
                return True
            return False

        for (cluster, kind), revision in self._latest_revisions.items():
            await wait_until(partial(has_revision, cluster, kind, revision), timeout=120)

    async def _build_put_requests(
        self, cluster: SandboxClient, template: Object, instances: Sequence[Instance]
    ) -> dict[Instance, bytes]:
        key, value = _build_key(cluster, template), await self._serialise(cluster, template)
        return {
            instance: b'{"key":"%s","value":"%s"}'
            % (b64encode(instance.render(key)), b64encode(instance.render(value)))
            for instance in instances
        }

    async def _serialise(self, cluster: SandboxClient, template: Object) -> bytes:
        """A built-in kind is stored as protobuf, which is obtained by creating one object through the API."""
        kind = template["kind"]
        if kind not in BUILT_IN:
            # Guard rollback holds mirrors that are newer than the manager Workload's conditions.
            return encode_object(
                template, workloads.format_timestamp() if cluster is self.manager else TIMESTAMP
            )
        if kind not in self._protobuf_templates:
            fields = {k: v for k, v in template["metadata"].items() if k not in ("uid", "managedFields")}
            created = await self.manager.create(template | {"metadata": fields})
            request = {"key": b64encode(_build_key(self.manager, template)).decode(), "prev_kv": True}
            [stored] = (await self._call_etcd("kv/deleterange", json.dumps(request)))["prev_kvs"]
            uids = (obj["metadata"]["uid"].encode() for obj in (created, template))
            self._protobuf_templates[kind] = b64decode(stored["value"]).replace(*uids)
        return self._protobuf_templates[kind]

    async def _call_etcd(self, method: str, body: bytes | str) -> Object:
        async with self._etcd.post(f"/v3/{method}", data=body) as response:
            return await response.json()


@asynccontextmanager
async def start_fleet(worker_count: int) -> AsyncIterator[Fleet]:
    with Sandbox(worker_count, api_audit_log=False) as sandbox:
        etcd = aiohttp.ClientSession(
            f"http://127.0.0.1:{sandbox.etcd_port}",
            raise_for_status=True,
            read_bufsize=2**22,
            timeout=aiohttp.ClientTimeout(),
        )
        async with etcd, open_fake_kueue(sandbox, namespace=NAMESPACE) as kueue:
            await kueue.install()
            await kueue.configure()
            yield Fleet(kueue, etcd)


def _get_key_prefix(cluster: SandboxClient, kind: str) -> str:
    api_version, plural = cluster.resources[kind]
    group = "" if kind in BUILT_IN else api_version.partition("/")[0] + "/"
    return f"/{cluster.name}/{group}{plural}"


def _build_key(cluster: SandboxClient, obj: Object) -> bytes:
    return f"{_get_key_prefix(cluster, obj['kind'])}/{NAMESPACE}/{obj['metadata']['name']}".encode()


def _build_key_range(cluster: SandboxClient, kind: str) -> Object:
    prefix = _get_key_prefix(cluster, kind)
    start, end = (b64encode(f"{prefix}{suffix}".encode()).decode() for suffix in "/0")
    return {"key": start, "range_end": end}

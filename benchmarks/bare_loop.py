"""The reference for lists and deletions: mkgc's requests, sent by aiohttp alone.

It is given the rejected jobs. It watches, evaluates and records nothing, and decodes only continue tokens.
"""

import asyncio
import json
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager

import aiohttp
import msgspec

from benchmarks.fleet import Fleet
from benchmarks.objects import JOB, ORIGIN, Instance
from mkgc.kube.client import JSON, METADATA, METADATA_LIST
from mkgc.kube.listing import MAX_PAGE_SIZE
from mkgc.sandbox import jobs
from mkgc.sandbox.client import Object, SandboxClient


class _Page(msgspec.Struct):
    metadata: dict[str, str | int]


class BareLoop:
    def __init__(self, fleet: Fleet, session: aiohttp.ClientSession) -> None:
        self._fleet, self._session = fleet, session
        self._server_urls = {cluster.name: cluster.url for cluster in fleet.sandbox.clusters}

    async def open_connections(self) -> None:
        """A daemon has an idle connection to each cluster too."""
        for cluster in self._fleet.kueue.clients:
            await self._send_request(cluster, "GET", "/version")

    async def list_fleet(self) -> None:
        """List the manager's Workloads and each worker's mirror Workloads and Jobs, concurrently."""
        selector = f"{jobs.ORIGIN}={ORIGIN}"
        async with asyncio.TaskGroup() as group:
            group.create_task(self._list_pages(self._fleet.manager, "Workload", JSON, ""))
            for worker in self._fleet.workers.values():
                group.create_task(self._list_pages(worker, "Workload", JSON, selector))
                group.create_task(self._list_pages(worker, "Job", METADATA_LIST, selector))

    @asynccontextmanager
    async def run_deletions(self, concurrency: int) -> AsyncIterator[Callable[[Instance], None]]:
        """Yield the function that queues a rejected job. On exit, wait until the queue is empty."""
        queue: asyncio.Queue[Instance] = asyncio.Queue()

        async def consume_queue() -> None:
            while True:
                await self._delete_mirrors(await queue.get())
                queue.task_done()

        async with asyncio.TaskGroup() as group:
            consumers = [group.create_task(consume_queue()) for _ in range(concurrency)]
            yield queue.put_nowait
            await queue.join()
            for consumer in consumers:
                consumer.cancel()

    async def _delete_mirrors(self, instance: Instance) -> None:
        def get_path(cluster: SandboxClient, template: Object) -> str:
            return cluster.path(template["kind"], instance.get_name(template), instance.namespace)

        manager, worker = self._fleet.manager, self._fleet.workers[instance.worker]
        await self._send_request(manager, "GET", get_path(manager, JOB.workload))
        version = {"resourceVersion": self._fleet.mirror_workload_versions[instance]}
        for mirror, preconditions in ((JOB.mirror_workload, version), (JOB.mirror_job, {})):
            uid = instance.render(mirror["metadata"]["uid"].encode()).decode()
            options = {"preconditions": {"uid": uid} | preconditions, "propagationPolicy": "Background"}
            await self._send_request(
                worker, "DELETE", get_path(worker, mirror), METADATA, data=json.dumps(options)
            )

    async def _list_pages(self, cluster: SandboxClient, kind: str, accept: str, selector: str) -> None:
        query = {"limit": MAX_PAGE_SIZE, "labelSelector": selector, "continue": ""}
        while True:
            body = await self._send_request(cluster, "GET", cluster.path(kind), accept, params=query)
            query["continue"] = msgspec.json.decode(body, type=_Page).metadata.get("continue")
            if not query["continue"]:
                return

    async def _send_request(
        self, cluster: SandboxClient, method: str, path: str, accept: str = JSON, **options: object
    ) -> bytes:
        url = self._server_urls[cluster.name] + path
        async with self._session.request(method, url, headers={"Accept": accept}, **options) as response:
            return await response.read()


@asynccontextmanager
async def open_bare_loop(fleet: Fleet) -> AsyncIterator[BareLoop]:
    async with aiohttp.ClientSession(
        headers={"Authorization": f"Bearer {fleet.sandbox.tokens['mkgc']}", "Content-Type": JSON},
        connector=aiohttp.TCPConnector(ssl=fleet.sandbox.tls, limit=0),
        raise_for_status=True,
    ) as session:
        bare_loop = BareLoop(fleet, session)
        await bare_loop.open_connections()
        yield bare_loop

"""Looks for a job on the registered workers that --cluster leaves out, before its quota is released."""

import anyio
import structlog

from mkgc.cache.clusters import ClusterSet
from mkgc.controllers.mirror_requests import find_mirror_job
from mkgc.errors import MkgcError
from mkgc.kube.client import Client
from mkgc.kube.resource import Resource
from mkgc.kueue.credentials import WorkerConfigProvider
from mkgc.kueue.registry import Registration
from mkgc.model import Workload
from mkgc.settings import Settings

log = structlog.get_logger()

READ_TIMEOUT = 2.0


class OtherShards:
    """As without shards, an unreadable worker blocks a release only if the job is known to be there."""

    def __init__(self, settings: Settings, clusters: ClusterSet) -> None:
        self._settings = settings
        self._clusters = clusters
        self._clients: dict[Registration, Client] = {}

    async def find_job(self, resource: Resource, workload: Workload) -> list[str]:
        """Return the names of those workers that have the Workload's job."""
        registrations = self._clusters.manager.registrations or {}
        found: list[str] = []

        async def read_worker(registration: Registration) -> None:
            assert self._clusters.manager.config
            origin = self._clusters.manager.config.origin
            try:
                with anyio.fail_after(READ_TIMEOUT):
                    client = await self._get_client(registration)
                    if await find_mirror_job(client, registration.name, resource, workload, origin):
                        found.append(registration.name)
            except (MkgcError, TimeoutError) as error:
                log.debug("cannot read another shard's worker", cluster=registration.name, error=str(error))
                if failed_client := self._clients.pop(registration, None):
                    await failed_client.close()

        if others := [r for name, r in registrations.items() if name not in self._clusters.workers]:
            async with anyio.create_task_group() as group:
                for registration in others:
                    group.start_soon(read_worker, registration)
        return sorted(found)

    async def close(self) -> None:
        while self._clients:
            await self._clients.popitem()[1].close()

    async def _get_client(self, registration: Registration) -> Client:
        if registration not in self._clients:
            provider = WorkerConfigProvider(registration, self._settings, self._clusters.manager)
            config = await provider.load()
            # Another release may have connected during the load.
            if registration not in self._clients:
                self._clients[registration] = Client(provider, config, qps=self._settings.qps)
        return self._clients[registration]

"""Reads and watches the ClusterProfiles that MultiKueueClusters reference."""

from collections.abc import Sequence
from functools import lru_cache, partial

import anyio
from msgspec import Struct, field
from msgspec.structs import replace

from mkgc.errors import MkgcError, SettingsError
from mkgc.kube.client import Client
from mkgc.kube.discovery import discover
from mkgc.kube.endpoint import ClusterEntry, Endpoint, UserEntry
from mkgc.kube.errors import has_status
from mkgc.kube.listing import Query
from mkgc.kube.meta import Metadata, decode_metadata
from mkgc.kube.reflector import Reflector
from mkgc.kube.response import decode
from mkgc.kueue.access_providers import AccessProvider
from mkgc.kueue.config import ObjectNotFoundError, read_kueue_object
from mkgc.runtime.tasks import run_with_restart

CLUSTER_PROFILE = ("multicluster.x-k8s.io", "ClusterProfile")


class _ProfileAccess(Struct):
    name: str
    cluster: ClusterEntry = field(default_factory=ClusterEntry)


class _ProfileStatus(Struct, rename="camel"):
    access_providers: list[_ProfileAccess] = []
    credential_providers: list[_ProfileAccess] = []
    """Only in v1alpha1, where `accessProviders` takes precedence."""


class _ProfileObject(Struct):
    metadata: Metadata
    status: _ProfileStatus = field(default_factory=_ProfileStatus)


class _ProfileWatcher:
    """Tracks the resourceVersion of each ClusterProfile in one namespace, until `client` is closed."""

    convert = staticmethod(decode_metadata)

    def __init__(self, client: Client, query: Query) -> None:
        self.versions: dict[str, str] = {}
        self.is_stopped = False
        self._scope = anyio.CancelScope()
        client.start_task(partial(self._run, Reflector(client, query, self)))

    async def _run(self, reflector: Reflector[Metadata]) -> None:
        try:
            with self._scope:
                await run_with_restart(partial(reflector.run, watch=True))
        finally:
            self.is_stopped = True

    def replace(self, items: list[Metadata], requested_at: float) -> None:
        self.versions = {item.name: item.resource_version for item in items}

    def put(self, item: Metadata) -> None:
        self.versions[item.name] = item.resource_version

    def remove(self, item: Metadata) -> None:
        self.versions.pop(item.name, None)

    def fail(self, error: MkgcError) -> None:
        if has_status(error, 404):
            # This API version is no longer served. The next read discovers the new one and watches it.
            self._scope.cancel()
            _get_watcher.cache_clear()

    def interrupt(self) -> None:
        pass


_get_watcher = lru_cache(maxsize=1)(_ProfileWatcher)
"""All workers share one watch."""


class ClusterProfile:
    def __init__(self, profile: _ProfileObject, watcher: _ProfileWatcher) -> None:
        self._profile = profile
        self._watcher = watcher
        self._watched_version = watcher.versions.get(profile.metadata.name)

    def is_stale(self) -> bool:
        """Whether the watch has stopped, or has reported a change or a deletion since this copy was read."""
        metadata = self._profile.metadata
        version = self._watcher.versions.get(metadata.name)
        if version == metadata.resource_version:
            self._watched_version = version
        return self._watcher.is_stopped or version != self._watched_version

    def build_endpoint(self, providers: Sequence[AccessProvider]) -> Endpoint:
        """Use the first of `providers` that the profile offers, as cluster-inventory-api does."""
        metadata, status = self._profile.metadata, self._profile.status
        description = f"ClusterProfile {metadata.namespace}/{metadata.name}"
        clusters = {
            entry.name: entry.cluster for entry in status.credential_providers + status.access_providers
        }
        for provider in providers:
            if cluster := clusters.get(provider.name):
                user = UserEntry(exec=provider.build_exec_config(cluster, description))
                # v1alpha1 has a field for a CA path, but a profile must not make mkgc open a file.
                cluster = replace(cluster, certificate_authority=None)
                return Endpoint(cluster, user, f'provider "{provider.name}" of {description}')
        if not clusters:
            raise SettingsError(f"{description} has no status.accessProviders. Check its cluster manager.")
        raise SettingsError(
            f"--clusterprofile-provider-file has no provider of {description}: {', '.join(clusters)}."
        )


async def read_cluster_profile(manager: Client, namespaces: tuple[str, ...], name: str) -> ClusterProfile:
    resource = (await discover(manager, [CLUSTER_PROFILE])).get(CLUSTER_PROFILE)
    if resource is None:
        raise ObjectNotFoundError(
            f"ClusterProfile {name} does not exist: the manager does not serve its API."
        )
    namespace, body = await read_kueue_object(manager, resource, namespaces, name)
    watcher = _get_watcher(manager, Query(resource, namespace, metadata_only=True))
    return ClusterProfile(decode(body, _ProfileObject), watcher)

"""API discovery: which kinds a cluster serves, and in which version."""

import base64
import hashlib
from collections.abc import Collection
from weakref import WeakKeyDictionary

from msgspec import Struct

from mkgc.kube.client import Client
from mkgc.kube.errors import ClusterError, has_status
from mkgc.kube.resource import JOBS, PODS, STATEFUL_SETS, Resource
from mkgc.kube.response import decode

type GroupKind = tuple[str, str]

AGGREGATED_DISCOVERY = "application/json;g=apidiscovery.k8s.io;v=v2;as=APIGroupDiscoveryList"
BUILT_IN = {resource.group_kind: resource for resource in (JOBS, PODS, STATEFUL_SETS)}


class _GroupVersion(Struct):
    version: str


class _APIGroup(Struct):
    name: str
    versions: list[_GroupVersion]


class _APIGroupList(Struct):
    groups: list[_APIGroup]


class _APIResource(Struct, rename="camel"):
    name: str
    kind: str
    storage_version_hash: str = ""
    verbs: list[str] | None = None


class _APIResourceList(Struct):
    resources: list[_APIResource]


class _DiscoveryResult(Struct):
    kinds: set[GroupKind]
    resources: dict[GroupKind, Resource]
    multi_version_kinds: set[GroupKind] = set()
    etag: str = ""
    """Of the aggregated discovery document, requested before `resources`."""
    is_etag_stable: bool = False
    """Whether the previous result had the same ETag, so that no API server was still catching up."""


_last_results: WeakKeyDictionary[Client, _DiscoveryResult] = WeakKeyDictionary()


async def discover(client: Client, kinds: Collection[GroupKind]) -> dict[GroupKind, Resource]:
    """The served subset of `kinds`, each in its storage version, which needs no conversion webhook.

    Discovery takes a request per API group, and repeating it dominates an idle fleet's CPU time. A result
    that spans several groups is therefore reused while the aggregated discovery document is unchanged.
    """
    if len({group for group, _ in kinds}) == 1:
        return (await _fetch_resources(client, set(kinds))).resources
    last = _last_results.get(client)
    etag = await client.get_etag("/apis", AGGREGATED_DISCOVERY, last.etag) if last else ""
    is_unchanged = bool(etag) and last is not None and (last.etag, last.kinds) == (etag, set(kinds))
    if not (last and is_unchanged and last.is_etag_stable and await _has_same_storage_versions(client, last)):
        last = _last_results[client] = await _fetch_resources(client, set(kinds))
        last.etag, last.is_etag_stable = etag, is_unchanged
    return dict(last.resources)


async def _fetch_resources(client: Client, kinds: set[GroupKind]) -> _DiscoveryResult:
    result = _DiscoveryResult(kinds, {kind: BUILT_IN[kind] for kind in kinds if kind in BUILT_IN})
    custom_kinds = kinds - BUILT_IN.keys()
    for group in decode(await client.get("/apis"), _APIGroupList).groups:
        if not any(name == group.name for name, _ in custom_kinds):
            continue
        for version in (v.version for v in group.versions):
            for entry in await _list_resources(client, group.name, version):
                kind = (group.name, entry.kind)
                if kind in custom_kinds and "/" not in entry.name:
                    resource = Resource(group.name, version, entry.name, entry.kind)
                    if kind in result.resources:
                        result.multi_version_kinds.add(kind)
                    is_stored = entry.storage_version_hash == _compute_storage_version_hash(resource)
                    if is_stored or kind not in result.resources:
                        result.resources[kind] = resource
    return result


async def _has_same_storage_versions(client: Client, result: _DiscoveryResult) -> bool:
    """The aggregated document does not cover storage versions."""
    resources = [result.resources[kind] for kind in result.multi_version_kinds]
    hashes: set[str] = set()
    for group, version in {(resource.group, resource.version) for resource in resources}:
        hashes |= {entry.storage_version_hash for entry in await _list_resources(client, group, version)}
    return hashes.issuperset(map(_compute_storage_version_hash, resources))


async def is_served(client: Client, resource: Resource) -> bool:
    return any(
        e.name == resource.plural for e in await _list_resources(client, resource.group, resource.version)
    )


async def _list_resources(client: Client, group: str, version: str) -> list[_APIResource]:
    try:
        entries = decode(await client.get(f"/apis/{group}/{version}"), _APIResourceList).resources
    except ClusterError as error:
        # /apis can briefly list a version after its removal, so a 404 proves nothing.
        if has_status(error, 404):
            raise ClusterError(f"{group}/{version} is listed in /apis but not served") from None
        raise
    # A terminating CRD loses the create verb. It is served for as long as an object has a finalizer.
    return [entry for entry in entries if entry.verbs is None or "create" in entry.verbs]


def _compute_storage_version_hash(resource: Resource) -> str:
    """The API server's storageVersionHash. The CRD names the version too, but needs another permission."""
    name = f"{resource.group}/{resource.version}/{resource.kind}"
    return base64.b64encode(hashlib.sha256(name.encode()).digest()[:8]).decode()

"""The permissions that a set of settings needs, and which of them a cluster denies."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import partial
from itertools import product
from typing import NamedTuple

import anyio
from msgspec import Struct

from mkgc.errors import MkgcError
from mkgc.kinds import JOB_KINDS, WORKLOAD
from mkgc.kube.client import ACCESS_REVIEWS, Client
from mkgc.kube.discovery import GroupKind
from mkgc.kube.resource import EVENTS, LEASES, NAMESPACES, Resource
from mkgc.kube.response import decode
from mkgc.kube.throttling import retry_if_throttled
from mkgc.kueue.cluster_profiles import CLUSTER_PROFILE
from mkgc.kueue.names import ADMISSION_CHECK, LOCAL_QUEUE, MULTIKUEUE_CLUSTER, MULTIKUEUE_CONFIG
from mkgc.model import Reason
from mkgc.settings import Settings

CONCURRENCY = 8
RELEASABLE_KINDS = tuple(key for key, kind in JOB_KINDS.items() if kind.build_inactive_patch)
MANAGER_KINDS = (WORKLOAD.group_kind, LOCAL_QUEUE, CLUSTER_PROFILE, *RELEASABLE_KINDS)

type Resources = Mapping[GroupKind, Resource]
type Namespaces = Sequence[str | None]


class Permission(NamedTuple):
    verb: str
    group: str
    resource: str
    """As in a role: `jobs`, or `jobs/status`."""
    namespace: str | None = None
    name: str = ""


class PermissionRequirement(NamedTuple):
    purpose: str
    permissions: list[Permission]
    alternative_flag: str = ""
    """The flag that makes these permissions unnecessary."""
    is_required: bool = True


def is_explicit_dry_run(settings: Settings) -> bool:
    """A dry run is the default only for `run`: `apply` and `doctor` need an explicit --dry-run."""
    return settings.dry_run and "dry_run" in settings.model_fields_set


def list_manager_requirements(
    settings: Settings, served: Resources, namespaces: Namespaces, own_namespace: str, kueue_namespace: str
) -> Iterator[PermissionRequirement]:
    """`own_namespace` is the namespace of the credentials."""
    workloads, registry = [served[WORKLOAD.group_kind]], [served[ADMISSION_CHECK], served[MULTIKUEUE_CLUSTER]]
    permissions = _expand("get list", workloads, namespaces) + _expand("list", registry)
    yield PermissionRequirement("evaluate mirrors", permissions)
    if MULTIKUEUE_CONFIG in served:
        permissions = _expand("list", [served[MULTIKUEUE_CONFIG]])
        yield PermissionRequirement("find unregistered workers", permissions, is_required=False)
    if not settings.once:
        permissions = _expand("watch", workloads, namespaces) + _expand("watch", registry)
        yield PermissionRequirement("run as a daemon", permissions, "--once")
    if settings.clusterprofile_provider_file and CLUSTER_PROFILE in served:
        permissions = _expand("get list watch", [served[CLUSTER_PROFILE]], [kueue_namespace])
        yield PermissionRequirement("read ClusterProfiles", permissions)
    if settings.local_queue_metrics and LOCAL_QUEUE in served:
        permissions = _expand("list watch", [served[LOCAL_QUEUE]], namespaces)
        permissions += _expand("list watch", [NAMESPACES]) if settings.local_queue_namespace_selector else []
        yield PermissionRequirement("export LocalQueue metrics", permissions, "--no-local-queue-metrics")
    if is_explicit_dry_run(settings):
        return
    if settings.enforce_namespace_selector:
        permissions = _expand("list" if settings.once else "list watch", [NAMESPACES])
        yield PermissionRequirement("select namespaces by label", permissions)
    if settings.release_quota and {Reason.REJECTED, Reason.WITHDRAWN} & {*settings.enforce_reasons}:
        jobs = [served[key] for key in RELEASABLE_KINDS if key in served]
        permissions = _expand("get", jobs, namespaces) + _expand("patch", jobs, namespaces, "/status")
        yield PermissionRequirement("release quota", permissions, "--no-release-quota")
    if settings.events:
        permissions = _expand(
            "create", [EVENTS], namespaces if None in namespaces else {*namespaces, "default"}
        )
        yield PermissionRequirement("write Events", permissions, "--no-events", is_required=False)
    if settings.leader_elect:
        lease_namespaces = [settings.lease_namespace or own_namespace]
        permissions = _expand("create", [LEASES], lease_namespaces)
        permissions += [
            permission._replace(name=settings.lease_name)
            for permission in _expand("get update", [LEASES], lease_namespaces)
        ]
        yield PermissionRequirement("hold the Lease", permissions, "--no-leader-elect")


def list_worker_requirements(
    settings: Settings, served: Resources, namespaces: Namespaces
) -> Iterator[PermissionRequirement]:
    resources, workloads = served.values(), [served[WORKLOAD.group_kind]]
    yield PermissionRequirement("find mirrors", _expand("list", resources, namespaces))
    if not settings.once:
        yield PermissionRequirement("run as a daemon", _expand("watch", resources, namespaces), "--once")
    if is_explicit_dry_run(settings):
        permissions = _expand("get", [r for r in resources if r not in workloads], namespaces)
        yield PermissionRequirement("check whether an orphaned job runs", permissions, is_required=False)
        return
    permissions = _expand("get delete", resources, namespaces)
    permissions += _expand("patch", workloads, namespaces, "/status")
    yield PermissionRequirement("delete mirrors", permissions, "--dry-run")
    # Older versions of Kueue's worker role lack this, and a mirror Workload rarely has the finalizer.
    permissions = _expand("patch", workloads, namespaces)
    yield PermissionRequirement("remove Kueue's finalizer", permissions, is_required=False)


async def list_uncreatable_kinds(client: Client, served: Resources, namespaces: Namespaces) -> set[GroupKind]:
    """For Kueue's own credentials: the job kinds of which they cannot have created a mirror."""
    permissions = {key: _expand("create", [resource], namespaces) for key, resource in served.items()}
    denied = await list_denied(
        client, [p for kind_permissions in permissions.values() for p in kind_permissions]
    )
    # Credentials that may not create a Workload are not the ones that created the mirrors.
    if not denied.isdisjoint(permissions[WORKLOAD.group_kind]):
        return set()
    return {key for key in served if denied.issuperset(permissions[key])}


def _expand(
    verbs: str,
    resources: Iterable[Resource],
    namespaces: Iterable[str | None] = (None,),
    subresource: str = "",
) -> list[Permission]:
    return [
        Permission(verb, resource.group, resource.plural + subresource, namespace)
        for resource, verb, namespace in product(resources, verbs.split(), namespaces)
    ]


class _AccessReviewStatus(Struct):
    allowed: bool


class _AccessReview(Struct):
    status: _AccessReviewStatus


async def list_denied(client: Client, permissions: Iterable[Permission]) -> set[Permission]:
    """Uses SelfSubjectAccessReviews, which any user may send and which change nothing."""
    pending = list(permissions)
    denied: set[Permission] = set()
    errors: list[MkgcError] = []

    async def review_pending() -> None:
        while pending and not errors:
            permission = pending.pop()
            resource, _, subresource = permission.resource.partition("/")
            attributes = {**permission._asdict(), "resource": resource, "subresource": subresource}
            review = {"spec": {"resourceAttributes": attributes}}
            try:
                body = await retry_if_throttled(partial(client.write, "POST", ACCESS_REVIEWS, review))
                if not decode(body, _AccessReview).status.allowed:
                    denied.add(permission)
            except MkgcError as error:
                errors.append(error)

    async with anyio.create_task_group() as group:
        for _ in range(CONCURRENCY):
            group.start_soon(review_pending)
    if errors:
        raise errors[0]
    return denied

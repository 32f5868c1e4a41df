"""One Workload or job across the fleet. It lists the smallest scope that gives the verdicts of a plan."""

from contextlib import suppress
from dataclasses import dataclass, field
from typing import NamedTuple

from mkgc.cache.entries import IndexEntry
from mkgc.cache.scope import Scope
from mkgc.diagnostics.events import (
    KubernetesEvent,
    list_events_by_name,
    list_former_workload_events,
    list_orphan_events,
)
from mkgc.diagnostics.plan import Plan, build_plan
from mkgc.diagnostics.selection import Selection, iterate_names
from mkgc.diagnostics.snapshot import FleetReader, build_fleet_scope, wait_for_fleet
from mkgc.kinds import WORKLOAD
from mkgc.kube.client import Client, connect
from mkgc.kube.discovery import discover
from mkgc.kube.errors import ClusterError, has_status
from mkgc.kueue.credentials import build_manager_provider
from mkgc.kueue.workloads import decode_manager_workload
from mkgc.model import Reason, Workload


class ObjectQuery(NamedTuple):
    namespace: str | None
    """None means the namespaces that a plan would list."""
    name: str
    kind: str = ""
    """Empty means any kind."""

    def matches(self, entry: IndexEntry) -> bool:
        return any(name == self.name and self.kind in ("", kind) for kind, name in iterate_names(entry))


@dataclass
class Explanation:
    plan: Plan
    """It has only the keys that match the query."""
    workloads: list[Workload]
    """The manager's."""
    events: list[KubernetesEvent] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)

    @property
    def is_found(self) -> bool:
        return bool(self.workloads or self.plan.rows)

    @property
    def is_orphaned(self) -> bool:
        return any(row.verdict.reason is Reason.ORPHANED for row in self.plan.rows)


async def read_explanation(reader: FleetReader, query: ObjectQuery) -> Explanation:
    if query.namespace and (scope := await _find_scope_by_name(reader, query.namespace, query.name)):
        explanation = await _explain_scope(reader, query, scope)
        if _is_self_contained(explanation, scope):
            return explanation
    scope = Scope(namespaces=(query.namespace,)) if query.namespace else build_fleet_scope(reader.settings)
    return await _explain_scope(reader, query, scope)


async def _find_scope_by_name(reader: FleetReader, namespace: str, name: str) -> Scope | None:
    """Return the scope of this Workload and its job, if the manager has it and it is the job's only one."""
    # The pass that follows gets the same error, and reports it in more detail.
    with suppress(ClusterError):
        async with connect(build_manager_provider(reader.settings)) as client:
            resource = (await discover(client, [WORKLOAD.group_kind])).get(WORKLOAD.group_kind)
            body = await client.read(resource, namespace, name) if resource else None
        workload = decode_manager_workload(body) if body else None
        if workload and workload.job and not (workload.shares_job or workload.pod_names):
            return Scope(namespaces=(namespace,), workload_name=name, job=workload.job)
    return None


def _is_self_contained(explanation: Explanation, scope: Scope) -> bool:
    """Whether no object that was listed by name refers to one that was not listed."""
    assert scope.job
    workers = explanation.plan.snapshot.store.workers.values()
    return [workload.job for workload in explanation.workloads] == [scope.job] and not any(
        m.alternate_workload_name
        or m.shared_job_key
        or m.in_pod_group
        or m.job_name not in ("", scope.job.name)
        for worker in workers
        for m in worker.iterate_mirrors()
    )


async def _explain_scope(reader: FleetReader, query: ObjectQuery, scope: Scope) -> Explanation:
    settings = reader.settings
    async with reader.open_clusters(scope) as clusters:
        await wait_for_fleet(settings, clusters)
        store = clusters.store
        keys = {key for key in store.list_keys() if any(map(query.matches, store.list_entries(key)))}
        plan = await build_plan(settings, clusters, Selection(clusters=frozenset(settings.cluster)), keys)
        workloads = [entry.workload for key in keys for entry in store.list_entries(key) if entry.workload]
        explanation = Explanation(plan, sorted(workloads, key=lambda w: (w.namespace, w.name)))
        events = []
        try:
            for namespace in {key[0] for key in keys} or scope.namespaces:
                events += await _list_events(
                    clusters.manager.get_client(), namespace, query.name, explanation
                )
        except ClusterError as error:
            explanation.warnings.append(f"The Events could not be read: {error}")
        explanation.events = sorted(
            {e.metadata.uid: e for e in events}.values(), key=lambda e: e.last_seen_at
        )
        return explanation


async def _list_events(
    client: Client, namespace: str | None, name: str, explanation: Explanation
) -> list[KubernetesEvent]:
    workloads, findings = explanation.workloads, explanation.plan.snapshot.findings
    names = {name, *(w.name for w in workloads), *(w.job.name for w in workloads if w.job)}
    names |= {name for finding in findings for name in (finding.workload_name, finding.job_name) if name}
    events = await list_events_by_name(client, namespace, names)
    if not workloads:
        events += await list_former_workload_events(client, namespace, name)
    if explanation.is_orphaned or not workloads:
        try:
            events += await list_orphan_events(client, namespace, names)
        except ClusterError as error:
            # They are in `default`, which a user with namespaced permissions is not expected to read.
            if not has_status(error, 403):
                raise
    return events

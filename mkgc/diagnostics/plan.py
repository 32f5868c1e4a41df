"""A plan: the selected part of a snapshot, grouped into rows."""

from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass
from decimal import Decimal
from functools import cached_property
from typing import NamedTuple

from msgspec import Struct
from msgspec.structs import replace

from mkgc.cache.clusters import ClusterSet
from mkgc.cache.store import Store
from mkgc.diagnostics.selection import Selection, iterate_names
from mkgc.diagnostics.snapshot import (
    FleetReader,
    Snapshot,
    UnevaluatedGuard,
    build_fleet_scope,
    take_snapshot,
    wait_for_fleet,
)
from mkgc.errors import Exit
from mkgc.kueue.names import RESOURCE_IN_USE
from mkgc.model import GARBAGE, ORPHAN_FINALIZER, Action, Finding, Guard, Reason, ReconcileKey, Verdict
from mkgc.policy.anomalies import Anomaly
from mkgc.policy.inputs import Policy, build_policy
from mkgc.policy.quota import StrandedQuota
from mkgc.remediation import CommandBuilder
from mkgc.settings import Settings
lazy from mkgc.audit.query.summary import count_cpus_and_gpus

TERMINATING = "terminating"
STATES = (Action.DELETE, TERMINATING, Action.WAIT, Action.HOLD, Action.KEEP)
"""The values of a table's ACTION column, in the order of its rows."""


class PlanRow(NamedTuple):
    """The mirrors of one Workload on one worker that have the same state."""

    state: str
    worker: str
    namespace: str
    workload_name: str
    findings: list[Finding]

    @property
    def verdict(self) -> Verdict:
        return self.findings[0].verdict

    @property
    def job(self) -> str:
        """`Kind/name` of the job on the worker. Empty if the row has only a mirror Workload."""
        for finding in self.findings:
            if not (mirror := finding.mirror).is_workload:
                is_group = mirror.in_pod_group or mirror.is_orphaned_pod
                return f"{'Pods' if is_group else mirror.resource.kind}/{mirror.job_name}"
        return ""


class ManagerIdentity(Struct, frozen=True, rename="camel"):
    server: str
    origin: str
    cluster_uids: list[str]
    """The UIDs of its MultiKueueClusters, since one address can lead to different clusters over time."""


@dataclass(frozen=True)
class Plan:
    settings: Settings
    selection: Selection
    snapshot: Snapshot
    manager: ManagerIdentity
    rows: list[PlanRow]
    stranded_quotas: list[StrandedQuota]
    anomalies: list[Anomaly]
    unevaluated_row_count: int
    """The number of selected rows that are in use and were not evaluated."""

    @cached_property
    def commands(self) -> CommandBuilder:
        return CommandBuilder(self.settings, is_local=True)

    @cached_property
    def state_counts(self) -> Counter[str]:
        return Counter(row.state for row in self.rows) + Counter({Action.KEEP: self.unevaluated_row_count})

    @property
    def worker_names(self) -> list[str]:
        return sorted(filter(self.selection.selects_worker, self.snapshot.store.workers))

    @property
    def unread_workers(self) -> dict[str, str]:
        return {n: e for n, e in self.snapshot.unread_workers.items() if self.selection.selects_worker(n)}

    @property
    def unevaluated_guards(self) -> list[UnevaluatedGuard]:
        """An unread worker may have a copy of any selected job, but a breaker concerns only its worker."""
        guards, selects_worker = self.snapshot.unevaluated_guards, self.selection.selects_worker
        return [guard for guard in guards if guard.guard is Guard.DUPLICATE or selects_worker(guard.worker)]

    @property
    def has_changes(self) -> bool:
        """Whether `apply` would delete a mirror or release quota."""
        return bool(self.state_counts[Action.DELETE]) or any(map(self.is_releasable, self.stranded_quotas))

    @property
    def needs_attention(self) -> bool:
        is_due_or_held = any(row.verdict.action in (Action.DELETE, Action.HOLD) for row in self.rows)
        return is_due_or_held or bool(self.stranded_quotas or self.anomalies)

    @property
    def is_empty(self) -> bool:
        return not (self.state_counts or self.stranded_quotas or self.anomalies)

    @property
    def exit_code(self) -> Exit:
        return Exit.WORKER_UNREADABLE if self.unread_workers else Exit.SUCCESS

    def is_releasable(self, quota: StrandedQuota) -> bool:
        return self.settings.release_quota and not quota.obstacle

    def get_command(self, finding: Finding) -> str:
        """Return the command that resolves a hold or a blocked deletion, or an empty string."""
        if get_state(finding) == TERMINATING:
            return self.commands.build_for_finalizers(finding.mirror, finding.mirror.finalizers)
        return self.commands.build_for_hold(finding) if finding.verdict.guard else ""

    def sum_garbage_requests(self) -> tuple[Decimal, Decimal]:
        """Return the CPUs and GPUs of admitted garbage. A cluster with two names counts once."""
        requests_by_uid = {
            finding.mirror.uid: finding.requests
            for row in self.rows
            for finding in row.findings
            if finding.verdict.reason in GARBAGE and finding.admitted and finding.mirror.is_workload
        }
        amounts = [count_cpus_and_gpus(requests) for requests in requests_by_uid.values()]
        return sum((cpus for cpus, _ in amounts), Decimal()), sum((gpus for _, gpus in amounts), Decimal())


async def read_plan(
    reader: FleetReader,
    selection: Selection,
    *,
    include_live: bool = False,
    workers: frozenset[str] = frozenset(),
) -> Plan:
    """If `workers` is not empty, no other worker is listed."""
    async with reader.open_clusters(replace(build_fleet_scope(reader.settings), workers=workers)) as clusters:
        await wait_for_fleet(reader.settings, clusters)
        keys = clusters.store.list_keys() if include_live else None
        return await build_plan(reader.settings, clusters, selection, keys)


async def build_plan(
    settings: Settings,
    clusters: ClusterSet,
    selection: Selection,
    keys: set[ReconcileKey] | None = None,
) -> Plan:
    """Call after `wait_for_fleet`. Without `keys`, what is plainly in use is counted but not evaluated."""
    store, unevaluated_row_count = clusters.store, 0
    if keys is None and (selection.jobs or selection.workloads):
        keys = _find_keys(store, {name.rpartition("/")[2] for name in selection.jobs | selection.workloads})
    elif keys is None and selection.reasons:
        keys = store.list_keys() if Reason.LIVE in selection.reasons else store.list_unsteady_keys()
    elif keys is None:
        keys = store.list_unsteady_keys()
        unevaluated_row_count = _count_rows(store, store.list_keys() - keys, selection)
    policy = build_plan_policy(settings, selection.overrides, selection.duplicate_worker)
    snapshot = await take_snapshot(settings, clusters, policy, sorted(keys))
    # Until these times, Kueue is expected to free the quota itself.
    due_quotas = [
        quota
        for quota in snapshot.stranded_quotas
        if snapshot.now >= (quota.report_at if quota.obstacle else quota.release_at)
    ]
    return Plan(
        settings,
        selection,
        snapshot,
        get_manager_identity(clusters),
        _group_rows(filter(selection.selects_finding, snapshot.findings)),
        list(filter(selection.selects_quota, due_quotas)),
        list(filter(selection.selects_anomaly, snapshot.anomalies)),
        unevaluated_row_count,
    )


def build_plan_policy(settings: Settings, overrides: Iterable[Guard], duplicate_worker: str) -> Policy:
    policy = build_policy(settings, single_pass=True)
    return replace(policy, overrides=frozenset(overrides), duplicate_worker=duplicate_worker)


def get_manager_identity(clusters: ClusterSet) -> ManagerIdentity:
    manager = clusters.manager
    assert manager.config
    uids = sorted(registration.uid for registration in (manager.registrations or {}).values())
    return ManagerIdentity(manager.get_client().config.server, manager.config.origin, uids)


def get_state(finding: Finding) -> str:
    """Return the action, or TERMINATING if another DELETE would have no effect."""
    mirror, action = finding.mirror, finding.verdict.action
    if action is not Action.DELETE or not mirror.terminating:
        return action.value
    removable_finalizer = RESOURCE_IN_USE if mirror.is_workload else ORPHAN_FINALIZER
    return action.value if removable_finalizer in mirror.finalizers else TERMINATING


def _group_rows(findings: Iterable[Finding]) -> list[PlanRow]:
    groups: dict[tuple[int, str, str, str], list[Finding]] = {}
    for finding in findings:
        mirror = finding.mirror
        name = finding.workload_name or mirror.qualified_name
        key = (STATES.index(get_state(finding)), mirror.worker, mirror.namespace, name)
        groups.setdefault(key, []).append(finding)
    return [
        PlanRow(str(STATES[index]), worker, namespace, group[0].workload_name, group)
        for (index, worker, namespace, _), group in sorted(groups.items())
    ]


def _find_keys(store: Store, names: set[str]) -> set[ReconcileKey]:
    return {
        key
        for key in store.list_keys()
        if any(name in names for entry in store.list_entries(key) for _, name in iterate_names(entry))
    }


def _count_rows(store: Store, keys: Iterable[ReconcileKey], selection: Selection) -> int:
    workers = set(filter(selection.selects_worker, store.workers))
    return sum(
        len(workers.intersection(mirror.worker for mirror in entry.mirrors))
        for key in keys
        for entry in store.list_entries(key)
    )

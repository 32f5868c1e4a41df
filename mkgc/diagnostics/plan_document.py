"""The document that `plan -o json` and `-o yaml` write, and that `apply` reads."""

import json
import sys
import time
from collections.abc import Iterable
from typing import Annotated, Any, Literal

import msgspec
from msgspec import Meta, Struct

from mkgc.audit.writer import format_record_time
from mkgc.diagnostics.plan import TERMINATING, ManagerIdentity, Plan, PlanRow
from mkgc.diagnostics.selection import Selection, get_anomaly_job_name, get_job_name
from mkgc.documents import convert_document, parse_mapping
from mkgc.errors import SettingsError
from mkgc.model import Action, Finding, Guard, Reason
from mkgc.policy.anomalies import Anomaly
from mkgc.policy.quota import StrandedQuota
from mkgc.settings import Settings

FORMAT = "mkgc.plan/v1"
SIZE_LIMIT = 128 * 2**20

type _Identifier = Annotated[str, Meta(min_length=1)]


class PlannedMirror(Struct, frozen=True, rename="camel", gc=False):
    cluster: _Identifier
    api_version: str
    kind: str
    namespace: str
    name: str
    uid: _Identifier
    action: Action
    reason: Reason
    job: str | None = None
    workload: str | None = None
    workload_uid: str | None = None


class PlannedQuota(Struct, frozen=True, rename="camel", gc=False):
    namespace: str
    workload: str
    workload_uid: _Identifier
    reason: Reason
    action: Literal["release", "hold"]
    clusters: list[str] = []
    job: str | None = None


class PlanOptions(Struct, frozen=True, rename="camel"):
    """The flags that the plan's verdicts depend on."""

    namespaces: list[Annotated[str, Meta(pattern="^[a-z0-9-]{1,63}$")]]
    grace: Annotated[float, Meta(ge=0, le=sys.float_info.max)]
    max_orphans: Annotated[int, Meta(ge=0)]
    overrides: list[Guard]
    duplicate_cluster: str | None


class SavedPlan(Struct, frozen=True, rename="camel"):
    """The fields of the document that `apply` uses."""

    manager: ManagerIdentity
    options: PlanOptions
    items: list[PlannedMirror]
    stranded_quota: list[PlannedQuota]

    def list_deletions(self, selection: Selection) -> list[PlannedMirror]:
        return [
            item
            for item in self.items
            if item.action is Action.DELETE
            and selection.matches([item.cluster], item.namespace, item.job, item.workload, item.reason)
        ]

    def list_releases(self, selection: Selection) -> list[PlannedQuota]:
        return [
            quota
            for quota in self.stranded_quota
            if quota.action == "release"
            and selection.matches(quota.clusters, quota.namespace, quota.job, quota.workload, quota.reason)
        ]

    def merge_into(self, settings: Settings) -> Settings:
        """Return `settings`, with the plan's options in place of those that have not been set."""
        options = self.options
        values = {"namespace": options.namespaces, "grace": options.grace, "max_orphans": options.max_orphans}
        return settings.model_copy(
            update={name: value for name, value in values.items() if name not in settings.model_fields_set}
        )


def parse_plan(data: bytes, description: str) -> SavedPlan:
    """Raise SettingsError for a document that is malformed, truncated or not a plan."""
    hint = "Save the complete output of mkgc plan -o json or -o yaml."
    try:
        # A YAML parser is much slower, and rejects the surrogate pairs that JSON uses for emoji.
        document = json.loads(data)
    except ValueError, RecursionError:
        try:
            document = parse_mapping(data, "it")
        except SettingsError as error:
            raise SettingsError(f"{description} is malformed or truncated: {error} {hint}") from None
    if not isinstance(document, dict) or document.get("format") != FORMAT:
        raise SettingsError(f'{description} is truncated or not a plan: "format" is not "{FORMAT}". {hint}')
    return convert_document(document, SavedPlan, description)


def convert_plan(plan: Plan) -> SavedPlan:
    due_rows = [row for row in plan.rows if row.verdict.action is Action.DELETE]
    return msgspec.convert(build_document(plan, due_rows), SavedPlan)


def build_document(plan: Plan, rows: Iterable[PlanRow]) -> dict[str, Any]:
    settings, unread, counts = plan.settings, plan.unread_workers, plan.state_counts
    cpus, gpus = plan.sum_garbage_requests()
    epoch_offset = time.time() - time.monotonic()
    options = PlanOptions(
        settings.namespace,
        settings.grace,
        settings.max_orphans,
        sorted(plan.selection.overrides),
        plan.selection.duplicate_worker or None,
    )
    return {
        "manager": msgspec.to_builtins(plan.manager),
        "time": format_record_time(plan.snapshot.now + epoch_offset),
        "options": msgspec.to_builtins(options),
        "clusters": [
            {"name": name, "reachable": name not in unread, "error": unread.get(name)}
            for name in plan.worker_names
        ],
        "unevaluatedGuards": [
            {"guard": guard.value, "cluster": worker, "cause": cause}
            for guard, worker, cause in plan.unevaluated_guards
        ],
        "totals": {
            **{str(state): counts[state] for state in (*Action, TERMINATING)},
            "strandedQuota": len(plan.stranded_quotas),
            "anomalies": len(plan.anomalies),
            "cpus": float(cpus),
            "gpus": float(gpus),
        },
        "items": [_build_item(plan, finding, epoch_offset) for row in rows for finding in row.findings],
        "strandedQuota": [_build_quota_item(plan, quota) for quota in plan.stranded_quotas],
        "anomalies": [_build_anomaly_item(plan, anomaly, epoch_offset) for anomaly in plan.anomalies],
        # This key is last because a truncated YAML document is usually still valid.
        "format": FORMAT,
    }


def _build_item(plan: Plan, finding: Finding, epoch_offset: float) -> dict[str, Any]:
    mirror, verdict, owner = finding.mirror, finding.verdict, finding.owner
    # No timestamp shows when an absent manager Workload was deleted.
    has_garbage_time = owner is not None and verdict.reason is not Reason.LIVE
    return {
        "cluster": mirror.worker,
        "apiVersion": mirror.resource.api_version,
        "kind": mirror.resource.kind,
        "namespace": mirror.namespace,
        "name": mirror.name,
        "uid": mirror.uid,
        "workload": finding.workload_name or None,
        "workloadUid": owner.uid if owner else None,
        "job": finding.job_name or None,
        "action": verdict.action.value,
        "reason": verdict.reason.value,
        "evidence": verdict.evidence,
        "guard": verdict.guard.value if verdict.guard else None,
        "override": verdict.override.value if verdict.override else None,
        "command": plan.get_command(finding) or None,
        "localQueue": finding.local_queue or None,
        "clusterQueue": (owner.cluster_queue or None) if owner else None,
        "requests": dict(finding.requests),
        "admitted": finding.admitted,
        "activePods": plan.snapshot.active_pod_counts.get(mirror.uid),
        "garbageSince": format_record_time(finding.garbage_since + epoch_offset)
        if has_garbage_time
        else None,
        "terminating": mirror.terminating,
        "finalizers": list(mirror.finalizers),
    }


def _build_quota_item(plan: Plan, quota: StrandedQuota) -> dict[str, Any]:
    workload = quota.workload
    return {
        "namespace": workload.namespace,
        "workload": workload.name,
        "workloadUid": workload.uid,
        "job": get_job_name(workload) or None,
        "clusters": sorted(quota.job_workers),
        "action": "release" if plan.is_releasable(quota) else "hold",
        "reason": quota.reason.value,
        "obstacle": quota.obstacle or None,
        "command": plan.commands.build_for_quota(quota),
        "localQueue": workload.local_queue or None,
        "clusterQueue": workload.cluster_queue or None,
        "requests": dict(workload.requests),
    }


def _build_anomaly_item(plan: Plan, anomaly: Anomaly, epoch_offset: float) -> dict[str, Any]:
    subject = anomaly.workload or anomaly.mirror
    assert subject
    return {
        "anomaly": anomaly.type.value,
        "cluster": anomaly.worker or None,
        "namespace": subject.namespace,
        "workload": subject.name,
        "job": get_anomaly_job_name(anomaly) or None,
        "since": format_record_time(anomaly.since + epoch_offset),
        "evidence": anomaly.evidence,
        "command": plan.commands.build_for_anomaly(anomaly),
    }

"""Builds the findings of one key on one worker."""

import math
from collections.abc import Callable, Hashable
from typing import NamedTuple

from mkgc.cache.workload_names import resolve_workload_name
from mkgc.model import GARBAGE, Finding, Mirror, Reason
from mkgc.policy import evidence, rules
from mkgc.policy.inputs import EvaluationInput, Policy
from mkgc.policy.ownership import OwnerGroup, build_groups

TIMESTAMP_ERROR = 2.0
"""A timestamp and a clock offset are both in whole seconds, so a closer observation is more precise."""

type StartTimes = dict[Hashable, float]
type GetStartTime = Callable[[Hashable, float], float]
"""From a timer's key and its start according to timestamps, its start on the monotonic clock."""


class WorkerFindings(NamedTuple):
    findings: list[Finding]
    """Workloads come before jobs."""
    start_times: StartTimes
    """The grace periods that are running."""
    needs_inspection: bool


def build_findings(
    state: EvaluationInput, policy: Policy, get_start_time: GetStartTime, now: float
) -> WorkerFindings:
    findings, needs_inspection = [], False
    start_times: StartTimes = {}
    groups = build_groups(state)
    for group in groups:
        assessment = rules.assess_group(group, state, policy)
        # Time spent as a duplicate does not count towards the grace period of garbage.
        is_garbage = assessment.cause.reason in GARBAGE
        changed_at = _get_change_time(group, assessment, state)
        # Timestamps are truncated to whole seconds, and a pod group's delay is shorter than that.
        padding = 1 if group.has_grouped_pods else 0
        first_workload = next((mirror for mirror in group.related if mirror.is_workload), None)
        job_name = next((mirror.job_name for mirror in group.related if not mirror.is_workload), "")
        for mirror in group.members:
            start_time = max(changed_at, mirror.created_at - state.worker.clock_offset) + padding
            timer = (mirror.worker, mirror.uid, is_garbage)
            since = get_start_time(timer, start_time)
            verdict = rules.decide_verdict(mirror, assessment, since, now)
            if verdict.due_at is not None:
                start_times[timer] = since
                needs_inspection |= assessment.needs_inspection and verdict.due_at <= now
            # With no owner, no timestamp dates the garbage: the mirror's creation would overstate it.
            first_seen_at = since if group.owners else get_start_time(timer, now)
            name = resolve_workload_name(mirror, state.workloads)
            owner = state.workloads.get(name) or (
                group.owners[0] if mirror.origin_uid and group.owners else None
            )
            details = mirror if mirror.is_workload else first_workload or mirror
            findings.append(
                Finding(
                    key=state.key,
                    mirror=mirror,
                    verdict=verdict,
                    garbage_since=_get_garbage_time(mirror, assessment, state, first_seen_at),
                    owner=owner,
                    workload_name=owner.name if owner else name or details.workload_name,
                    job_name=(job_name if mirror.is_workload else "")
                    or mirror.job_name
                    or (owner.job.name if owner and owner.job else ""),
                    local_queue=details.local_queue or (owner.local_queue if owner else ""),
                    admitted=details.admitted or mirror.is_orphaned_pod,
                    requests=details.requests or (owner.requests if owner else ()),
                    copies=assessment.copies,
                )
            )
    if len(groups) > 1:
        findings.sort(key=lambda finding: not finding.mirror.is_workload)
    return WorkerFindings(findings, start_times, needs_inspection)


def _get_change_time(group: OwnerGroup, assessment: rules.Assessment, state: EvaluationInput) -> float:
    times = [owner.changed_at - state.worker.manager_clock_offset for owner in group.owners]
    times += [state.jobs_elsewhere[copy] for copy in assessment.copies]
    return max(times, default=-math.inf)


def _get_garbage_time(
    mirror: Mirror, assessment: rules.Assessment, state: EvaluationInput, first_seen_at: float
) -> float:
    cause = assessment.cause
    if cause.since:
        time = cause.since - state.worker.manager_clock_offset
        return time if time < first_seen_at - TIMESTAMP_ERROR else first_seen_at
    deleted_at = evidence.find_deletion_time(mirror, state) if cause.reason is Reason.ORPHANED else None
    return first_seen_at if deleted_at is None else min(deleted_at, first_seen_at)

"""Decodes Workloads into records."""

from functools import lru_cache
from sys import intern

from msgspec import Raw

from mkgc.kinds import LEADER_WORKER_SET, POD, WORKLOAD
from mkgc.kube.errors import InvalidResponseError
from mkgc.kube.meta import Metadata, decode_metadata, to_epoch_seconds
from mkgc.kube.resource import Resource
from mkgc.kube.response import decode
from mkgc.kueue import names
from mkgc.kueue.rejections import list_rejections
from mkgc.kueue.requests import sum_requests
from mkgc.kueue.wire import WorkloadObject, WorkloadSpec
from mkgc.model import Completion, JobRef, Mirror, Workload, has_keep_annotation

_COMPLETIONS = {
    **dict.fromkeys(("Succeeded", "Failed", "JobFinished"), Completion.RESULT),
    **dict.fromkeys(("OutOfSync", "OwnerNotFound"), Completion.OUT_OF_SYNC),
}


def decode_manager_workload(raw: Raw | bytes) -> Workload:
    wire, decode_error = _decode_workload(raw, "manager")
    metadata, status = wire.metadata, wire.status
    job = _find_job(metadata)
    if decode_error:
        return Workload(
            namespace=metadata.namespace,
            name=metadata.name,
            uid=metadata.uid,
            job=job,
            shares_job=_is_shared(metadata, job),
            decode_error=decode_error,
        )
    true_conditions, lost_quota_at, check_names = {}, None, []
    times = [metadata.deletion_timestamp]
    for condition in status.conditions:
        times.append(condition.last_transition_time)
        if condition.status == "True":
            true_conditions[condition.type] = condition.last_transition_time
        if condition.type == "Evicted" or (
            condition.type == "QuotaReserved" and condition.reason == "OnHold"
        ):
            lost_quota_at = max(to_epoch_seconds(condition.last_transition_time), lost_quota_at or 0)
    for check in status.admission_checks:
        times.append(check.last_transition_time)
        check_names.append(check.name)
    active = wire.spec.active is not False
    is_pod_group = job is not None and job.kind == POD.kind
    return Workload(
        namespace=intern(metadata.namespace),
        name=intern(metadata.name),
        uid=metadata.uid,
        generation=metadata.generation,
        job=job,
        pod_names=tuple([o.name for o in metadata.owner_references if not o.controller])
        if is_pod_group
        else (),
        shares_job=_is_shared(metadata, job),
        is_replacement=names.REPLACEMENT_FOR in metadata.annotations,
        active=active,
        terminating=metadata.deletion_timestamp is not None,
        finished="Finished" in true_conditions,
        holds_quota="QuotaReserved" in true_conditions and "Finished" not in true_conditions,
        evicted="Evicted" in true_conditions,
        lost_quota_at=lost_quota_at,
        checks=_intern_tuple(tuple(check_names)),
        rejections=list_rejections(status, active, raw),
        keep=has_keep_annotation(metadata.annotations),
        local_queue=intern(wire.spec.queue_name),
        cluster_queue=intern(status.admission.cluster_queue) if status.admission else "",
        cluster_name=intern(status.cluster_name or ""),
        requests=sum_requests(wire.spec.pod_sets),
        created_at=to_epoch_seconds(metadata.creation_timestamp),
        transitioned_at=to_epoch_seconds(max([time for time in times if time and time.tzinfo], default=None)),
        ended_at=to_epoch_seconds(metadata.deletion_timestamp or true_conditions.get("Finished")),
    )


def decode_mirror_workload(worker: str, resource: Resource, raw: Raw | bytes) -> Mirror:
    wire, decode_error = _decode_workload(raw, "mirror")
    metadata, annotations = wire.metadata, wire.metadata.annotations
    conditions = {c.type: c for c in wire.status.conditions if c.status == "True"}
    job, finished, name = _find_job(metadata), conditions.get("Finished"), intern(metadata.name)
    in_pod_group = annotations.get(names.IS_GROUP) == "true" and names.JOB_OWNER_GVK not in annotations
    if job:
        shared_job_key = job.qualified_name if _is_shared(metadata, job) else ""
    elif annotations.get(names.JOB_OWNER_GVK, "").endswith(f"Kind={LEADER_WORKER_SET.kind}"):
        shared_job_key = f"{LEADER_WORKER_SET.kind}/{annotations.get(names.JOB_OWNER_NAME)}"
    else:
        shared_job_key = ""
    eviction = conditions.get("Evicted") if "QuotaReserved" in conditions and not finished else None
    return Mirror(
        worker=worker,
        resource=resource,
        namespace=intern(metadata.namespace),
        name=name,
        uid=metadata.uid,
        is_workload=True,
        version=metadata.resource_version,
        workload_name=name,
        shared_job_key=shared_job_key,
        job_name=name if in_pod_group else job.name if job else "",
        # A ConcurrentAdmission variant, which the worker creates for a mirror Workload.
        is_child=job is not None and job.kind == WORKLOAD.kind and job.group_kind == WORKLOAD.group_kind,
        in_pod_group=in_pod_group,
        created_at=to_epoch_seconds(metadata.creation_timestamp),
        terminating=metadata.deletion_timestamp is not None,
        finalizers=metadata.finalizers,
        active=wire.spec.active is not False,
        admitted="Admitted" in conditions and not finished,
        evicting_since=to_epoch_seconds(eviction.last_transition_time) if eviction else None,
        completion=_COMPLETIONS.get(finished.reason, Completion.OTHER) if finished else Completion.NONE,
        keep=has_keep_annotation(annotations),
        local_queue=intern(wire.spec.queue_name),
        requests=sum_requests(wire.spec.pod_sets),
        decode_error=decode_error,
    )


def _decode_workload(raw: Raw | bytes, role: str) -> tuple[WorkloadObject, str]:
    """Return the object and an empty string, or only its metadata and the error."""
    try:
        return decode(raw, WorkloadObject), ""
    except InvalidResponseError as error:
        metadata = decode_metadata(raw)
        message = f"{role} Workload {metadata.name} cannot be decoded ({error})"
        return WorkloadObject(metadata, WorkloadSpec()), message


def _find_job(metadata: Metadata) -> JobRef | None:
    """Return the controller, or else the first owner, preferring a set to its pods."""
    owners = metadata.owner_references
    if not owners:
        return None
    owner = (
        owners[0] if len(owners) == 1 else min(owners, key=lambda o: (not o.controller, o.kind == POD.kind))
    )
    return JobRef(intern(owner.api_version), intern(owner.kind), intern(owner.name), owner.uid)


def _is_shared(metadata: Metadata, job: JobRef | None) -> bool:
    return job is not None and (
        job.kind == LEADER_WORKER_SET.kind or metadata.annotations.get(names.ELASTIC) == "true"
    )


@lru_cache(maxsize=256)
def _intern_tuple(values: tuple[str, ...]) -> tuple[str, ...]:
    return values

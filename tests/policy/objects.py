"""Builders and predicates for wire objects. They share no code with the rules that they test."""

from copy import deepcopy
from itertools import count

from mkgc.sandbox import jobs
from mkgc.sandbox import workloads as wl

WORKERS = ("worker1", "worker2")
KUEUE = "kueue.x-k8s.io"
KEEP = {"mkgc/keep": "true"}
ELASTIC = {f"{KUEUE}/elastic-job": "true"}
UNDECODABLE_STATUS = {"status": {"conditions": "none"}}

_uids = count()


def with_metadata(original, **fields):
    """Labels and annotations are merged. Other fields are replaced."""
    result = deepcopy(original)
    for name, value in fields.items():
        is_merged = name in ("labels", "annotations")
        result["metadata"][name] = result["metadata"].get(name, {}) | value if is_merged else value
    return result


def with_new_uid(original):
    """As the API server returns it from a create request."""
    return with_metadata(original, uid=f"uid-{next(_uids)}", creationTimestamp=wl.format_timestamp())


def mark_terminating(original):
    return with_metadata(original, deletionTimestamp=wl.format_timestamp())


def mark_inactive(original):
    return original | {"spec": original["spec"] | {"active": False}}


def mark_kept(original):
    return with_metadata(original, annotations=KEEP)


def mark_queued(mirror_workload):
    return mirror_workload | {"status": {}}


def mark_suspended(job):
    return job | {"spec": job["spec"] | {"suspend": True}}


def reject_by_budget(workload):
    return wl.reject_check(workload, check="budget")


def get_name(wire):
    return wire["metadata"]["name"]


def get_uid(wire):
    return wire["metadata"]["uid"]


def is_rejected(workload, check=None):
    checks = workload.get("status", {}).get("admissionChecks", [])
    return any(c["state"] == "Rejected" and check in (None, c["name"]) for c in checks)


def holds_quota(workload):
    return wl.is_condition_true(workload, "QuotaReserved") and not wl.is_condition_true(workload, "Finished")


def is_live(workload):
    return bool(
        workload
        and holds_quota(workload)
        and workload["spec"]["active"]
        and "deletionTimestamp" not in workload["metadata"]
        and not is_rejected(workload, wl.CHECK)
    )


class RunningJob:
    """A job or a pod group that runs on worker1: its manager Workload, and its mirrors."""

    def __init__(
        self, name="train", kind="Job", *, pods=None, link="annotation", version="v1beta2", **metadata
    ):
        submitted = pods or [jobs.build_job(name, kind=jobs.KINDS[kind])]
        self.originals = [with_new_uid(with_metadata(job, **metadata)) for job in submitted]
        self.queued = with_new_uid(wl.build_workload(*self.originals, version=version))
        self.workload = wl.admit_workload(wl.reserve_quota(self.queued, (wl.CHECK, "budget")), "worker1")
        self.name = get_name(self.workload)
        self.jobs = [
            with_new_uid(jobs.build_mirror_job(job, self.name, "multikueue", jobs.KINDS[job["kind"]], link))
            for job in self.originals
        ]
        self.job = self.jobs[0]
        self.mirror = self.build_mirror(self.workload)
        self.mirrors = [self.mirror, *self.jobs]

    def build_mirror(self, workload):
        mirror = with_new_uid(
            wl.admit_workload(wl.reserve_quota(wl.build_mirror_workload(workload, "multikueue"), ()))
        )
        return with_metadata(mirror, ownerReferences=[wl.build_owner_reference(job) for job in self.jobs])

    def build_sibling(self, **annotations):
        """Another queued Workload of the same job."""
        name = f"{self.name}-{next(_uids)}"
        return with_new_uid(with_metadata(self.queued, name=name, annotations=annotations))

"""The job kinds that MultiKueue mirrors, one row each."""

from collections.abc import Callable
from typing import Any

from mkgc.kube.resource import Resource

type Json = dict[str, Any]
type FieldPath = tuple[str, ...]
type PatchBuilder = Callable[[Json], Json | None]
"""Maps a job's status to the merge patch that makes Kueue see it as inactive, or to None if it does."""


class JobKind(Resource, frozen=True):
    """`version` is the usual one. Discovery gives the version that each cluster serves."""

    build_inactive_patch: PatchBuilder | None = None
    """None if Kueue copies no status of this kind that keeps quota reserved."""
    managed_by_path: FieldPath = ("spec", "managedBy")
    suspend_paths: tuple[FieldPath, ...] = (("spec", "suspend"),)
    """The job is suspended if any of these fields is true."""


def _deactivate_job(status: Json) -> Json | None:
    # Kubernetes rejects a status with more ready pods than active ones.
    return {"active": 0, "ready": 0} if status.get("active") else None


def _deactivate_replicas(status: Json) -> Json | None:
    replicas = status.get("replicaStatuses") or {}
    if not any(replica.get("active") for replica in replicas.values()):
        return None
    return {"replicaStatuses": {role: {"active": 0} for role in replicas}}


def _deactivate_list(field: str) -> PatchBuilder:
    def build_patch(status: Json) -> Json | None:
        entries = status.get(field) or []
        if not any(entry.get("active") for entry in entries):
            return None
        # A merge patch replaces a list, so each entry is sent with all its fields.
        return {field: [{**entry, "active": 0} for entry in entries]}

    return build_patch


def _deactivate_condition(name: str) -> PatchBuilder:
    def build_patch(status: Json) -> Json | None:
        conditions = status.get("conditions") or []
        if not any(c.get("type") == name and c.get("status") == "True" for c in conditions):
            return None
        return {"conditions": [{**c, "status": "False"} if c.get("type") == name else c for c in conditions]}

    return build_patch


def _deactivate_ray_job(status: Json) -> Json | None:
    state = status.get("jobDeploymentStatus")
    return {"jobDeploymentStatus": "Suspended"} if state and state != "Suspended" else None


def _deactivate_ray_cluster(status: Json) -> Json | None:
    return {"state": "suspended"} if status.get("state") == "ready" else None


def _deactivate_spark_application(status: Json) -> Json | None:
    is_running = (status.get("applicationState") or {}).get("state") == "RUNNING"
    return {"applicationState": {"state": "SUSPENDED"}} if is_running else None


def _build_kubeflow_kind(kind: str, version: str = "v1") -> JobKind:
    paths = ("spec", "runPolicy", "managedBy"), (("spec", "runPolicy", "suspend"),)
    return JobKind("kubeflow.org", version, f"{kind.lower()}s", kind, _deactivate_replicas, *paths)


WORKLOAD = Resource("kueue.x-k8s.io", "v1beta2", "workloads", "Workload")
JOB = JobKind("batch", "v1", "jobs", "Job", _deactivate_job)
POD = JobKind("", "v1", "pods", "Pod")
LEADER_WORKER_SET = JobKind("leaderworkerset.x-k8s.io", "v1", "leaderworkersets", "LeaderWorkerSet")

# fmt: off
JOB_KINDS = {kind.group_kind: kind for kind in (
    JOB,
    JobKind("jobset.x-k8s.io", "v1alpha2", "jobsets", "JobSet", _deactivate_list("replicatedJobsStatus")),
    _build_kubeflow_kind("TFJob"),
    _build_kubeflow_kind("PyTorchJob"),
    _build_kubeflow_kind("PaddleJob"),
    _build_kubeflow_kind("XGBoostJob"),
    _build_kubeflow_kind("JAXJob"),
    _build_kubeflow_kind("MPIJob", "v2beta1"),
    JobKind("trainer.kubeflow.org", "v1alpha1", "trainjobs", "TrainJob", _deactivate_list("jobsStatus")),
    JobKind("ray.io", "v1", "rayjobs", "RayJob", _deactivate_ray_job),
    JobKind("ray.io", "v1", "rayclusters", "RayCluster", _deactivate_ray_cluster),
    JobKind("ray.io", "v1", "rayservices", "RayService", _deactivate_condition("Ready"),
            suspend_paths=(("spec", "suspend"), ("spec", "rayClusterConfig", "suspend"))),
    JobKind("workload.codeflare.dev", "v1beta2", "appwrappers", "AppWrapper",
            _deactivate_condition("QuotaReserved")),
    JobKind("sparkoperator.k8s.io", "v1beta2", "sparkapplications", "SparkApplication",
            _deactivate_spark_application),
    POD,
    JobKind("apps", "v1", "statefulsets", "StatefulSet"),
    LEADER_WORKER_SET,
)}
# fmt: on

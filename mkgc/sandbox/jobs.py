"""Builds jobs of every kind that MultiKueue dispatches, and their mirrors. Requires no server."""

from copy import deepcopy
from dataclasses import dataclass, field
from typing import Literal

from mkgc.sandbox.client import Object
from mkgc.sandbox.crds import KUEUE, build_crd

ORIGIN = f"{KUEUE}/multikueue-origin"
PREBUILT = f"{KUEUE}/prebuilt-workload-name"
POD_GROUP = f"{KUEUE}/pod-group-name"
MULTIKUEUE = f"{KUEUE}/multikueue"
LOCAL_QUEUE = "team"

type Link = Literal["annotation", "label"]


@dataclass(frozen=True)
class SandboxJobKind:
    api_version: str
    kind: str
    plural: str
    # A status with which Kueue considers the job active.
    active: Object = field(default_factory=dict)
    # Dotted paths below `spec`, or None if the kind lacks the field.
    suspend: str | None = "suspend"
    managed_by: str | None = "managedBy"

    def build_crd(self) -> Object:
        group, version = self.api_version.split("/")
        return build_crd(group, self.kind, self.plural, [version])


def _build_kubeflow_kind(version: str, kind: str) -> SandboxJobKind:
    active = {"replicaStatuses": {"Master": {"active": 1}, "Worker": {"active": 2}}}
    plural = kind.lower() + "s"
    return SandboxJobKind(
        f"kubeflow.org/{version}", kind, plural, active, "runPolicy.suspend", "runPolicy.managedBy"
    )


def _build_condition_status(name: str, status: str = "True") -> Object:
    return {"conditions": [{"type": name, "status": status, "reason": "Running", "message": ""}]}


_REPLICATED_JOB_STATUSES = [
    {"name": "main", "active": 1, "ready": 1, "succeeded": 0, "failed": 0, "suspended": 0}
]

KINDS = {
    kind.kind: kind
    for kind in (
        SandboxJobKind("batch/v1", "Job", "jobs", {"active": 1, "ready": 1}),
        SandboxJobKind("v1", "Pod", "pods", {"phase": "Running"}, None, None),
        SandboxJobKind("apps/v1", "StatefulSet", "statefulsets", {}, None, None),
        SandboxJobKind(
            "jobset.x-k8s.io/v1alpha2",
            "JobSet",
            "jobsets",
            {"replicatedJobsStatus": _REPLICATED_JOB_STATUSES},
        ),
        *(
            _build_kubeflow_kind("v1", kind)
            for kind in ("TFJob", "PyTorchJob", "PaddleJob", "XGBoostJob", "JAXJob")
        ),
        _build_kubeflow_kind("v2beta1", "MPIJob"),
        SandboxJobKind(
            "trainer.kubeflow.org/v1alpha1", "TrainJob", "trainjobs", {"jobsStatus": _REPLICATED_JOB_STATUSES}
        ),
        SandboxJobKind("ray.io/v1", "RayJob", "rayjobs", {"jobDeploymentStatus": "Running"}),
        SandboxJobKind("ray.io/v1", "RayCluster", "rayclusters", {"state": "ready"}),
        SandboxJobKind(
            "ray.io/v1",
            "RayService",
            "rayservices",
            _build_condition_status("Ready"),
            "rayClusterConfig.suspend",
        ),
        SandboxJobKind(
            "workload.codeflare.dev/v1beta2",
            "AppWrapper",
            "appwrappers",
            _build_condition_status("QuotaReserved"),
        ),
        SandboxJobKind(
            "sparkoperator.k8s.io/v1beta2",
            "SparkApplication",
            "sparkapplications",
            {"applicationState": {"state": "RUNNING"}},
        ),
        SandboxJobKind("leaderworkerset.x-k8s.io/v1", "LeaderWorkerSet", "leaderworkersets", {}, None, None),
        SandboxJobKind(
            "tekton.dev/v1",
            "PipelineRun",
            "pipelineruns",
            _build_condition_status("Succeeded", "Unknown"),
            None,
        ),
    )
}
JOB = KINDS["Job"]


def build_pod_spec(requests: dict[str, str] | None = None) -> Object:
    quantities = requests or {"cpu": "1"}
    # Kubernetes requires a limit for a requested GPU.
    resources = {"requests": dict(quantities), "limits": dict(quantities)}
    return {
        "restartPolicy": "Never",
        "containers": [{"name": "main", "image": "busybox", "resources": resources}],
    }


def build_job(
    name: str,
    namespace: str = "default",
    kind: SandboxJobKind = JOB,
    *,
    pods: int = 1,
    requests: dict[str, str] | None = None,
    queue: str = LOCAL_QUEUE,
    labels: dict[str, str] | None = None,
    annotations: dict[str, str] | None = None,
) -> Object:
    """Build a job as its user submits it to the manager: suspended, and managed by MultiKueue."""
    spec: Object = {}
    if kind.kind == "Job":
        spec = {"parallelism": pods, "completions": pods, "template": {"spec": build_pod_spec(requests)}}
    elif kind.kind == "Pod":
        spec = build_pod_spec(requests)
    elif kind.kind == "StatefulSet":
        template = {
            "metadata": {"labels": {"app": name}},
            "spec": build_pod_spec(requests) | {"restartPolicy": "Always"},
        }
        spec = {"replicas": pods, "selector": {"matchLabels": {"app": name}}, "template": template}
    _set_field(spec, kind.suspend, True)
    _set_field(spec, kind.managed_by, MULTIKUEUE)
    metadata = {
        "name": name,
        "namespace": namespace,
        "labels": {f"{KUEUE}/queue-name": queue, **(labels or {})},
        "annotations": dict(annotations or {}),
    }
    return {"apiVersion": kind.api_version, "kind": kind.kind, "metadata": metadata, "spec": spec}


def build_pod_group(
    name: str, namespace: str = "default", *, pods: int = 2, requests: dict[str, str] | None = None
) -> list[Object]:
    """Build plain pods that share one Workload, which is named after the group."""
    labels, annotations = {POD_GROUP: name}, {f"{KUEUE}/pod-group-total-count": str(pods)}
    return [
        build_job(
            f"{name}-{n}", namespace, KINDS["Pod"], requests=requests, labels=labels, annotations=annotations
        )
        for n in range(pods)
    ]


def build_mirror_job(
    original: Object, workload: str, origin: str, kind: SandboxJobKind = JOB, link: Link = "annotation"
) -> Object:
    """Build the running mirror of `original`. Before 0.18, Kueue links it to its Workload with a label."""
    source = original["metadata"]
    metadata = {
        "name": source["name"],
        "namespace": source["namespace"],
        "labels": source.get("labels", {}) | {ORIGIN: origin},
        "annotations": dict(source.get("annotations", {})),
    }
    if kind.kind != "LeaderWorkerSet":
        metadata[f"{link}s"][PREBUILT] = workload
    if kind.kind in ("StatefulSet", "LeaderWorkerSet") and "uid" in source:
        metadata["annotations"][f"{ORIGIN}-uid"] = source["uid"]
    spec = deepcopy(original["spec"])
    if kind.kind == "Job":
        # These fields contain the manager Job's UID.
        spec.pop("selector", None)
        spec["template"].pop("metadata", None)
    _set_field(spec, kind.suspend, False)
    _set_field(spec, kind.managed_by, None)
    return {"apiVersion": kind.api_version, "kind": kind.kind, "metadata": metadata, "spec": spec}


def build_suspend_patch(kind: SandboxJobKind, suspended: bool) -> Object:
    """Build the merge patch that suspends or resumes a job."""
    spec: Object = {}
    _set_field(spec, kind.suspend, suspended)
    return {"spec": spec}


def _set_field(spec: Object, path: str | None, value: object) -> None:
    if path is None:
        return
    *parents, last = path.split(".")
    for parent in parents:
        spec = spec.setdefault(parent, {})
    if value is None:
        spec.pop(last, None)
    else:
        spec[last] = value

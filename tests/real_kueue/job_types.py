"""A minimal valid job of every type that MultiKueue dispatches, and the statuses of its operator."""

from collections.abc import Callable
from dataclasses import dataclass, field

from mkgc.sandbox import jobs, workloads
from mkgc.sandbox.crds import KUEUE
from mkgc.sandbox.jobs import KINDS, MULTIKUEUE


@dataclass(frozen=True)
class JobType:
    name: str
    kind: str
    # (name, namespace) -> the objects that a user creates on the manager.
    build: Callable
    # The number of pods on the worker while the job runs.
    pod_count: int = 0
    # Part of the manager job's status while the job runs.
    running: dict = field(default_factory=dict)
    # A service never completes: its user deletes it.
    is_service: bool = False
    # With these, a script writes the mirror job's status instead of an operator.
    suspended: dict | None = None
    succeeded: dict | None = None


def _build_template(restart_policy="Never", container_name="main"):
    spec = jobs.build_pod_spec() | {"restartPolicy": restart_policy}
    spec["containers"][0]["name"] = container_name
    return {"spec": spec}


def _create_builder(kind, spec=None, **options):
    def build(name, namespace):
        job = jobs.build_job(name, namespace, KINDS[kind], **options)
        # `spec` has no `suspend`: Kueue's webhook sets the field that the release uses for this kind.
        return [job if spec is None else job | {"spec": spec}]

    return build


def _build_deployment(name, namespace):
    stateful_set = jobs.build_job(name, namespace, KINDS["StatefulSet"])
    return [stateful_set | {"kind": "Deployment"}]


def _build_elastic_job(name, namespace):
    job = jobs.build_job(name, namespace, pods=2, annotations={f"{KUEUE}/elastic-job": "true"})
    job["spec"]["parallelism"] = 1
    return [job]


def _build_conditions(**statuses):
    fields = {"reason": "Scripted", "message": "", "lastTransitionTime": workloads.format_timestamp()}
    return {"conditions": [{"type": name, "status": status, **fields} for name, status in statuses.items()]}


def _build_kubeflow_type(kind, specs_field, *replica_types):
    def build_status(active_count, **conditions):
        replica_statuses = {name: {"active": active_count} for name in replica_types}
        return _build_conditions(**conditions) | {"replicaStatuses": replica_statuses}

    replica_specs = {name: {"replicas": 1, "template": _build_template()} for name in replica_types}
    return JobType(
        kind,
        kind,
        _create_builder(kind, {specs_field: replica_specs}),
        running=build_status(1, Running="True"),
        suspended=build_status(0, Suspended="True"),
        succeeded=build_status(0, Succeeded="True"),
    )


_JOB_TEMPLATE = {"spec": {"template": _build_template()}}
_RAY_GROUP = {"rayStartParams": {}, "template": _build_template("Always")}
_RAY_CLUSTER = {
    "headGroupSpec": _RAY_GROUP,
    "workerGroupSpecs": [_RAY_GROUP | {"groupName": "workers", "replicas": 1, "maxReplicas": 1}],
}
_RAY_SERVICE = {
    "serveConfigV2": "applications: [{name: main, import_path: 'main:app'}]",
    # A pod without a Node is otherwise no endpoint, and a RayService without endpoints is not Ready.
    "serveService": {"spec": {"publishNotReadyAddresses": True}},
    "upgradeStrategy": {"type": "None"},
    "rayClusterConfig": _RAY_CLUSTER,
}
_WRAPPED_POD = {"apiVersion": "v1", "kind": "Pod", "metadata": {"name": "wrapped"}, **_build_template()}
_SPARK_ROLE = {"cores": 1, "coreRequest": "1", "memory": "512m"}
_SPARK_APPLICATION = {
    "type": "Scala",
    "mode": "cluster",
    "sparkVersion": "4.0.0",
    "image": "spark",
    "mainApplicationFile": "local:///main.jar",
    "driver": _SPARK_ROLE,
    "executor": _SPARK_ROLE | {"instances": 1},
}

TRAINING_RUNTIME = {
    "kind": "ClusterTrainingRuntime",
    "metadata": {"name": "plain"},
    "spec": {
        "mlPolicy": {"numNodes": 1},
        "template": {
            "spec": {
                "replicatedJobs": [
                    {
                        "name": "node",
                        "template": {
                            "metadata": {
                                "labels": {"trainer.kubeflow.org/trainjob-ancestor-step": "trainer"}
                            },
                            "spec": {"template": _build_template(container_name="node")},
                        },
                    }
                ]
            }
        },
    },
}

JOB_TYPES = [
    JobType("Job", "Job", _create_builder("Job"), 1, {"active": 1}),
    JobType("elastic-Job", "Job", _build_elastic_job, 2, {"active": 2}),
    JobType("Pod", "Pod", _create_builder("Pod"), 1, {"phase": "Running"}),
    JobType("pod-group", "Pod", jobs.build_pod_group, 2, {"phase": "Running"}),
    JobType("Deployment", "Deployment", _build_deployment, 1, is_service=True),
    JobType("StatefulSet", "StatefulSet", _create_builder("StatefulSet", pods=2), 2, is_service=True),
    JobType(
        "JobSet",
        "JobSet",
        _create_builder("JobSet", {"replicatedJobs": [{"name": "main", "template": _JOB_TEMPLATE}]}),
        1,
        {"replicatedJobsStatus": [{"active": 1}]},
    ),
    JobType(
        "LeaderWorkerSet",
        "LeaderWorkerSet",
        _create_builder(
            "LeaderWorkerSet",
            {"replicas": 2, "leaderWorkerTemplate": {"size": 2, "workerTemplate": _build_template("Always")}},
        ),
        4,
        is_service=True,
    ),
    JobType(
        "TrainJob",
        "TrainJob",
        _create_builder("TrainJob", {"runtimeRef": {"name": "plain"}, "managedBy": MULTIKUEUE}),
        1,
        {"jobsStatus": [{"active": 1}]},
    ),
    JobType(
        "RayJob",
        "RayJob",
        _create_builder(
            "RayJob",
            {
                "entrypoint": "true",
                "submissionMode": "HTTPMode",
                "shutdownAfterJobFinishes": True,
                "rayClusterSpec": _RAY_CLUSTER,
            },
        ),
        2,
        {"jobDeploymentStatus": "Running"},
    ),
    JobType(
        "RayCluster",
        "RayCluster",
        _create_builder("RayCluster", _RAY_CLUSTER),
        2,
        {"state": "ready"},
        is_service=True,
    ),
    JobType(
        "RayService",
        "RayService",
        _create_builder("RayService", _RAY_SERVICE),
        2,
        {"conditions": [{"type": "Ready", "status": "True"}]},
        is_service=True,
    ),
    _build_kubeflow_type("TFJob", "tfReplicaSpecs", "Chief", "Worker"),
    _build_kubeflow_type("PyTorchJob", "pytorchReplicaSpecs", "Master", "Worker"),
    _build_kubeflow_type("PaddleJob", "paddleReplicaSpecs", "Master", "Worker"),
    _build_kubeflow_type("XGBoostJob", "xgbReplicaSpecs", "Master", "Worker"),
    _build_kubeflow_type("JAXJob", "jaxReplicaSpecs", "Worker"),
    _build_kubeflow_type("MPIJob", "mpiReplicaSpecs", "Launcher", "Worker"),
    JobType(
        "AppWrapper",
        "AppWrapper",
        _create_builder("AppWrapper", {"components": [{"template": _WRAPPED_POD}]}),
        running=_build_conditions(QuotaReserved="True") | {"phase": "Running"},
        suspended=_build_conditions(QuotaReserved="False") | {"phase": "Suspended"},
        succeeded=_build_conditions(QuotaReserved="False") | {"phase": "Succeeded"},
    ),
    JobType(
        "SparkApplication",
        "SparkApplication",
        _create_builder("SparkApplication", _SPARK_APPLICATION),
        running={"applicationState": {"state": "RUNNING"}, "driverInfo": {}},
        suspended={"applicationState": {"state": "SUSPENDED"}, "driverInfo": {}},
        succeeded={"applicationState": {"state": "COMPLETED"}, "driverInfo": {}},
    ),
    JobType(
        "PipelineRun",
        "PipelineRun",
        _create_builder("PipelineRun", {"pipelineRef": {"name": "main"}, "managedBy": MULTIKUEUE}),
        running={"conditions": [{"type": "Succeeded", "status": "Unknown"}]},
        succeeded={"conditions": [{"type": "Succeeded", "status": "True"}]},
    ),
]

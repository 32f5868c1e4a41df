"""The job operators that the suite supports, and how to run a release of each."""

from dataclasses import dataclass
from pathlib import Path

from mkgc.sandbox.crds import load_crds
from tests.real_kueue.controller import ControllerProcess


@dataclass(frozen=True)
class Operator:
    """Paths are relative to the config directory of a release."""

    crd_directory: str
    # Each kind whose CRD is installed -> the name of Kueue's integration for it, if any.
    kinds: dict[str, str | None]
    # If False, a script writes the jobs' status instead.
    needs_binary: bool = False
    manager_config: str | None = None
    webhook_manifest: str | None = None


OPERATORS = {
    "jobset": Operator(
        "components/crd/bases",
        {"JobSet": "jobset.x-k8s.io/jobset"},
        needs_binary=True,
        manager_config="components/manager/controller_manager_config.yaml",
        webhook_manifest="components/webhook/manifests.yaml",
    ),
    "lws": Operator(
        "crd/bases",
        {
            "LeaderWorkerSet": "leaderworkerset.x-k8s.io/leaderworkerset",
            "DisaggregatedSet": None,
            "DisaggregatedSetRoleScaler": None,
        },
        needs_binary=True,
        manager_config="manager/controller_manager_config.yaml",
        webhook_manifest="webhook/manifests.yaml",
    ),
    "trainer": Operator(
        "crds",
        {
            "TrainJob": "trainer.kubeflow.org/trainjob",
            "TrainingRuntime": None,
            "ClusterTrainingRuntime": None,
        },
        needs_binary=True,
        manager_config="manager/controller_manager_config.yaml",
        webhook_manifest="webhook/manifests.yaml",
    ),
    "kuberay": Operator(
        "crd/bases",
        {kind: f"ray.io/{kind.lower()}" for kind in ("RayJob", "RayCluster", "RayService")},
        needs_binary=True,
    ),
    "training-operator": Operator(
        "crds",
        {
            kind: f"kubeflow.org/{kind.lower()}"
            for kind in ("TFJob", "PyTorchJob", "PaddleJob", "XGBoostJob", "JAXJob")
        },
    ),
    "mpi-operator": Operator(".", {"MPIJob": "kubeflow.org/mpijob"}),
    "appwrapper": Operator("crd/bases", {"AppWrapper": "workload.codeflare.dev/appwrapper"}),
    "spark-operator": Operator("crd/bases", {"SparkApplication": "sparkoperator.k8s.io/sparkapplication"}),
    "tekton": Operator("300-crds", {"PipelineRun": None}),
}


@dataclass
class OperatorRelease:
    name: str
    config_directory: Path
    binary: Path | None
    # KubeRay's HTTP proxy, which stands in for every Ray dashboard.
    dashboard_url: str

    def __post_init__(self):
        self.operator = OPERATORS[self.name]
        crds = load_crds(self.config_directory / self.operator.crd_directory)
        self.crds = [crd for crd in crds if crd["spec"]["names"]["kind"] in self.operator.kinds]
        for crd in self.crds:
            # A conversion webhook names a Service that does not exist here.
            crd["spec"].pop("conversion", None)

    async def start(self, cluster, client):
        """Run the operator on `cluster`, if the release has a binary."""
        if not self.binary:
            return
        operator, directory = self.operator, self.config_directory
        webhook_manifest = operator.webhook_manifest and directory / operator.webhook_manifest
        process = ControllerProcess(self.name, cluster, self.binary, webhook_manifest)
        if self.name == "kuberay":
            await process.start(
                client,
                f"--health-probe-bind-address={process.health_address}",
                "--metrics-addr=0",
                "--enable-leader-election=false",
                # This gate requires the Gateway API's CRDs.
                "--feature-gates=RayServiceIncrementalUpgrade=false",
                env={"HTTP_PROXY": self.dashboard_url},
            )
        else:
            await process.start(client, process.write_config(directory / operator.manager_config))


def parse_releases(config_options, binary_options, dashboard_url):
    """Load the releases that the NAME=PATH values of --operator-config and --operator-binary specify."""
    directories = _parse_paths("--operator-config", config_options)
    binaries = _parse_paths("--operator-binary", binary_options)
    expected = {name for name in directories if OPERATORS[name].needs_binary}
    if missing := expected - binaries.keys():
        raise ValueError(f"--operator-binary is required for {', '.join(sorted(missing))}")
    if unexpected := binaries.keys() - expected:
        raise ValueError(
            f"--operator-binary {', '.join(sorted(unexpected))}: "
            "the operator has no --operator-config, or the suite runs a script instead of it"
        )
    if "trainer" in directories and "jobset" not in directories:
        raise ValueError("the operator trainer requires the operator jobset")
    return [
        OperatorRelease(name, path, binaries.get(name), dashboard_url) for name, path in directories.items()
    ]


def _parse_paths(option, values):
    paths = {}
    for value in values:
        name, _, path = value.partition("=")
        if name not in OPERATORS or not path:
            raise ValueError(f"{option} {value}: expected NAME=PATH, with NAME in {', '.join(OPERATORS)}")
        paths[name] = Path(path).expanduser()
        if not paths[name].exists():
            raise ValueError(f"{option} {value}: {path} does not exist")
    return paths

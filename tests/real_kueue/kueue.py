"""Runs a Kueue binary on each cluster of a sandbox, with the configuration that its release ships."""

import asyncio

from mkgc.sandbox.crds import load_crds
from mkgc.sandbox.fake_kueue import open_fake_kueue
from mkgc.sandbox.jobs import LOCAL_QUEUE
from mkgc.sandbox.workloads import CHECK, CLUSTER_QUEUE, is_condition_true
from tests.real_kueue.controller import ControllerProcess
from tests.support.waiting import wait_until

CPU_QUOTAS = {"manager": 100_000, "worker": 10_000}
PIPELINE_RUN = "PipelineRun.v1.tekton.dev"
_USER_NAMESPACES = {
    "matchExpressions": [
        {"key": "kubernetes.io/metadata.name", "operator": "NotIn", "values": ["kube-system", "kueue-system"]}
    ]
}


class Kueue:
    """The Kueue controller of one cluster. `releases` are the operators whose integrations it enables."""

    def __init__(self, cluster, binary, config_directory, releases=()):
        self.cluster = cluster
        self._shipped_config = config_directory / "components/manager/controller_manager_config.yaml"
        webhook_manifest = config_directory / "components/webhook/manifests.yaml"
        self._process = ControllerProcess("kueue", cluster, binary, webhook_manifest)
        self._kinds = {kind: name for release in releases for kind, name in release.operator.kinds.items()}
        self.external_frameworks = [{"name": PIPELINE_RUN}] if "PipelineRun" in self._kinds else None
        self.crds = load_crds(config_directory / "components/crd/bases")
        patches = config_directory.glob("components/crd/patches/*")
        converted_plurals = {path.stem.removeprefix("webhook_in_") for path in patches}
        for crd in self.crds:
            if len(crd["spec"]["versions"]) > 1 and crd["spec"]["names"]["plural"] in converted_plurals:
                client_config = self._process.build_client_config("/convert")
                webhook = {"conversionReviewVersions": ["v1"], "clientConfig": client_config}
                crd["spec"]["conversion"] = {"strategy": "Webhook", "webhook": webhook}
        stored = {v["name"] for crd in self.crds for v in crd["spec"]["versions"] if v["storage"]}
        self.is_before_0_16 = "v1beta2" not in stored

    async def start(self, client):
        """Start Kueue if it is stopped."""
        gates = ["VisibilityOnDemand=false"]
        if self.is_before_0_16:
            gates += ["MultiKueue=true", "MultiKueueBatchJobWithManagedBy=true"]
        else:
            gates += ["ElasticJobsViaWorkloadSlices=true"]
        if "SparkApplication" in self._kinds:
            gates += ["SparkApplicationIntegration=true"]
        await self._process.start(client, self._write_config(), f"--feature-gates={','.join(gates)}")

    async def stop(self, client):
        await self._process.stop(client)

    def _write_config(self):
        frameworks = ["batch/job", "pod", *filter(None, self._kinds.values())]
        if not self.is_before_0_16:
            frameworks += ["deployment", "statefulset"]
        integrations = {"frameworks": frameworks}
        overrides = {"namespace": "kueue-system", "integrations": integrations}
        # The namespace selector of the pod integration has moved between releases.
        if "managedJobsNamespaceSelector" in self._shipped_config.read_text():
            overrides["managedJobsNamespaceSelector"] = _USER_NAMESPACES
        else:
            integrations["podOptions"] = {"namespaceSelector": _USER_NAMESPACES}
        if self.external_frameworks:
            integrations["externalFrameworks"] = [PIPELINE_RUN]
            overrides["multiKueue"] = {"externalFrameworks": self.external_frameworks}
        return self._process.write_config(self._shipped_config, **overrides)


async def install(sandbox, binary, config_directory, releases=(), extra_controllers=()):
    """Start Kueue and the operators on every cluster, and set up MultiKueue. Return the manager's Kueue."""
    kueues = [Kueue(cluster, binary, config_directory, releases) for cluster in sandbox.clusters]
    async with open_fake_kueue(sandbox) as fleet:

        async def start_cluster(kueue, client):
            await client.create_namespace("kueue-system")
            await client.install([*kueue.crds, *(crd for release in releases for crd in release.crds)])
            kueue.cluster.start_controllers(*extra_controllers)
            await asyncio.gather(
                kueue.start(client), *(release.start(kueue.cluster, client) for release in releases)
            )
            await client.apply({"kind": "ResourceFlavor", "metadata": {"name": "default"}})

        await asyncio.gather(*map(start_cluster, kueues, fleet.clients, strict=True))
        await fleet.configure(user="kueue")
        await fleet.write_configmap(externalFrameworks=kueues[0].external_frameworks)
        await add_queues(fleet, "default")
    for worker in sandbox.workers:
        sandbox.write(f"{worker.name}.kubeconfig", worker.build_kubeconfig())
    return kueues[0]


async def apply_cluster_queue(client, name, checks):
    """Create or update a ClusterQueue, and wait until it is active. Only the manager's has `checks`."""
    quotas = {"cpu": CPU_QUOTAS["manager" if checks else "worker"], "memory": "1Ti"}
    resources = [{"name": resource, "nominalQuota": quota} for resource, quota in quotas.items()]
    spec = {
        "namespaceSelector": {},
        "preemption": {"withinClusterQueue": "LowerPriority"},
        "resourceGroups": [
            {"coveredResources": list(quotas), "flavors": [{"name": "default", "resources": resources}]}
        ],
    }
    if checks:
        spec["admissionChecksStrategy"] = {"admissionChecks": [{"name": check} for check in checks]}
    queue = await client.apply({"kind": "ClusterQueue", "metadata": {"name": name}, "spec": spec})

    async def is_active():
        return is_condition_true(await client.read(queue), "Active")

    await wait_until(is_active, timeout=60)


async def add_queues(fleet, namespace, cluster_queue=CLUSTER_QUEUE):
    """Create `namespace`, its LocalQueue and the ClusterQueue `cluster_queue` on every cluster."""
    await fleet.create_namespace(namespace)
    metadata = {"name": LOCAL_QUEUE, "namespace": namespace}
    for client in fleet.clients:
        await apply_cluster_queue(client, cluster_queue, [CHECK] if client is fleet.manager else [])
        await client.apply(
            {"kind": "LocalQueue", "metadata": metadata, "spec": {"clusterQueue": cluster_queue}}
        )

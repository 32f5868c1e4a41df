"""These tests run only if --kueue-binary and --kueue-config specify a Kueue release."""

import asyncio
from contextlib import AsyncExitStack
from pathlib import Path

import pytest

from mkgc.errors import MkgcError
from mkgc.sandbox.servers import Sandbox
from tests.real_kueue.job_types import JOB_TYPES, TRAINING_RUNTIME
from tests.real_kueue.kueue import add_queues, install
from tests.real_kueue.operators import parse_releases
from tests.real_kueue.ray_dashboard import serve_ray_dashboard
from tests.support.fleet import Fleet

# KubeRay reads the EndpointSlices of a RayService.
_EXTRA_CONTROLLERS = ("deployment", "replicaset", "statefulset", "endpointslice")


@pytest.fixture(scope="package")
def ray_dashboard():
    with serve_ray_dashboard() as dashboard:
        yield dashboard


@pytest.fixture(scope="package")
def kueue(request, ray_dashboard):
    """The manager's Kueue. Every test of the package uses the same clusters."""
    get_option = request.config.getoption
    binary, config_directory = get_option("--kueue-binary"), get_option("--kueue-config")
    if not (binary and config_directory):
        pytest.skip("requires --kueue-binary and --kueue-config")
    try:
        releases = parse_releases(
            get_option("--operator-config"), get_option("--operator-binary"), ray_dashboard.url
        )
    except (ValueError, MkgcError) as error:
        pytest.exit(str(error), pytest.ExitCode.USAGE_ERROR)
    with Sandbox() as sandbox:
        yield asyncio.run(
            install(sandbox, Path(binary), Path(config_directory), releases, _EXTRA_CONTROLLERS)
        )


@pytest.fixture
async def fleet(kueue, tmp_path):
    """Has a namespace and a ClusterQueue of its own, with one name."""
    sandbox = kueue.cluster.sandbox
    async with AsyncExitStack() as stack:
        clients = [await stack.enter_async_context(cluster.connect()) for cluster in sandbox.clusters]
        fleet = Fleet(sandbox, clients, tmp_path, stack)
        await kueue.start(fleet.manager)
        for worker in sandbox.workers:
            await fleet.register(worker.name, worker.build_kubeconfig("kueue"))
        await fleet.use_workers(fleet.workers)
        await add_queues(fleet, fleet.namespace, fleet.namespace)
        for cluster in sandbox.clusters:
            cluster.api_audit_log.discard_entries()
        yield fleet


@pytest.fixture
async def job_types(fleet, kueue):
    """The built-in job types, and those of the operators that the options specify."""
    if kueue.is_before_0_16:
        pytest.skip("requires Kueue 0.16 or later")
    if "TrainJob" in fleet.manager.resources:
        await asyncio.gather(*(client.apply(TRAINING_RUNTIME) for client in fleet.clients))
    return [job_type for job_type in JOB_TYPES if job_type.kind in fleet.manager.resources]


@pytest.fixture
def daemon_flags(fleet):
    """Give mkgc a user of its own on the workers, so that the API servers' audit logs show its writes."""
    return ["--kubeconfigs", fleet.sandbox.directory, "--namespace", fleet.namespace]

"""A manager and a worker, each with one node, shared by all tests of this package."""

import asyncio
import os
import subprocess
import tempfile
from pathlib import Path

import pytest

from mkgc.sandbox.fake_kueue import open_fake_kueue
from mkgc.sandbox.servers import Sandbox
from tests.e2e import jobs, shell
from tests.e2e.images import ARCHIVE_NAMES
from tests.e2e.node import HOST_ADDRESS, start_node
from tests.real_kueue import kueue as real_kueue

# Only the launcher sets it. Outside its namespaces a kubelet would reconfigure the machine.
IMAGE_DIRECTORY = os.environ.get("E2E_IMAGE_DIRECTORY")
collect_ignore_glob = [] if IMAGE_DIRECTORY else ["test_*.py"]


@pytest.fixture(scope="package")
def sandbox():
    assert os.statvfs("/proc/sys").f_flag & os.ST_RDONLY, "not isolated: run `make e2e`"
    subprocess.run(["ip", "address", "add", f"{HOST_ADDRESS}/32", "dev", "lo"], check=True)
    sandbox = Sandbox(workers=1, manager_port=443)
    certificate, key = sandbox.authority.issue_server_certificate(HOST_ADDRESS).write(
        Path(tempfile.mkdtemp()), "service"
    )
    sandbox.flags = [
        "--bind-address=0.0.0.0",
        f"--tls-sni-cert-key={certificate},{key}:{HOST_ADDRESS}",
        "--enable-admission-plugins=ServiceAccount",
        # No node lifecycle controller runs to remove the not-ready taint.
        "--disable-admission-plugins=TaintNodesByCondition",
        # By default a projected token is valid for a year, and would never be reported as expiring.
        "--service-account-extend-token-expiration=false",
        "--kubelet-preferred-address-types=InternalIP",
    ]
    with sandbox, pytest.MonkeyPatch.context() as monkeypatch:
        for cluster in sandbox.clusters:
            cluster.url = f"https://{HOST_ADDRESS}:{cluster.port}"
        monkeypatch.setitem(
            shell.VARIABLES, "KUBECONFIG", sandbox.write("admin", sandbox.build_kubeconfig("admin"))
        )
        mkgc_archive, busybox_archive = (Path(IMAGE_DIRECTORY) / name for name in ARCHIVE_NAMES)
        start_node(sandbox.manager, 0, [busybox_archive, mkgc_archive])
        start_node(sandbox.workers[0], 1, [busybox_archive])
        yield sandbox


@pytest.fixture(scope="package")
def manager_kueue(request, sandbox):
    """The manager's real Kueue, or None if no --kueue-binary is given."""
    binary, config = (request.config.getoption(name) for name in ("--kueue-binary", "--kueue-config"))
    if binary:
        assert config, "--kueue-binary requires --kueue-config"
        return asyncio.run(real_kueue.install(sandbox, Path(binary), Path(config)))

    async def install_fake_kueue():
        async with open_fake_kueue(sandbox) as kueue:
            await kueue.install()
            await kueue.configure(user="kueue")

    asyncio.run(install_fake_kueue())
    for cluster in sandbox.clusters:
        cluster.start_controllers()
    return None


@pytest.fixture(scope="package")
def submissions(sandbox, manager_kueue):
    """The running jobs by name. A real Kueue dispatches them, and is then stopped so that rejections leak."""

    async def start_jobs():
        async with open_fake_kueue(sandbox) as kueue:
            start_job = jobs.start_with_real_kueue if manager_kueue else jobs.start_with_fake_kueue
            started = await asyncio.gather(*(start_job(kueue, name) for name in jobs.JOB_NAMES))
            if manager_kueue:
                await manager_kueue.stop(kueue.manager)
            return {submission.name: submission for submission in started}

    return asyncio.run(start_jobs())


@pytest.fixture
async def kueue(sandbox, submissions):
    async with open_fake_kueue(sandbox) as fake_kueue:
        yield fake_kueue


@pytest.fixture(autouse=True)
def print_diagnostics_on_failure(request, sandbox):
    yield
    if request.session.testsfailed:
        for path in sorted(sandbox.directory.glob("*-node.log")):
            print(f"--- {path.name}\n{path.read_text(errors='replace')[-4000:]}")
        for command in (
            "kubectl --context worker1 get nodes,pods,events --all-namespaces | grep -v Normal",
            "kubectl -n mkgc get nodes,pods,pvc,leases,events",
            "kubectl -n mkgc logs -l app.kubernetes.io/name=mkgc --prefix --tail=15",
        ):
            print(f"--- {command}\n{shell.run_shell(f'{command} 2>&1 || true')}")

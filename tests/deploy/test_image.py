"""The built image, started as OpenShift would start the chart's pod. It needs root and buildah.

buildah build -t mkgc . && TEST_IMAGE=localhost/mkgc make test ARGS=tests/deploy/test_image.py
"""

import json
import os
import shlex
import shutil
from base64 import b64encode
from pathlib import Path

import aiohttp
import pytest

from mkgc import __version__
from mkgc.kube.kubeconfig import SERVICE_ACCOUNT
from mkgc.sandbox.processes import get_free_port
from tests.deploy.chart import run_program
from tests.deploy.release import Release, list_forbidden_requests
from tests.support.commands import select_records
from tests.support.waiting import wait_until

IMAGE = os.environ.get("TEST_IMAGE")
UID = 1000730000

pytestmark = pytest.mark.skipif(not IMAGE, reason="TEST_IMAGE names no image")


@pytest.fixture(scope="module")
def config():
    return json.loads(run_program("buildah", "inspect", "--type", "image", IMAGE))["OCIv1"]["config"]


@pytest.fixture(scope="module")
def root():
    container = run_program("buildah", "from", "--pull-never", IMAGE).strip()
    yield Path(run_program("buildah", "mount", container).strip())
    run_program("buildah", "rm", container)


def build_chroot_command(root, volumes, command):
    """A command line that runs `command` as UID in a read-only `root`, which `buildah run` cannot do."""
    steps = [["mount", "--bind", "-o", "ro", root, root]]
    for path, directory in volumes.items():
        target = root / Path(path.replace("/var/run/", "/run/")).relative_to("/")
        target.mkdir(parents=True, exist_ok=True)
        steps.append(["mount", "--rbind", directory, target])
    steps.append(["exec", shutil.which("chroot"), f"--userspec={UID}:0", "--groups=0", root, *command])
    script = " && ".join(shlex.join(map(str, step)) for step in steps)
    return [shutil.which("unshare"), "--mount", "sh", "-c", script]


def test_image_is_labelled_is_not_root_and_has_no_installer(config, root):
    assert config["User"] == "65532:65532"
    assert config["Labels"]["org.opencontainers.image.version"] == __version__
    [packages] = root.glob("opt/mkgc/lib/*/site-packages")
    assert not {path.name for path in packages.iterdir()} & {"pip", "rattler", "hatchling", "pytest"}


async def test_image_collects_as_an_arbitrary_uid_with_a_read_only_root(fleet, config, root):
    release, port = Release(fleet), get_free_port()
    await release.install({"dryRun": False, "openshift": True, "port": port})
    installed, mounts = await release.get_installed_manifests(), {}
    for mount in [
        *installed.container["volumeMounts"],
        {"name": "account", "mountPath": str(SERVICE_ACCOUNT)},
    ]:
        mounts[mount["mountPath"]] = directory = fleet.directory / "volumes" / mount["name"]
        directory.mkdir(parents=True)
        directory.chmod(0o770 if mount["name"] == "audit" else 0o750)
    volumes = directory.parent
    (volumes / "settings/settings.yaml").write_text(installed.settings_file)
    (volumes / "account/token").write_text(await release.create_token())
    (volumes / "account/namespace").write_text(release.namespace)
    (volumes / "account/ca.crt").write_bytes(fleet.sandbox.authority.certificate)
    env = dict(variable.split("=", 1) for variable in config["Env"])
    env |= installed.variables
    env |= {
        "KUBERNETES_SERVICE_HOST": "127.0.0.1",
        "KUBERNETES_SERVICE_PORT": str(fleet.get_cluster("manager").port),
    }

    # A client key has to pass through TMPDIR.
    pair = fleet.sandbox.authority.issue_client_certificate("mkgc", "system:masters")
    user = {
        "client-certificate-data": b64encode(pair.certificate).decode(),
        "client-key-data": b64encode(pair.key).decode(),
    }
    await fleet.register("worker1", fleet.get_cluster("worker1").build_kubeconfig(user))
    job = await fleet.start("train")
    await fleet.reject(job)
    await fleet.reset(job)

    def list_events():
        lines = "".join(path.read_text() for path in (volumes / "audit").glob("*.jsonl"))
        return {record["event"] for record in select_records(lines)}

    command = [*config["Entrypoint"], *installed.container["args"]]
    argv = build_chroot_command(root, mounts | {"/proc": "/proc", "/dev": "/dev"}, command)
    process = fleet.sandbox.processes.spawn("image", *argv, env=env)
    try:
        await wait_until(lambda: {"leading", "deleted", "quota_released"} - list_events(), set(), timeout=60)
        await fleet.wait_until_collected(job)
        for probe in ("startupProbe", "livenessProbe", "readinessProbe"):
            path = installed.container[probe]["httpGet"]["path"]
            async with aiohttp.request("GET", f"http://127.0.0.1:{port}{path}") as response:
                assert response.status == 200
        proc_directory = Path(f"/proc/{process.pid}")
        assert f"Uid:\t{UID}\t" in (proc_directory / "status").read_text()
        assert os.statvfs(proc_directory / "root").f_flag & os.ST_RDONLY
        process.terminate()
        assert process.wait(15) == 0
    finally:
        process.kill()
        process.wait()
        print(fleet.sandbox.processes.get_log_path("image").read_text())
    assert "stopped" in list_events()
    assert list_forbidden_requests(fleet, "manager", release.user) == set()

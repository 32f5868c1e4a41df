"""The end-to-end test's isolation: it can change nothing outside, and leaves nothing behind."""

import signal
import subprocess
import sys
from pathlib import Path

import pytest

from tests.deploy.chart import ROOT
from tests.e2e import isolation
from tests.e2e.processes import list_processes
from tests.support.waiting import wait_until

MISSING_REQUIREMENT = isolation.find_missing_requirement()
pytestmark = pytest.mark.skipif(bool(MISSING_REQUIREMENT), reason=f"cannot isolate: {MISSING_REQUIREMENT}")

# Like containerd, it creates a cgroup and a process that detaches from its parent.
# It installs the SIGINT handler, because a suite that runs in the background inherits an ignored SIGINT.
LAUNCHER = """
import signal
from tests.e2e.isolation import open_isolation
signal.signal(signal.SIGINT, signal.default_int_handler)
with open_isolation() as environment:
    script = 'mkdir /sys/fs/cgroup/memory/pod; setsid -f sh -c "sleep 600; :" "$HOME"; echo $HOME; sleep 600'
    environment.run(["sh", "-c", script])
"""


@pytest.mark.parametrize(
    "path",
    ["/etc", "/proc/sys/vm/swappiness", *(f"/proc/sys/{key}" for key in isolation.KUBELET_SYSCTLS)],
)
def test_machine_wide_path_is_read_only(path):
    with isolation.open_isolation() as environment:
        check = "import os, sys; sys.exit(not os.statvfs(sys.argv[1]).f_flag & os.ST_RDONLY)"
        assert environment.run([sys.executable, "-c", check, path]) == 0


def test_exit_code_of_the_command_is_returned():
    with isolation.open_isolation() as environment:
        assert environment.run(["sh", "-c", "exit 3"]) == 3


@pytest.mark.parametrize("signal_number", [signal.SIGINT, signal.SIGTERM, signal.SIGKILL])
async def test_no_process_cgroup_or_file_remains_after_a_signal(signal_number):
    argv = [sys.executable, "-c", LAUNCHER]
    with subprocess.Popen(argv, cwd=ROOT, stdout=subprocess.PIPE, text=True) as launcher:
        try:
            directory = Path(launcher.stdout.readline().strip())
            cgroups = [
                hierarchy.current_cgroup / directory.name for hierarchy in isolation.list_hierarchies()
            ]
            await wait_until(lambda: list_processes("sleep 600; :", str(directory)))
            assert all(path.exists() for path in (directory, *cgroups))
            launcher.send_signal(signal_number)
            await wait_until(
                lambda: [path for path in (directory, *cgroups) if path.exists()], [], timeout=60
            )
        finally:
            launcher.kill()
    assert list_processes(str(directory)) == []

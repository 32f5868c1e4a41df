"""Runs a command in its own namespaces and cgroups, so that it can change nothing else on the machine."""

import os
import shlex
import shutil
import subprocess
import tempfile
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

# Where containerd, runc, buildah and the kubelet store their state.
STATE_DIRECTORIES = ("/run", "/var/lib", "/var/log")

# The kubelet writes these machine-wide keys unless they already have these values.
KUBELET_SYSCTLS = {
    "vm/overcommit_memory": 1,
    "vm/panic_on_oom": 0,
    "kernel/panic": 10,
    "kernel/panic_on_oops": 1,
    "kernel/keys/root_maxkeys": 1_000_000,
    "kernel/keys/root_maxbytes": 25_000_000,
}

# Arguments: the scratch directory, then the cgroups. Standard input closes when the parent exits, even on
# SIGKILL. A cgroup can be removed only once it is empty, and a frozen process ignores SIGKILL until thawed.
_CLEANUP_SCRIPT = """
read -r _
directory=$1; shift
for cgroup; do
  for _ in $(seq 300); do
    [ -d "$cgroup" ] || break
    find "$cgroup" -name freezer.state -exec sh -c 'echo THAWED > "$0"' {} ';'
    find "$cgroup" -depth -type d -exec rmdir {} + || sleep 0.1
  done
done
rm -rf --one-file-system "$directory"
"""


class Hierarchy(NamedTuple):
    """A cgroup v1 hierarchy, and this process's cgroup in it."""

    controllers: str
    mount_point: Path
    current_cgroup: Path


def list_hierarchies():
    mounts = [line.split() for line in Path("/proc/mounts").read_text().splitlines()]
    memberships = [line.split(":", 2) for line in Path("/proc/self/cgroup").read_text().splitlines()]
    # A set, since /proc/mounts also lists the mounts that `Isolation` has covered with its own.
    return {
        Hierarchy(controllers, Path(mount_point), Path(mount_point + path))
        for _, controllers, path in memberships
        for _, mount_point, filesystem, options, *_ in mounts
        if filesystem == "cgroup" and set(controllers.split(",")) <= set(options.split(","))
    }


def find_missing_requirement():
    """Return the reason why `Isolation` cannot work on this machine, or None."""
    if os.geteuid() != 0:
        return "it needs root, to create namespaces and cgroups and to run containerd"
    if missing := [name for name in ("unshare", "setpriv", "ip") if not shutil.which(name)]:
        return f"it needs Linux with util-linux and iproute2 (not on PATH: {', '.join(missing)})"
    hierarchies = list_hierarchies()
    if "memory" not in {hierarchy.controllers for hierarchy in hierarchies}:
        return "it needs cgroup v1, and this machine has no v1 memory hierarchy"
    for hierarchy in hierarchies:
        if not os.access(hierarchy.current_cgroup, os.W_OK):
            return f"it needs to create a cgroup in {hierarchy.current_cgroup}, which is not writable"
    if subprocess.run(["unshare", "--mount", "--net", "true"], capture_output=True).returncode:
        return "it needs to create namespaces, and unshare is denied"
    return None


def create_cgroups(name):
    """Create the cgroup `name` below the current one, in every hierarchy."""
    for hierarchy in list_hierarchies():
        cgroup = hierarchy.current_cgroup / name
        cgroup.mkdir()
        if "cpuset" in hierarchy.controllers:
            # A new cpuset is empty, and accepts no process.
            for key in ("cpuset.cpus", "cpuset.mems"):
                (cgroup / key).write_text((cgroup.parent / key).read_text())


def format_script(commands):
    """Join argument lists into a shell script that stops at the first failure."""
    return "\n".join(["set -e", *(shlex.join(map(str, command)) for command in commands)])


def build_tmpfs_commands(*paths):
    """Commands that cover `paths` with empty in-memory file systems."""
    return [["mount", "--no-mtab", "-t", "tmpfs", "tmpfs", path] for path in paths]


class Isolation:
    """Created by `open_isolation`. `directory` is writable on both sides, and is removed with the cgroups."""

    def __init__(self, directory):
        self.directory = directory

    def run(self, command, *, host_network=False, env=None, timeout=None):
        """Return the exit code of `command`. Every process and mount that it creates ends with it."""
        namespaces = ["--mount", "--pid", "--uts", "--ipc", "--cgroup", *([] if host_network else ["--net"])]
        unshare = ["unshare", *namespaces, "--fork", "--kill-child", "--mount-proc"]
        # The shell stays as PID 1, since containerd's shims need a parent that reaps them.
        script = format_script([*self._build_mount_commands(host_network), command, ["exit"]])
        join_cgroups = "".join(
            f"echo $$ > {shlex.quote(f'{hierarchy.current_cgroup}/{self.directory.name}/cgroup.procs')}\n"
            for hierarchy in list_hierarchies()
        )
        launcher = f'set -e\n{join_cgroups}exec "$@"'
        # A proxy or a cache directory of the user's would be unreachable or read-only.
        inherited = os.environ if host_network else {"PATH": os.environ["PATH"]}
        return subprocess.run(
            ["setpriv", "--pdeathsig=KILL", "sh", "-c", launcher, "sh", *unshare, "sh", "-c", script],
            stdin=subprocess.DEVNULL,
            env=inherited | {"HOME": str(self.directory), "TMPDIR": "/var/tmp"} | (env or {}),
            timeout=timeout,
            # Ctrl-C then reaches this process alone, and `subprocess.run` kills the namespace.
            start_new_session=True,
        ).returncode

    def _build_mount_commands(self, host_network):
        mount = ["mount", "--no-mtab"]
        yield [*mount, "--bind", self.directory, self.directory]
        yield from build_tmpfs_commands(*STATE_DIRECTORIES, "/var/tmp", "/dev/shm")
        # `bind` limits the remount to this namespace's mount point.
        yield [*mount, "-o", "remount,bind,ro", "/"]

        yield [*mount, "--bind", "/proc/sys", "/proc/sys"]
        if not host_network:
            yield [*mount, "--bind", "/proc/sys/net", "/proc/sys/net"]
            yield [*mount, "-t", "sysfs", "-o", "ro", "sysfs", "/sys"]
            yield ["ip", "link", "set", "lo", "up"]
        yield [*mount, "-o", "remount,bind,ro", "/proc/sys"]
        for key, value in KUBELET_SYSCTLS.items():
            substitute = self.directory / key.replace("/", ".")
            substitute.write_text(f"{value}\n")
            yield [*mount, "--bind", "-o", "ro", substitute, f"/proc/sys/{key}"]

        # Mounted inside the cgroup namespace, each hierarchy has this run's cgroup as its root.
        yield from build_tmpfs_commands("/sys/fs/cgroup")
        for controllers, mount_point, _ in list_hierarchies():
            options = f"none,{controllers}" if controllers.startswith("name=") else controllers
            yield ["mkdir", "-p", mount_point]
            yield [*mount, "-t", "cgroup", "-o", options, "cgroup", mount_point]


@contextmanager
def open_isolation():
    directory = Path(tempfile.mkdtemp(prefix="mkgc-e2e-", dir="/tmp"))
    cgroups = [hierarchy.current_cgroup / directory.name for hierarchy in list_hierarchies()]
    with subprocess.Popen(
        ["sh", "-c", _CLEANUP_SCRIPT, "sh", directory, *cgroups],
        stdin=subprocess.PIPE,
        stderr=subprocess.DEVNULL,
        start_new_session=True,
    ) as cleaner:
        try:
            create_cgroups(directory.name)
            yield Isolation(directory)
        finally:
            cleaner.communicate()

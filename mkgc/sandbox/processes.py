"""A temporary directory and child processes that are removed when this process exits, even on SIGKILL."""

import os
import random
import socket
import subprocess
import tempfile
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path

# Runs when its standard input closes. It retries `rm`, because a killed server may still create a file.
_CLEANUP_SCRIPT = 'read _; kill -s KILL -- "-$1"; rm -rf "$2" || { sleep 1; rm -rf "$2"; }'

# Below the ephemeral range, so that no outgoing connection takes the port of a stopped server.
_PORTS = iter(random.SystemRandom().sample(range(20_000, 32_000), 12_000))


def get_free_port() -> int:
    """Return an unused loopback port that this process has not allocated before."""
    while True:
        port = next(_PORTS)
        with socket.socket() as probe, suppress(OSError):
            probe.bind(("127.0.0.1", port))
            return port


class Processes:
    def __init__(self) -> None:
        self.directory = Path(tempfile.mkdtemp(prefix="mkgc-sandbox-"))
        # Keeps the process group alive while no child is running.
        self._group_leader = subprocess.Popen(["cat"], stdin=subprocess.PIPE, process_group=0)
        self._cleanup_process = subprocess.Popen(
            ["sh", "-c", _CLEANUP_SCRIPT, "sh", str(self._group_leader.pid), self.directory],
            stdin=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
            start_new_session=True,
        )
        self._children: list[subprocess.Popen[bytes]] = []

    @property
    def group(self) -> int:
        """The process group ID. Every process in the group is killed on exit."""
        return self._group_leader.pid

    def spawn(
        self, name: str, *argv: str | Path, env: Mapping[str, str] | None = None
    ) -> subprocess.Popen[bytes]:
        """Start a program, and append its output to the log file of `name`."""
        with self.get_log_path(name).open("ab") as log:
            child = subprocess.Popen(
                argv,
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                cwd=self.directory,
                # etcd reads ETCD_* variables, and rejects those that duplicate a flag.
                env={"PATH": os.environ.get("PATH", os.defpath), **(env or {})},
                process_group=self.group,
            )
        self._children.append(child)
        return child

    def get_log_path(self, name: str) -> Path:
        return self.directory / f"{name}.log"

    def close(self) -> None:
        self._cleanup_process.communicate()
        self._group_leader.communicate()
        for child in self._children:
            child.wait()

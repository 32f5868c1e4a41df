"""Runs `mkgc run` in a child process, and reads its resource usage from /proc."""

import asyncio
import os
import re
import subprocess
import tempfile
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager, suppress
from pathlib import Path

import aiohttp
from prometheus_client.parser import text_string_to_metric_families

from mkgc.sandbox.processes import get_free_port
from tests.support.waiting import wait_until

SYNC_TIMEOUT = 900
IDLE_SAMPLE_INTERVAL = 0.25


def get_cpu_seconds(pid: int) -> float:
    fields = Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()
    return (int(fields[11]) + int(fields[12])) / os.sysconf("SC_CLK_TCK")


def get_server_cpu_seconds() -> float:
    """Return the CPU time of the API servers and the etcd that this process has started."""
    pids = [pid for path in Path("/proc/self/task").glob("*/children") for pid in path.read_text().split()]
    names = {int(pid): Path(f"/proc/{pid}/comm").read_text().strip() for pid in pids}
    return sum(get_cpu_seconds(pid) for pid, name in names.items() if name in ("kube-apiserver", "etcd"))


class DaemonProcess:
    def __init__(self, command: Sequence[str], directory: Path, flags: Sequence[str | Path]) -> None:
        self._address, self._directory = f"127.0.0.1:{get_free_port()}", directory
        arguments = [*command, "run", "--listen", self._address, "--audit-log", directory / "audit", *flags]
        with (directory / "stdout").open("wb") as stdout, (directory / "stderr").open("wb") as stderr:
            self.process = subprocess.Popen(arguments, stdin=subprocess.DEVNULL, stdout=stdout, stderr=stderr)

    def get_cpu_seconds(self) -> float:
        return get_cpu_seconds(self.process.pid)

    def get_peak_mebibytes(self) -> float:
        """Return the peak of resident memory since the process started."""
        status = Path(f"/proc/{self.process.pid}/status").read_text()
        return int(re.findall(r"VmHWM:\s*(\d+)", status)[0]) / 2**10

    def count_records(self, event: str) -> int:
        return (self._directory / "stdout").read_text().count(f'"event":"{event}"')

    def read_log(self) -> str:
        return (self._directory / "stderr").read_text()

    async def fetch(self, path: str) -> str | None:
        """Return the body, or None unless the daemon responds with 200."""
        assert self.process.poll() is None, f"mkgc run exited with {self.process.returncode}"
        with suppress(aiohttp.ClientError):
            async with aiohttp.request(
                "GET", f"http://{self._address}{path}", raise_for_status=True
            ) as response:
                return await response.text()
        return None

    async def is_ready(self) -> bool:
        return await self.fetch("/readyz") is not None

    async def sum_metric(self, name: str) -> float:
        families = text_string_to_metric_families(await self.fetch("/metrics") or "")
        return sum(sample.value for family in families for sample in family.samples if sample.name == name)

    async def wait_until_idle(self) -> None:
        """Wait until the process has used no CPU for one sample interval."""
        previous = -1.0
        while previous != (previous := self.get_cpu_seconds()):
            await asyncio.sleep(IDLE_SAMPLE_INTERVAL)

    async def wait_for_cache_sync(self, worker_count: int) -> None:
        await wait_until(self.is_ready, timeout=SYNC_TIMEOUT, step=0.1)
        await self.wait_until_idle()
        await wait_until(
            lambda: self.sum_metric("mkgc_worker_up"), worker_count, timeout=SYNC_TIMEOUT, step=1
        )
        await self.wait_until_idle()


@asynccontextmanager
async def start_daemon(
    command: Sequence[str], kubeconfig: Path, *flags: str, worker_count: int | None
) -> AsyncIterator[DaemonProcess]:
    """Yield the daemon when it has synced `worker_count` workers and is idle, or at once if that is None."""
    with tempfile.TemporaryDirectory() as directory:
        daemon = DaemonProcess(command, Path(directory), ["--kubeconfig", kubeconfig, *flags])
        try:
            if worker_count is not None:
                await daemon.wait_for_cache_sync(worker_count)
            yield daemon
            assert "Traceback" not in daemon.read_log(), "mkgc run logged an exception"
        except BaseException as error:
            error.add_note(f"The log of mkgc run ends with:\n{daemon.read_log()[-4000:]}")
            raise
        finally:
            daemon.process.kill()
            daemon.process.wait()

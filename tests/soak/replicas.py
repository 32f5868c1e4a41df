"""Two replicas. One runs throughout, so that a resource leak shows in it. Faults replace the other."""

import io
import subprocess
from contextlib import AsyncExitStack, redirect_stdout
from typing import NamedTuple

from tests.faults.steps import open_full_pipe
from tests.soak.churn import GRACE

# Every guard keeps its default.
FLAGS = ("--leader-elect", "--grace", f"{GRACE}s")


class ResourceUsage(NamedTuple):
    memory_mib: float
    open_file_count: int


class Replicas:
    def __init__(self, fleet):
        self._fleet = fleet
        self._stacks = {"permanent": AsyncExitStack(), "replaceable": AsyncExitStack()}

    async def __aenter__(self):
        self.permanent = await self._start_replica("permanent", subprocess.DEVNULL)
        await self.permanent.wait_for_records("leading")
        self.replaceable = await self._start_replica("replaceable", subprocess.DEVNULL)
        return self

    async def __aexit__(self, *exception_info):
        for name in self._stacks:
            await self._stop_replica(name, *exception_info)

    async def find_leader(self):
        for replica in (self.permanent, self.replaceable):
            if await replica.get_metric("mkgc_leader"):
                return replica
        return None

    async def replace(self, *, close_stdout):
        """The new replica's standard output is a full pipe, or with `close_stdout` a closed one."""
        await self._stop_replica("replaceable", None, None, None)
        reader, writer = self._stacks["replaceable"].enter_context(open_full_pipe())
        if close_stdout:
            reader.close()
        self.replaceable = await self._start_replica("replaceable", writer)

    async def get_usage(self):
        memory = await self.permanent.get_metric("process_resident_memory_bytes")
        return ResourceUsage(memory / 2**20, int(await self.permanent.get_metric("process_open_fds")))

    async def _start_replica(self, name, stdout):
        daemon = self._fleet.run_daemon(
            *FLAGS, audit_log=self._fleet.directory / name / "audit", stdout=stdout
        )
        return await self._stacks[name].enter_async_context(daemon)

    async def _stop_replica(self, name, *exception_info):
        with redirect_stdout(io.StringIO()):
            await self._stacks[name].__aexit__(*exception_info)

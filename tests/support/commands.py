"""Runs mkgc as its users do: as a subprocess."""

import asyncio
import json
import os
import subprocess
import sys
from dataclasses import dataclass
from signal import SIGCONT, SIGTERM

import aiohttp
from prometheus_client.parser import text_string_to_metric_families

from mkgc.sandbox.processes import get_free_port
from tests.support.waiting import wait_until

MKGC = (sys.executable, "-m", "mkgc")


def build_environment(extra=None):
    """`os.environ` without the variables that select a real cluster. In `extra`, None removes a variable."""
    inherited = {k: v for k, v in os.environ.items() if not k.startswith(("MKGC_", "KUBERNETES_"))}
    merged = inherited | {"KUBECONFIG": os.devnull, "COLUMNS": "200", "NO_COLOR": "1"} | (extra or {})
    return {name: str(value) for name, value in merged.items() if value is not None}


def select_records(text, event=None, **fields):
    """The audit records in the complete lines of `text` that have this `event` and these `fields`."""
    records = [json.loads(line) for line in text.split("\n")[:-1]]
    expected = fields | ({"event": event} if event else {})
    return [record for record in records if all(record.get(k) == v for k, v in expected.items())]


@dataclass
class Result:
    code: int
    stdout: str
    stderr: str

    def json(self):
        assert self.stdout, f"no output, exit code {self.code}:\n{self.stderr}"
        return json.loads(self.stdout)

    def list_records(self, event=None, **fields):
        return select_records(self.stdout, event, **fields)


async def run_mkgc(*args, env=None, stdin="", timeout=60, cwd=None):
    """Run one command to completion. Fails if it prints a traceback."""
    process = await asyncio.create_subprocess_exec(
        *MKGC,
        *map(str, args),
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        env=build_environment(env),
        cwd=cwd,
    )
    try:
        stdout, stderr = await asyncio.wait_for(process.communicate(stdin.encode()), timeout)
    finally:
        if process.returncode is None:
            process.kill()
            await process.wait()
    result = Result(process.returncode, stdout.decode(), stderr.decode())
    assert "Traceback (most recent call last)" not in result.stderr, result.stderr
    return result


class Daemon:
    """An async context manager for `mkgc run`. Entering waits for /readyz, unless `ready` is False.

    It listens on a free port, and writes its audit log to `audit_log`. Exiting sends SIGTERM, and fails
    unless the exit code is 0. A test that calls `stop` or `wait` checks the exit code itself.
    """

    def __init__(
        self, directory, *flags, env=None, ready=True, audit_log=None, stdout=None, process_group=None
    ):
        directory.mkdir(parents=True, exist_ok=True)
        self.directory, self.port, self.audit_log = (
            directory,
            get_free_port(),
            audit_log or directory / "audit",
        )
        self._flags = ["--listen", f"127.0.0.1:{self.port}", "--audit-log", self.audit_log, *flags]
        self._env, self._wait_for_ready, self._stdout, self._process_group = env, ready, stdout, process_group
        self._is_exit_expected = False

    async def __aenter__(self):
        with (
            (self.directory / "stdout").open("wb") as stdout,
            (self.directory / "stderr").open("wb") as stderr,
        ):
            self.process = subprocess.Popen(
                [*MKGC, "run", *map(str, self._flags)],
                stdin=subprocess.DEVNULL,
                stdout=self._stdout or stdout,
                stderr=stderr,
                env=build_environment(self._env),
                process_group=self._process_group,
            )
        try:
            if self._wait_for_ready:
                await wait_until(self.is_ready, timeout=30)
        except BaseException:
            self._kill()
            raise
        return self

    async def __aexit__(self, error, *_):
        try:
            if not error and not self._is_exit_expected:
                assert self.process.poll() is None, f"mkgc run exited early with {self.process.returncode}"
                self.send_signal(SIGCONT)
                assert await self.stop() == 0
        finally:
            self._kill()
        assert error or "Traceback (most recent call last)" not in self.stderr, self.stderr

    def _kill(self):
        self.process.kill()
        self.process.wait()
        # pytest shows this output if the test fails.
        print(f"--- {self.directory.name}, standard error\n{self.stderr[-8000:]}")
        print(f"--- {self.directory.name}, standard output\n{self.stdout[-8000:]}")

    @property
    def stdout(self):
        return (self.directory / "stdout").read_text()

    @property
    def stderr(self):
        return (self.directory / "stderr").read_text()

    def send_signal(self, signal_number):
        self.process.send_signal(signal_number)

    async def stop(self, signal_number=SIGTERM):
        """Send a signal, and return the exit code."""
        self.send_signal(signal_number)
        return await self.wait()

    async def wait(self, timeout=15):
        self._is_exit_expected = True
        await wait_until(lambda: self.process.poll() is not None, timeout=timeout, step=0.01)
        return self.process.returncode

    def list_records(self, event=None, **fields):
        """Read from `audit_log`: `daemon.list_records("deleted", cluster="worker1")`."""
        files = sorted(self.audit_log.rglob("*.jsonl"))
        return [record for path in files for record in select_records(path.read_text(), event, **fields)]

    async def wait_for_records(self, event, count=1, *, timeout=15, **fields):
        """Wait for at least `count` matching records, and return them."""
        await wait_until(lambda: min(len(self.list_records(event, **fields)), count), count, timeout=timeout)
        return self.list_records(event, **fields)

    async def get(self, path):
        """Return the HTTP status and the body."""
        async with aiohttp.request("GET", f"http://127.0.0.1:{self.port}{path}") as response:
            return response.status, await response.text()

    async def is_ready(self):
        assert self.process.poll() is None, f"mkgc run exited with {self.process.returncode}:\n{self.stderr}"
        try:
            return (await self.get("/readyz"))[0] == 200
        except aiohttp.ClientConnectionError:
            return False

    async def list_metric_samples(self):
        """Every sample, with its `name`, `labels` and `value`."""
        _, text = await self.get("/metrics")
        return [sample for family in text_string_to_metric_families(text) for sample in family.samples]

    async def get_metric(self, name, **labels):
        """The sum of the series that have these labels, or None if no series matches."""
        values = [
            s.value
            for s in await self.list_metric_samples()
            if s.name == name and labels.items() <= s.labels.items()
        ]
        return sum(values) if values else None

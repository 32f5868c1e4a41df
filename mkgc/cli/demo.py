"""`mkgc demo`."""

import asyncio
import json
import os
import shlex
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path
from typing import Annotated

from cyclopts import Parameter

from mkgc.cli.terminal import BOLD, CYAN, GREEN, Terminal
from mkgc.errors import Exit, MkgcError
from mkgc.sandbox.fake_kueue import FakeKueue, Submission, open_fake_kueue
from mkgc.sandbox.servers import Sandbox
from mkgc.text import pluralize

POD_REQUESTS = {"cpu": "8", "nvidia.com/gpu": "4"}
POD_COUNT = 2
POD_TIMEOUT = 60


def demo(*, keep: Annotated[bool, Parameter(negative=(), show_default=False)] = False) -> int:
    """Start a manager and two workers on loopback, and collect a rejected job.

    Parameters
    ----------
    keep
        Keep the fleet running until Ctrl-C, with more garbage to try the commands on.
    """
    terminal = Terminal()
    terminal.print_paragraph("Starting a manager and two workers on loopback...", BOLD)
    terminal.print_paragraph(
        "They are real Kubernetes API servers, and the workers run the real Job controller. "
        "A script simulates Kueue. There is no kubelet, so the pods run nothing."
    )
    sys.stdout.flush()
    with Sandbox(api_audit_log=False) as sandbox:
        asyncio.run(_run_demo(sandbox, terminal, keep))
    return Exit.SUCCESS


async def _run_demo(sandbox: Sandbox, terminal: Terminal, keep: bool) -> None:
    async with open_fake_kueue(sandbox, namespace="ml") as kueue:
        await kueue.install()
        for worker in sandbox.workers:
            worker.start_controllers()
        await kueue.configure()
        # The API server derives the field manager from it, which mkgc reports as the author of a rejection.
        kueue.manager.session.headers["User-Agent"] = "policy-controller"
        scenario = DemoScenario(kueue, terminal)
        await scenario.collect_rejected_job()
        if keep:
            await scenario.keep_fleet_running()
        else:
            terminal.print_paragraph("To try the commands yourself on such a fleet: mkgc demo --keep")


class DemoScenario:
    def __init__(self, kueue: FakeKueue, terminal: Terminal) -> None:
        self._kueue, self._terminal, self._directory = kueue, terminal, kueue.sandbox.directory
        self._kubeconfig = kueue.sandbox.write("kubeconfig", kueue.sandbox.build_kubeconfig())

    async def collect_rejected_job(self) -> None:
        kueue, terminal = self._kueue, self._terminal
        self._print_step(f"1. Two jobs run on the workers, with {pluralize(POD_COUNT, 'pod')} of 4 GPUs each")
        healthy, rejected = await asyncio.gather(
            self._start_job("train", "worker1"), self._start_job("tune", "worker2")
        )
        await self._wait_for_pods({healthy.name: POD_COUNT, rejected.name: POD_COUNT}, healthy, rejected)

        self._print_step(f'2. On the manager, the MultiKueue check of "{rejected.name}" is Rejected')
        await kueue.reject(rejected, "the team's GPU budget is spent")
        terminal.print_paragraph(
            "The simulated Kueue leaves the job running, as a real one does while it is down."
        )
        terminal.print_paragraph()
        await self._run_mkgc("plan", "--all")
        terminal.print_paragraph()
        terminal.print_verbatim("$ mkgc plan -o json > plan.json", CYAN)
        document = await self._run_mkgc("plan", "-o", "json", echo=False)
        (self._directory / "plan.json").write_text(document)
        items = json.loads(document)["items"]
        planned = {(item["name"], item["action"]) for item in items}
        _check_result("the plan", planned, {(rejected.workload_name, "delete"), (rejected.name, "delete")})

        self._print_step("3. mkgc deletes exactly what the plan lists")
        await self._run_mkgc("apply", "plan.json", "--audit-log", "logs")
        terminal.print_paragraph()
        await self._wait_for_pods({healthy.name: POD_COUNT, rejected.name: 0}, healthy, rejected)
        _check_result("the remainder of the rejected job", await kueue.get_mirror_kinds(rejected), {})
        _check_result(
            "the remainder of the healthy job",
            await kueue.get_mirror_kinds(healthy),
            {"worker1": ["Workload", "Job"]},
        )

        self._print_step("4. The audit log shows what was deleted, and why")
        await self._run_mkgc("audit", "logs", "--job", rejected.name)
        lines = await self._run_mkgc("audit", "logs", "--event", "deleted", "-o", "json", echo=False)
        deleted = sorted(json.loads(line)["object"]["name"] for line in lines.splitlines())
        _check_result(
            "the audit log's list of deletions", deleted, sorted([rejected.workload_name, rejected.name])
        )

        terminal.print_paragraph()
        terminal.print_paragraph(
            "The rejected job and its pods are gone, and the healthy one is untouched.", GREEN
        )

    async def keep_fleet_running(self) -> None:
        kueue, terminal = self._kueue, self._terminal
        running, orphan, kept = await asyncio.gather(
            self._start_job("sweep", "worker1"),
            self._start_job("lost", "worker2"),
            self._start_job("debug", "worker2"),
        )
        queued = await kueue.submit("eval", requests=POD_REQUESTS)
        await kueue.reject(running, "the image is not signed")
        await kueue.reject(queued, "no worker has this flavor")
        await kueue.delete(orphan)
        await kueue.manager.patch(kept.workload, {"metadata": {"annotations": {"mkgc/keep": "true"}}})
        await kueue.reject(kept, "the deadline has passed")

        stop = asyncio.Event()
        for number in (signal.SIGINT, signal.SIGTERM):
            asyncio.get_running_loop().add_signal_handler(number, stop.set)
        self._print_step("The fleet keeps running, with new garbage. In another terminal, try:")
        log_directory, scripts = shlex.quote(str(self._directory / "logs")), Path(sys.executable).parent
        # After `make demo`, mkgc is in a virtual environment that is not active.
        is_outside_path = (scripts / "mkgc").exists() and not shutil.which("mkgc")
        for command in (
            *([f"export PATH={shlex.quote(str(scripts))}:$PATH"] if is_outside_path else []),
            f"export KUBECONFIG={shlex.quote(str(self._kubeconfig))}",
            "mkgc doctor",
            "mkgc plan",
            f"mkgc explain job/{running.name} -n {running.namespace}",
            f"mkgc apply --audit-log {log_directory}",
            f"mkgc audit {log_directory} --summary",
        ):
            terminal.print_verbatim(f"  {command}", CYAN)
        terminal.print_paragraph()
        terminal.print_paragraph("Its contexts are manager, worker1 and worker2. Ctrl-C stops the fleet.")
        sys.stdout.flush()
        await stop.wait()

    def _print_step(self, title: str) -> None:
        self._terminal.print_paragraph()
        self._terminal.print_paragraph(title, BOLD)
        self._terminal.print_paragraph()
        sys.stdout.flush()

    async def _start_job(self, name: str, worker: str) -> Submission:
        return await self._kueue.start(name, worker, pods=POD_COUNT, requests=POD_REQUESTS)

    async def _wait_for_pods(self, expected: dict[str, int], *jobs: Submission) -> None:
        """The Job controller creates and deletes the pods asynchronously."""
        deadline = time.monotonic() + POD_TIMEOUT
        while True:
            pods = {job.name: await self._kueue.count_pods(job) for job in jobs}
            counts = {name: sum(by_worker.values()) for name, by_worker in pods.items()}
            if counts == expected or time.monotonic() > deadline:
                break
            await asyncio.sleep(0.2)
        for name, by_worker in pods.items():
            locations = ", ".join(
                f"{pluralize(count, 'pod')} on {worker}" for worker, count in by_worker.items()
            )
            self._terminal.print_paragraph(
                f"{self._kueue.namespace}/{name}: {locations or 'no pods'}", indent="  "
            )
        _check_result("the number of pods", counts, expected)

    async def _run_mkgc(self, *args: str, echo: bool = True) -> str:
        """Run the real command. Return its standard output unless `echo` is set."""
        if echo:
            self._terminal.print_verbatim(f"$ mkgc {shlex.join(args)}", CYAN)
        sys.stdout.flush()
        # The user's own settings must not point it at a real cluster.
        env = {name: value for name, value in os.environ.items() if not name.upper().startswith("MKGC_")}
        process = await asyncio.create_subprocess_exec(
            *(sys.executable, "-m", "mkgc", *args),
            stdin=subprocess.DEVNULL,
            stdout=None if echo else subprocess.PIPE,
            stderr=sys.stdout if echo else None,
            cwd=self._directory,
            env=env | {"KUBECONFIG": str(self._kubeconfig)},
        )
        try:
            output, _ = await process.communicate()
        finally:
            if process.returncode is None:
                process.kill()
                await process.wait()
        _check_result(f"the exit code of mkgc {args[0]}", process.returncode, 0)
        return (output or b"").decode()


def _check_result(description: str, actual: object, expected: object) -> None:
    if actual != expected:
        raise MkgcError(
            f"the demo failed: {description} is {actual}, not {expected}. Please report this output."
        )

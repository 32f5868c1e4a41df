"""Runs the process of an exec plugin, and forwards its standard error without credentials."""

import os
import re
import signal
import subprocess
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from functools import cache

import anyio
from anyio.abc import Process

from mkgc.runtime.background_writer import BackgroundWriter
from mkgc.text import escape_control_characters

TIMEOUT = 20
INTERACTIVE_TIMEOUT = 180
OUTPUT_LIMIT = 2**20
STDERR_LIMIT = 2**14
PROMPT_DELAY = 0.5
"""A running plugin that is silent for this long after writing to standard error has shown a prompt."""

_LONG_WORD = re.compile(r"""[^\s="';]{16,}""")
_TOKEN_LIKE = re.compile(r"https?://\S+|([\w+/=.-]{20,})")
"""Redacted from a prompt, which is forwarded before the credential is known. URLs are skipped."""
_NOT_SECRET = re.compile(r".{,3}|-*[a-z-]{,15}|https?://[^@?]*")
"""Subcommands, flag names and plain URLs. Redacting them would corrupt a device-code prompt."""


class PluginProcess:
    """One run of a plugin. `stdout` and `exit_code` are set by `run`."""

    def __init__(self, command: Sequence[str], env: Mapping[str, str], *, may_prompt: bool) -> None:
        """`env` is added to this process's environment. `may_prompt` allows a wait for the user."""
        self.is_interactive = may_prompt and os.isatty(0)
        self.timeout = INTERACTIVE_TIMEOUT if self.is_interactive else TIMEOUT
        self.stdout = b""
        self.exit_code: int | None = None
        self._command = command
        self._env = env
        self._may_prompt = may_prompt
        self._pending_stderr = b""

    async def run(self, exec_info: str) -> None:
        """Raises TimeoutError after `timeout` seconds. Kills a plugin whose output exceeds OUTPUT_LIMIT."""
        # Only a process in the terminal's session can read from it.
        is_detached = not (os.isatty(0) or os.isatty(2))
        with anyio.fail_after(self.timeout) as timeout_scope:
            process = await anyio.open_process(
                self._command,
                env={**os.environ, **self._env, "KUBERNETES_EXEC_INFO": exec_info},
                stdin=None if self.is_interactive else subprocess.DEVNULL,
                stderr=None if os.isatty(2) else subprocess.PIPE,
                start_new_session=is_detached,
            )
            async with process, anyio.create_task_group() as group:
                group.start_soon(self._read_stderr, process, timeout_scope)
                try:
                    await self._read_stdout(process)
                finally:
                    if self.exit_code is None:
                        # Most plugins are scripts, and the process that hangs is their child.
                        with suppress(ProcessLookupError, PermissionError):
                            os.killpg(process.pid, signal.SIGKILL) if is_detached else process.kill()
                # A browser that the plugin started may keep standard error open.
                group.cancel_scope.deadline = anyio.current_time() + PROMPT_DELAY / 2

    def forward_stderr(self, credentials: Iterable[str]) -> None:
        """Write the pending standard error to ours, with `credentials`, arguments and variables redacted."""
        data, self._pending_stderr = self._pending_stderr, b""
        # A truncated line could end in part of a secret, which would not be recognised.
        text = (data if len(data) < STDERR_LIMIT else data.rpartition(b"\n")[0]).decode(errors="replace")
        if not text.strip():
            return
        secrets = _find_possible_secrets([*self._command, *self._env.values()])
        secrets.update(line for credential in credentials for line in credential.split())
        for secret in sorted(secrets, key=len, reverse=True):
            text = text.replace(secret, "***")
        # The prefix keeps a line from being read as an audit record in a merged container log.
        lines = (f"exec plugin: {escape_control_characters(line)}\n" for line in text.splitlines())
        _get_stderr_writer().offer("".join(lines).encode())
        _get_stderr_writer().drain(0.1)

    async def _read_stdout(self, process: Process) -> None:
        assert process.stdout
        async for chunk in process.stdout:
            self.stdout += chunk
            if len(self.stdout) > OUTPUT_LIMIT:
                return
        self.exit_code = await process.wait()

    async def _read_stderr(self, process: Process, timeout_scope: anyio.CancelScope) -> None:
        """Forwards only prompts. Other output waits until the credential that it may contain is known."""
        with suppress(anyio.EndOfStream):
            while process.stderr:
                with anyio.move_on_after(PROMPT_DELAY if self._pending_stderr else None) as silence:
                    chunk = await process.stderr.receive()
                    self._pending_stderr = (self._pending_stderr + chunk)[:STDERR_LIMIT]
                if silence.cancelled_caught and not self.stdout:
                    self.forward_stderr(_TOKEN_LIKE.findall(self._pending_stderr.decode(errors="replace")))
                    if self._may_prompt:
                        timeout_scope.deadline += INTERACTIVE_TIMEOUT - self.timeout
                        self.timeout = INTERACTIVE_TIMEOUT


def _find_possible_secrets(values: Iterable[str]) -> set[str]:
    """Each value, the value of each --flag=value, and the long words of an inline script."""
    candidates = {
        part for value in values for part in (value, value.partition("=")[2], *_LONG_WORD.findall(value))
    }
    return {candidate for candidate in candidates if not _NOT_SECRET.fullmatch(candidate)}


@cache
def _get_stderr_writer() -> BackgroundWriter:
    return BackgroundWriter(2)

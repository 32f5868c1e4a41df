"""Credential plugins (`exec` in a kubeconfig), run and cached as in client-go."""

import os
import time
from datetime import datetime
from typing import Any
from weakref import WeakValueDictionary

import anyio
import msgspec
from msgspec import Struct

from mkgc.errors import describe_os_error
from mkgc.kube.errors import ClusterError
lazy from mkgc.kube.exec_process import PluginProcess

EXPIRATION_MARGIN = 10
MIN_RUN_INTERVAL = 3
"""Seconds between runs, so that a refused token or a failing plugin does not cause a run per request."""


class ExecVariable(Struct, frozen=True):
    name: str
    value: str


class ExecConfig(Struct, frozen=True, rename="camel", omit_defaults=True):
    command: str
    api_version: str
    args: tuple[str, ...] | None = None
    env: tuple[ExecVariable, ...] | None = None
    install_hint: str | None = None
    interactive_mode: str | None = None
    provide_cluster_info: bool | None = None


class ExecCredentialStatus(Struct, rename="camel"):
    token: str = ""
    client_certificate_data: str = ""
    client_key_data: str = ""
    expiration_timestamp: datetime | None = None

    @property
    def expires(self) -> float | None:
        return self.expiration_timestamp.timestamp() if self.expiration_timestamp else None

    @property
    def is_expiring(self) -> bool:
        return self.expires is not None and self.expires - time.time() < EXPIRATION_MARGIN


class _ExecCredential(Struct):
    status: ExecCredentialStatus


class _PluginError(Exception):
    """The message completes "the exec plugin ...". It quotes neither the command line nor the output."""


class ExecPlugin:
    """Caches a plugin's credential until it expires or is refused."""

    def __init__(self, config: ExecConfig, cluster_info: dict[str, Any] | None) -> None:
        self._config = config
        self._cluster_info = cluster_info
        self._lock = anyio.Lock(fast_acquire=True)
        self._credential: ExecCredentialStatus | None = None
        self._failure = ""
        self._next_run_at = 0.0

    async def get_credential(self, description: str, *, refused: bool) -> ExecCredentialStatus:
        """`description` names the plugin in errors. `refused` means that the last result got a 401."""
        previous = self._credential
        # One cluster's 401 may be running the plugin, which must not delay or fail the other clusters.
        if previous and not refused and not previous.is_expiring:
            return previous
        async with self._lock:
            if self._credential is previous and time.monotonic() >= self._next_run_at:
                try:
                    self._credential, self._failure = await self._run(), ""
                except _PluginError as error:
                    self._failure = str(error)
                if previous or self._failure:
                    self._next_run_at = time.monotonic() + MIN_RUN_INTERVAL
        if self._failure or not self._credential:
            raise ClusterError(f"{description} {self._failure}")
        return self._credential

    async def _run(self) -> ExecCredentialStatus:
        config = self._config
        if config.interactive_mode == "Always" and not os.isatty(0):
            raise _PluginError("has interactiveMode Always, but standard input is not a terminal.")
        process = PluginProcess(
            [config.command, *(config.args or ())],
            {variable.name: variable.value for variable in config.env or ()},
            may_prompt=config.interactive_mode != "Never",
        )
        spec: dict[str, Any] = {"interactive": process.is_interactive}
        if self._cluster_info:
            spec["cluster"] = self._cluster_info
        exec_info = {"apiVersion": config.api_version, "kind": "ExecCredential", "spec": spec}
        try:
            await process.run(msgspec.json.encode(exec_info).decode())
        except TimeoutError:
            raise _PluginError(f"timed out after {process.timeout} s. Run it manually to see why.") from None
        except OSError as error:
            remediation = config.install_hint or "Install its command, or fix the path."
            raise _PluginError(f"cannot be run: {describe_os_error(error, remediation)}") from None
        except ValueError:
            raise _PluginError("has an invalid character in its command, args or env.") from None
        return _parse_result(process)


def _parse_result(process: PluginProcess) -> ExecCredentialStatus:
    try:
        status = msgspec.json.decode(process.stdout, type=_ExecCredential).status
        process.forward_stderr([status.token, status.client_certificate_data, status.client_key_data])
    except ValueError, RecursionError:
        status = None
        process.forward_stderr([process.stdout.decode(errors="replace")])
    if process.exit_code:
        raise _PluginError(f"exited with code {process.exit_code}. Check its standard error.")
    if status is None or process.exit_code is None:
        raise _PluginError("did not print an ExecCredential. Run it manually to see its output.")
    if bool(status.client_certificate_data) != bool(status.client_key_data):
        raise _PluginError("returned a client certificate or a key, but not both.")
    if not status.token and not status.client_certificate_data:
        raise _PluginError("returned neither a token nor a certificate. Run it manually to see its output.")
    return status


_plugins: WeakValueDictionary[bytes, ExecPlugin] = WeakValueDictionary()


def get_plugin(config: ExecConfig, cluster_info: dict[str, Any]) -> ExecPlugin:
    """One instance for each distinct configuration, for as long as a caller keeps a reference to it."""
    provided_info = cluster_info if config.provide_cluster_info else None
    key = msgspec.json.encode([config, provided_info])
    return _plugins.get(key) or _plugins.setdefault(key, ExecPlugin(config, provided_info))

"""Selects a worker's credentials: a local context or file, or else Kueue's Secret or ClusterProfile."""

import time
from pathlib import Path
from typing import Protocol

import anyio
from msgspec import Struct

from mkgc.errors import SettingsError
from mkgc.kube.client import Client
from mkgc.kube.config import ClientConfig
from mkgc.kube.endpoint import Endpoint
from mkgc.kube.errors import ClusterError
from mkgc.kube.kubeconfig import UserKubeconfig, parse_inline_kubeconfig
from mkgc.kube.resource import SECRETS
from mkgc.kube.response import decode
from mkgc.kueue.access_providers import AccessProvider, read_provider_file
from mkgc.kueue.cluster_profiles import ClusterProfile, read_cluster_profile
from mkgc.kueue.config import KueueConfig, ObjectNotFoundError, read_kueue_object
from mkgc.kueue.registry import Registration
from mkgc.settings import Settings

SECRET_KEY = "kubeconfig"
KUBECONFIG_SUFFIXES = ("", ".yaml", ".kubeconfig", ".yml")
REFETCH_INTERVAL = 60
MIN_REFETCH_INTERVAL = 5
"""After an error, and after a 401 from the worker."""


class CredentialsNotFoundError(SettingsError):
    """No file, Secret or ClusterProfile exists for the worker."""


class Manager(Protocol):
    @property
    def config(self) -> KueueConfig | None: ...

    def get_client(self) -> Client: ...


class _Secret(Struct):
    data: dict[str, bytes] | None = None


async def read_kubeconfig_secret(manager: Client, namespaces: tuple[str, ...], name: str) -> ClientConfig:
    namespace, body = await read_kueue_object(manager, SECRETS, namespaces, name)
    description = f"Secret {namespace}/{name}"
    data = decode(body, _Secret).data or {}
    if SECRET_KEY not in data:
        keys = ", ".join(f'"{key}"' for key in data) or "none"
        raise SettingsError(f'{description} has no key "{SECRET_KEY}" (found: {keys}). Rename the key.')
    return parse_inline_kubeconfig(data[SECRET_KEY], f"the kubeconfig in {description}")


class WorkerConfigProvider:
    def __init__(self, registration: Registration, settings: Settings, manager: Manager) -> None:
        self.registration = registration
        """Replace it when the MultiKueueCluster changes: the next `load` uses the new source."""
        self._settings = settings
        self._manager = manager
        context = settings.worker_contexts.get(registration.name)
        self._context = _build_context_provider(settings, context) if context else None
        self._files: dict[Path, UserKubeconfig] = {}
        self._lock = anyio.Lock(fast_acquire=True)
        self._source_names = (registration.secret, registration.cluster_profile)
        self._fetched: ClientConfig | ClusterProfile | SettingsError | None = None
        self._next_fetch_at = self._next_forced_fetch_at = 0.0
        self._profile_endpoint: Endpoint | None = None

    @property
    def has_local_credentials(self) -> bool:
        """Whether --worker-context or --kubeconfigs supplies the credentials, in place of Kueue's own."""
        return bool(self._context or self._find_file())

    async def load(self, *, refused: bool = False) -> ClientConfig:
        if local_provider := self._context or self._find_file():
            return await local_provider.load(refused=refused)
        try:
            providers = self._read_access_providers() if self.registration.cluster_profile else ()
            async with self._lock:
                fetched = await self._fetch_if_stale(refused)
            if isinstance(fetched, ClientConfig):
                return fetched
            endpoint = fetched.build_endpoint(providers)
            try:
                return await endpoint.load(refused=refused)
            finally:
                # The reference keeps the exec plugin's result cached.
                self._profile_endpoint = endpoint
        except SettingsError as error:
            name = self.registration.name
            error_type = CredentialsNotFoundError if isinstance(error, ObjectNotFoundError) else SettingsError
            raise error_type(
                f"{error} To use other credentials, pass --worker-context {name}=CONTEXT, "
                f"or --kubeconfigs DIR with a file named {name}."
            ) from None

    def _find_file(self) -> UserKubeconfig | None:
        directory = self._settings.kubeconfigs
        for suffix in KUBECONFIG_SUFFIXES if directory else ():
            path = Path(f"{directory}/{self.registration.name}{suffix}")
            if path.is_file():
                return self._files.setdefault(path, UserKubeconfig(path, follow_current=True))
        return None

    def _read_access_providers(self) -> tuple[AccessProvider, ...]:
        if not self._settings.clusterprofile_provider_file:
            raise ObjectNotFoundError(
                f"its MultiKueueCluster references ClusterProfile {self.registration.cluster_profile}, which "
                "needs --clusterprofile-provider-file. Run mkgc doctor to print that file."
            )
        return read_provider_file(self._settings.clusterprofile_provider_file)

    async def _fetch_if_stale(self, refused: bool) -> ClientConfig | ClusterProfile:
        now, source_names = time.monotonic(), (self.registration.secret, self.registration.cluster_profile)
        if source_names != self._source_names:
            self._source_names, self._fetched = source_names, None
        is_suspect = refused or (isinstance(self._fetched, ClusterProfile) and self._fetched.is_stale())
        is_forced = is_suspect and now >= self._next_forced_fetch_at
        if self._fetched is None or is_forced or now >= self._next_fetch_at:
            self._next_fetch_at = now + MIN_REFETCH_INTERVAL
            if is_forced:
                self._next_forced_fetch_at = self._next_fetch_at
            try:
                # While the manager is down or throttling, the cached copy keeps the worker connected.
                with anyio.move_on_after(None if self._fetched is None else MIN_REFETCH_INTERVAL):
                    self._fetched = await self._fetch(*source_names)
                    self._next_fetch_at = now + REFETCH_INTERVAL
            except ClusterError as error:
                if self._fetched is None:
                    raise ClusterError(f"cannot fetch its credentials from the manager: {error}") from None
            except SettingsError as error:
                self._fetched = error
        if isinstance(self._fetched, SettingsError):
            raise self._fetched.with_traceback(None)
        assert self._fetched
        return self._fetched

    async def _fetch(self, secret_name: str, profile_name: str) -> ClientConfig | ClusterProfile:
        if not secret_name and not profile_name:
            raise ObjectNotFoundError(
                "its MultiKueueCluster references no Secret or ClusterProfile. Only Kueue can read a Path."
            )
        assert self._manager.config
        client, namespaces = self._manager.get_client(), self._manager.config.namespaces
        if profile_name:
            return await read_cluster_profile(client, namespaces, profile_name)
        return await read_kubeconfig_secret(client, namespaces, secret_name)


def build_manager_provider(settings: Settings) -> UserKubeconfig:
    """Also validates the other local credential sources, so that an error stops mkgc at the start."""
    provider = _build_context_provider(settings, settings.context)
    provider.check()
    for context in settings.worker_contexts.values():
        _build_context_provider(settings, context).check()
    if settings.kubeconfigs and not settings.kubeconfigs.is_dir():
        raise SettingsError(f"--kubeconfigs: {settings.kubeconfigs} is not a directory. Check the path.")
    if settings.clusterprofile_provider_file:
        read_provider_file(settings.clusterprofile_provider_file)
    return provider


def _build_context_provider(settings: Settings, context: str | None) -> UserKubeconfig:
    return UserKubeconfig(settings.kubeconfig, context, as_user=settings.as_user, as_groups=settings.as_group)

"""Finds, merges and validates kubeconfigs.

kubernetes-asyncio's loader is not used: it keeps keys in temporary files until exit, reads a token file
once, merges KUBECONFIG in the wrong order and ignores impersonation.
"""

import os
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from msgspec import Struct
from msgspec.structs import replace

from mkgc.documents import convert_document, parse_mapping, read_file
from mkgc.errors import SettingsError
from mkgc.kube.config import ClientConfig
from mkgc.kube.endpoint import SIZE_LIMIT, ClusterEntry, Endpoint, UserEntry
from mkgc.text import escape_control_characters, quote_name, suggest_name

SERVICE_ACCOUNT = Path("/var/run/secrets/kubernetes.io/serviceaccount")

INLINE_KEYS = {
    "cluster": {"server", "certificate-authority-data", "tls-server-name", "proxy-url"},
    "user": {"token", "client-certificate-data", "client-key-data"},
}
IGNORED_KEYS = {"disable-compression", "extensions"}


class _ContextEntry(Struct):
    cluster: str
    user: str | None = None
    namespace: str | None = None


class _NamedEntry(Struct):
    name: str
    cluster: dict[str, Any] | None = None
    user: dict[str, Any] | None = None
    context: dict[str, Any] | None = None


class _KubeconfigDocument(Struct, rename="kebab"):
    current_context: str | None = None
    clusters: list[_NamedEntry] | None = None
    users: list[_NamedEntry] | None = None
    contexts: list[_NamedEntry] | None = None


class _ResolvedContext(Struct):
    """A context with its cluster and user entries, whose paths are absolute."""

    name: str
    cluster: ClusterEntry
    user: UserEntry
    namespace: str


class UserKubeconfig:
    """The user's own kubeconfig, located as kubectl does. It may reference files and commands."""

    def __init__(
        self,
        path: Path | None = None,
        context: str | None = None,
        *,
        follow_current: bool = False,
        as_user: str | None = None,
        as_groups: Sequence[str] = (),
    ) -> None:
        """`follow_current` tracks changes of current-context. `as_user` replaces the file's impersonation."""
        self._path = path
        self._context = context
        self._follow_current = follow_current
        self._as_user = as_user
        self._as_groups = list(as_groups)
        self._files: dict[Path, bytes] = {}
        self._context_entries: _ResolvedContext | None = None
        self._endpoint: Endpoint | None = None

    def check(self) -> None:
        """Validate the files, without running an exec plugin."""
        self._get_endpoint().build_static_config()

    async def load(self, *, refused: bool = False) -> ClientConfig:
        return await self._get_endpoint().load(refused=refused)

    def _get_endpoint(self) -> Endpoint:
        files = self._read_files()
        if self._endpoint and files == self._files:
            return self._endpoint
        description = f"kubeconfig {os.pathsep.join(map(str, files))}"
        if files:
            documents = [(path.parent, _parse(data, f"kubeconfig {path}")) for path, data in files.items()]
            context = _resolve_context(documents, self._context, description)
            description = f"context {quote_name(context.name)} in {description}"
            # A later `kubectl config use-context` must not switch the manager to another cluster.
            if not self._follow_current:
                self._context = context.name
        else:
            context, description = _build_in_cluster_context(), f"the service account in {SERVICE_ACCOUNT}"
        if self._as_user:
            context.user = replace(
                context.user, as_user=self._as_user, as_uid=None, as_groups=self._as_groups
            )
        # An unchanged context keeps its endpoint, and with it the exec plugin's cached credential.
        if not self._endpoint or context != self._context_entries:
            self._endpoint = Endpoint(context.cluster, context.user, description, context.namespace)
        self._files, self._context_entries = files, context
        return self._endpoint

    def _read_files(self) -> dict[Path, bytes]:
        """The content of each kubeconfig file. Empty in a pod that has none."""
        candidates = [self._path] if self._path else _get_default_paths()
        paths = [path for path in candidates if self._path or os.path.exists(path)]  # noqa: PTH110
        if not paths and (self._context or "KUBERNETES_SERVICE_HOST" not in os.environ):
            raise SettingsError(
                f"no kubeconfig at {', '.join(map(str, candidates))}. "
                "Pass --kubeconfig FILE, or set KUBECONFIG."
            )
        return {path: read_file(path, f"kubeconfig {path}", SIZE_LIMIT) for path in paths}


def parse_inline_kubeconfig(data: bytes, description: str) -> ClientConfig:
    """Parse an untrusted kubeconfig. It may reference no command and no file."""
    document = _parse(data, description)
    for section, entries in (("cluster", document.clusters), ("user", document.users)):
        for entry in entries or ():
            for key, value in (getattr(entry, section) or {}).items():
                is_unset = not value or (key == "insecure-skip-tls-verify" and value in ("false", "False"))
                if key not in INLINE_KEYS[section] | IGNORED_KEYS and not is_unset:
                    name = f'"{key}"' if re.fullmatch(r"[A-Za-z-]{1,30}", key) else "an unknown key"
                    raise SettingsError(f"{description} has {name}, but may contain only inline credentials.")
    context = _resolve_context([(Path(), document)], None, description)
    return Endpoint(context.cluster, context.user, description, context.namespace).build_static_config()


def _get_default_paths() -> list[Path]:
    paths = os.environ.get("KUBECONFIG", "").strip(os.pathsep) or "~/.kube/config"
    return [Path(os.path.expanduser(path)) for path in paths.split(os.pathsep) if path]  # noqa: PTH111


def _build_in_cluster_context() -> _ResolvedContext:
    host, port = os.environ["KUBERNETES_SERVICE_HOST"], os.environ.get("KUBERNETES_SERVICE_PORT", "443")
    server = f"https://[{host}]:{port}" if ":" in host else f"https://{host}:{port}"
    namespace_path = SERVICE_ACCOUNT / "namespace"
    remediation = "Mount the service account token, or pass --kubeconfig FILE."
    namespace = read_file(namespace_path, str(namespace_path), SIZE_LIMIT, remediation).decode().strip()
    cluster = ClusterEntry(server, certificate_authority=str(SERVICE_ACCOUNT / "ca.crt"))
    return _ResolvedContext("", cluster, UserEntry(token_file=str(SERVICE_ACCOUNT / "token")), namespace)


def _parse(data: bytes, description: str) -> _KubeconfigDocument:
    return convert_document(parse_mapping(data, description), _KubeconfigDocument, description)


def _resolve_context(
    documents: list[tuple[Path, _KubeconfigDocument]], context_name: str | None, description: str
) -> _ResolvedContext:
    """`documents` pairs each file's directory with its content. The first definition of a name wins."""

    def find_entry[T](section: str, name: str, entry_type: type[T]) -> tuple[Path, T]:
        names = []
        for directory, document in documents:
            for entry in getattr(document, f"{section}s") or ():
                if entry.name == name:
                    entry_description = f"{section} {quote_name(name)} in {description}"
                    return directory, convert_document(
                        getattr(entry, section) or {}, entry_type, entry_description
                    )
                names.append(entry.name)
        hint = suggest_name(name, names) or f" It has: {', '.join(names[:20]) or 'none'}."
        raise SettingsError(
            escape_control_characters(f"{description} has no {section} {quote_name(name)}.{hint}")
        )

    context_name = context_name or _get_default_context([document for _, document in documents], description)
    _, context = find_entry("context", context_name, _ContextEntry)
    cluster_directory, cluster = find_entry("cluster", context.cluster, ClusterEntry)
    directory, user = find_entry("user", context.user, UserEntry) if context.user else (Path(), UserEntry())
    cluster.certificate_authority = _resolve_path(cluster_directory, cluster.certificate_authority)
    user.token_file = _resolve_path(directory, user.token_file)
    user.client_certificate = _resolve_path(directory, user.client_certificate)
    user.client_key = _resolve_path(directory, user.client_key)
    if user.exec and os.sep in user.exec.command:
        user.exec = replace(user.exec, command=_resolve_path(directory, user.exec.command))
    return _ResolvedContext(context_name, cluster, user, context.namespace or "default")


def _get_default_context(documents: list[_KubeconfigDocument], description: str) -> str:
    """The first current-context, or else the only context."""
    if current := next((d.current_context for d in documents if d.current_context), None):
        return current
    names = [entry.name for document in documents for entry in document.contexts or ()]
    if not names:
        raise SettingsError(f"{description} has no contexts. Check that it is the right file.")
    if len(names) > 1:
        raise SettingsError(f"{description} has no current-context. Set one, or pass --context.")
    return names[0]


def _resolve_path(directory: Path, path: str | None) -> str | None:
    return str(directory.absolute() / path) if path else None

"""Builds a ClientConfig from a kubeconfig's cluster and user entries.

No error quotes a value of either entry: any field may hold a credential that was pasted by mistake.
"""

import base64
import re
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

import msgspec
from msgspec import Struct, field
from msgspec.structs import replace

from mkgc.documents import read_file
from mkgc.errors import SettingsError
from mkgc.kube.config import ClientConfig, get_environment_proxy, is_loopback
from mkgc.kube.exec_plugin import ExecConfig, ExecPlugin, get_plugin

SIZE_LIMIT = 8 * 2**20
"""For a kubeconfig, and for each file that it references."""
EXEC_EXTENSION = "client.authentication.k8s.io/exec"


class NamedExtension(Struct):
    name: str
    extension: Any = None


class ClusterEntry(Struct, rename="kebab", omit_defaults=True):
    server: str = ""
    certificate_authority: str | None = None
    certificate_authority_data: str | None = None
    insecure_skip_tls_verify: bool | None = None
    tls_server_name: str | None = None
    proxy_url: str | None = None
    extensions: list[NamedExtension] | None = None

    def get_extension(self, name: str) -> Any:
        return next((entry.extension for entry in self.extensions or () if entry.name == name), None)


class UserEntry(Struct, rename="kebab"):
    token: str | None = None
    token_file: str | None = field(default=None, name="tokenFile")
    client_certificate: str | None = None
    client_certificate_data: str | None = None
    client_key: str | None = None
    client_key_data: str | None = None
    exec: ExecConfig | None = None
    auth_provider: dict[str, Any] | None = None
    username: str | None = None
    as_user: str | None = field(default=None, name="as")
    as_uid: str | None = None
    as_groups: list[str] | None = None


class Endpoint:
    """A ConfigProvider for one cluster and one user. Each `load` rereads the files that they reference."""

    def __init__(
        self, cluster: ClusterEntry, user: UserEntry, description: str, namespace: str = "default"
    ) -> None:
        """`description` names the source of the entries in errors."""
        self._cluster = cluster
        self._user = user
        self._description = description
        self._namespace = namespace
        self._plugin: ExecPlugin | None = None

    async def load(self, *, refused: bool = False) -> ClientConfig:
        config = self.build_static_config()
        # As in client-go, static credentials take precedence over a plugin.
        if not self._user.exec or config.token or config.certificate:
            return config
        self._plugin = get_plugin(self._user.exec, self._build_cluster_info(config))
        description = f"the exec plugin of {self._description}"
        credential = await self._plugin.get_credential(description, refused=refused)
        return replace(
            config,
            token=_validate_token(credential.token, description),
            certificate=credential.client_certificate_data.encode(),
            key=credential.client_key_data.encode(),
            expires=credential.expires,
        )

    def build_static_config(self) -> ClientConfig:
        """The configuration without the exec plugin's credentials."""
        cluster, user, description = self._cluster, self._user, self._description
        file_token = self._read_file("tokenFile", user.token_file, "token").decode(errors="replace")
        token = _validate_token(file_token or user.token or "", description)
        if not token and not user.exec and (user.auth_provider or user.username):
            raise SettingsError(
                f"{description} uses auth-provider or a password. "
                "Use a token, a client certificate or an exec plugin."
            )
        server = self._validate_server(has_token=bool(token or user.exec))
        proxy = cluster.proxy_url or get_environment_proxy(server)
        if proxy.startswith("socks"):
            raise SettingsError(
                f"the proxy for {description} uses SOCKS. Use an HTTP proxy, or set NO_PROXY."
            )
        return ClientConfig(
            server=server,
            ca=self._read_pem(
                "certificate-authority", cluster.certificate_authority_data, cluster.certificate_authority
            ),
            insecure=bool(cluster.insecure_skip_tls_verify),
            tls_server_name=cluster.tls_server_name or "",
            proxy=proxy and _validate_url(proxy, f"the proxy for {description}"),
            token=token,
            is_token_from_file=bool(file_token),
            certificate=self._read_pem(
                "client-certificate", user.client_certificate_data, user.client_certificate
            ),
            key=self._read_pem("client-key", user.client_key_data, user.client_key),
            impersonate=self._build_impersonation_headers(),
            namespace=self._namespace,
        )

    def _read_file(self, key: str, path: str | None, inline_key: str) -> bytes:
        remediation = f"{key} must be a file's path. For the content itself, use {inline_key}."
        description = f"the {key} of {self._description}"
        return read_file(Path(path), description, SIZE_LIMIT, remediation) if path else b""

    def _read_pem(self, key: str, data: str | None, path: str | None) -> bytes:
        if not data:
            return self._read_file(key, path, f"{key}-data")
        try:
            return base64.b64decode("".join(data.split()), validate=True)
        except ValueError:
            raise SettingsError(
                f"the {key}-data of {self._description} is not base64. Encode the PEM file with base64."
            ) from None

    def _validate_server(self, *, has_token: bool) -> str:
        description = f"the server of {self._description}"
        server = _validate_url(self._cluster.server, description).rstrip("/")
        if "@" in server:
            raise SettingsError(f"{description} has a password in its URL. Use a token instead.")
        url = urlsplit(server)
        if has_token and url.scheme == "http" and not is_loopback(url.hostname or ""):
            raise SettingsError(f"{description} would receive the token unencrypted. Use https://.")
        return server

    def _build_impersonation_headers(self) -> tuple[tuple[str, str], ...]:
        user = self._user
        fields = [("User", user.as_user), ("Uid", user.as_uid), *(("Group", g) for g in user.as_groups or ())]
        headers = tuple((f"Impersonate-{name}", value) for name, value in fields if value)
        if not all(value.isprintable() for _, value in headers):
            raise SettingsError(
                f"a name to impersonate for {self._description} contains a line break or a control character."
            )
        return headers

    def _build_cluster_info(self, config: ClientConfig) -> dict[str, Any]:
        """The `spec.cluster` that a plugin with `provideClusterInfo` receives."""
        ca_data = base64.b64encode(config.ca).decode() or None
        cluster = replace(
            self._cluster, certificate_authority=None, certificate_authority_data=ca_data, extensions=None
        )
        return {**msgspec.to_builtins(cluster), "config": self._cluster.get_extension(EXEC_EXTENSION)}


def _validate_url(text: str, description: str) -> str:
    try:
        url = urlsplit(text)
        has_valid_characters = text.isprintable() and not re.search(r"[ ?#]", text)
        if has_valid_characters and url.scheme in ("https", "http") and url.hostname and url.port != 0:
            return text
    except ValueError:
        pass
    raise SettingsError(f"{description} must be a URL such as https://HOST:PORT.")


def _validate_token(text: str, description: str) -> str:
    token = text.strip()
    if not (token.isascii() and token.isprintable()):
        raise SettingsError(f"the token from {description} contains a line break or a non-ASCII character.")
    return token

"""The connection settings and credentials for one cluster."""

import ipaddress
import os
from contextlib import suppress
from typing import Protocol
from urllib.parse import SplitResult, urlsplit

from msgspec import Struct


class ClientConfig(Struct, frozen=True, kw_only=True):
    server: str
    ca: bytes = b""
    insecure: bool = False
    tls_server_name: str = ""
    proxy: str = ""
    token: str = ""
    is_token_from_file: bool = False
    """Whether `token` is reloaded from a file, such as a projected token that the kubelet rotates."""
    certificate: bytes = b""
    key: bytes = b""
    impersonate: tuple[tuple[str, str], ...] = ()
    """Impersonation headers."""
    namespace: str = "default"
    expires: float | None = None
    """The expiration time that an exec plugin reported, in epoch seconds."""

    def __repr__(self) -> str:
        return f"ClientConfig({self.server})"


class ConfigProvider(Protocol):
    async def load(self, *, refused: bool = False) -> ClientConfig:
        """Called every few seconds, so it must be cheap. `refused` means that the last result got a 401."""


def is_loopback(host: str) -> bool:
    with suppress(ValueError):
        return ipaddress.ip_address(host).is_loopback
    return host == "localhost"


def get_environment_proxy(server: str) -> str:
    """The proxy URL that kubectl selects for `server` from HTTPS_PROXY, HTTP_PROXY and NO_PROXY."""
    url = urlsplit(server)
    proxy = _get_variable(f"{url.scheme}_proxy")
    if not proxy or is_loopback(url.hostname or ""):
        return ""
    if any(_matches_no_proxy(url, entry.strip().lower()) for entry in _get_variable("no_proxy").split(",")):
        return ""
    return proxy if "://" in proxy else f"http://{proxy}"


def _get_variable(name: str) -> str:
    return os.environ.get(name.upper()) or os.environ.get(name, "")


def _matches_no_proxy(url: SplitResult, entry: str) -> bool:
    host = url.hostname or ""
    with suppress(ValueError):
        return ipaddress.ip_address(host) in ipaddress.ip_network(entry, strict=False)
    suffix = "." + entry.removeprefix("*.").lstrip(".")
    return entry == "*" or (
        suffix != "." and any(f".{n}".endswith(suffix) for n in (host, url.netloc.lower()))
    )

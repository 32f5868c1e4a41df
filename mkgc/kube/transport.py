"""The adapter for kubernetes-asyncio, which configures TLS and sends the requests."""

import math
import ssl
import tempfile
import time
from pathlib import Path
from types import SimpleNamespace
from typing import cast
from urllib.parse import urlsplit

import aiohttp

from mkgc import __version__
from mkgc.errors import SettingsError, describe_os_error
from mkgc.kube.config import ClientConfig, is_loopback
from mkgc.kube.errors import ClusterError
from mkgc.kube.response import build_status_error
from mkgc.runtime.imports import defer_imports_of

# These would load every generated model and urllib3, which takes 38 MiB and a third of a second.
with defer_imports_of(
    "kubernetes_asyncio", "kubernetes_asyncio.client", "kubernetes_asyncio.client.configuration"
):
    from kubernetes_asyncio.client.configuration import Configuration
    from kubernetes_asyncio.client.rest import RESTClientObject


class Transport:
    """A connection pool for one cluster. It follows no redirect, and sends each write at most once."""

    def __init__(self, config: ClientConfig) -> None:
        self.last_connected_at = math.inf
        """When the newest connection was established, on the monotonic clock."""
        self._config = config
        self._rest_client = _build_rest_client(config)
        self._session: aiohttp.ClientSession = self._rest_client.pool_manager
        self._session.headers.extend([("User-Agent", f"mkgc/{__version__}"), *config.impersonate])
        self._session.trace_configs.append(self._build_trace_config())
        self.set_token(config.token)

    def set_token(self, token: str) -> None:
        # Like kubectl, never send a token over a network in plaintext.
        url = urlsplit(self._config.server)
        is_confidential = url.scheme == "https" or is_loopback(url.hostname or "")
        self._auth_headers = {"Authorization": f"Bearer {token}"} if token and is_confidential else {}

    async def send(
        self, method: str, path: str, headers: dict[str, str], body: object, timeout: aiohttp.ClientTimeout
    ) -> aiohttp.ClientResponse:
        request = self._rest_client.request(
            method,
            self._config.server + path,
            headers={**headers, **self._auth_headers},
            body=body,
            _preload_content=False,
            _request_timeout=timeout,
        )
        return cast(aiohttp.ClientResponse, await request)

    async def open_websocket(self, path: str, protocol: str) -> aiohttp.ClientWebSocketResponse:
        return await self._session.ws_connect(
            self._config.server + path,
            protocols=[protocol],
            headers=self._auth_headers,
            proxy=self._config.proxy or None,
            server_hostname=self._config.tls_server_name or None,
        )

    async def close(self) -> None:
        await self._rest_client.close()

    def _build_trace_config(self) -> aiohttp.TraceConfig:
        """kubernetes-asyncio passes neither `allow_redirects` nor `middlewares` to aiohttp, so tracing hooks
        are the only public way to stop a redirect or a retry. tests/inputs/test_transport.py pins both."""

        async def record_connection(*_: object) -> None:
            self.last_connected_at = time.monotonic()

        trace_config = aiohttp.TraceConfig()
        trace_config.on_request_redirect.append(_refuse_redirect)
        trace_config.on_request_headers_sent.append(_record_write)
        trace_config.on_connection_create_start.append(_refuse_repeated_write)
        trace_config.on_connection_create_end.append(record_connection)
        trace_config.freeze()
        return trace_config


async def _refuse_redirect(_: object, __: object, params: aiohttp.TraceRequestRedirectParams) -> None:
    params.response.close()
    raise build_status_error(params.response.status, b"")


async def _record_write(
    session: object, context: SimpleNamespace, params: aiohttp.TraceRequestHeadersSentParams
) -> None:
    await _refuse_repeated_write(session, context, params)
    context.is_write_sent = params.method != "GET"


async def _refuse_repeated_write(_: object, context: SimpleNamespace, __: object) -> None:
    """aiohttp resends a DELETE or PUT after a disconnect, when the verdict behind it may have changed."""
    if getattr(context, "is_write_sent", False):
        raise aiohttp.ClientConnectionError


def _build_rest_client(config: ClientConfig) -> RESTClientObject:
    if b"ENCRYPTED" in config.key:
        raise SettingsError(f"the client key for {config.server} has a passphrase. Use an unencrypted key.")
    configuration = Configuration(host=config.server)
    configuration.verify_ssl = not config.insecure
    # Many cluster CAs lack X.509 extensions that Python requires and kubectl does not.
    configuration.disable_strict_ssl_verification = True
    configuration.tls_server_name = config.tls_server_name or None
    configuration.proxy = config.proxy or None
    configuration.trust_env = False
    # Each watch holds a connection, so the pool is unbounded and the callers limit their own requests.
    configuration.connection_pool_maxsize = 0
    try:
        # OpenSSL loads keys only from files. They are removed as soon as it has read them.
        with tempfile.TemporaryDirectory(prefix="mkgc-") as directory:
            files = {"ssl_ca_cert": config.ca, "cert_file": config.certificate, "key_file": config.key}
            for setting, content in files.items():
                if content:
                    Path(directory, setting).write_bytes(content)
                    setattr(configuration, setting, str(Path(directory, setting)))
            return RESTClientObject(configuration)
    except ssl.SSLError:
        raise SettingsError(
            f"the CA, client certificate or client key for {config.server} is not valid PEM, "
            "or the key does not match the certificate."
        ) from None
    except OSError as error:
        cause = describe_os_error(error, "Set TMPDIR to a writable directory.")
        raise ClusterError(f"cannot write a temporary file: {cause}") from None

"""Reads and decodes responses, and builds errors. No error quotes a body, except a Status message."""

import errno
import os
import re
from contextlib import suppress
from http import HTTPStatus

import aiohttp
import msgspec
from anyio.lowlevel import checkpoint_if_cancelled
from msgspec import Struct

from mkgc.errors import describe_os_error
from mkgc.kube.errors import (
    ClusterError,
    InvalidResponseError,
    NetworkError,
    NoResponseError,
    StatusError,
    TooLargeError,
)
from mkgc.text import truncate

OBJECT_LIMIT = 16 * 2**20
"""Maximum size of one object or watch event. The API server accepts no request over 3 MiB."""

DEPTH_LIMIT = 100
"""Deeper than any field that mkgc reads. The API server accepts 10,000 levels, which overflow the stack."""
_STRING_OR_BRACKET = re.compile(rb'"(?:[^"\\]++|\\.)*+"?|([\[{])|([\]}])')

MAX_RETRY_AFTER = 300
TRANSPORT_ERRORS = (aiohttp.ClientError, aiohttp.http.HttpProcessingError, OSError, ValueError)


class Details(Struct, rename="camel"):
    group: str = ""
    kind: str = ""
    name: str = ""
    uid: str = ""
    retry_after_seconds: int = 0


class Status(Struct):
    kind: str
    status: object = None
    code: int = 0
    message: str = ""
    details: Details | None = None


def decode[T](body: bytes | msgspec.Raw, target_type: type[T]) -> T:
    """Decode a JSON value as `target_type`."""
    try:
        try:
            return msgspec.json.decode(body, type=target_type)
        except RecursionError:
            # Otherwise one tenant's deeply nested object would fail the entire page or watch.
            return msgspec.json.decode(_prune_deep_values(bytes(body)), type=target_type)
    except (ValueError, RecursionError) as error:
        raise InvalidResponseError(f"cannot decode the API response: {error}") from None


def _prune_deep_values(body: bytes) -> bytes:
    """Replace each array or object at DEPTH_LIMIT with null."""
    segments, start, depth = [], 0, 0
    for token in _STRING_OR_BRACKET.finditer(body):
        if token[1]:
            depth += 1
            if depth == DEPTH_LIMIT:
                segments.append(body[start : token.start()])
        elif token[2]:
            if depth == DEPTH_LIMIT:
                start = token.end()
            depth -= 1
    return b"null".join([*segments, body[start:]])


async def read_body(response: aiohttp.ClientResponse, limit: int) -> bytes:
    chunks, size = [], 0
    while chunk := await response.content.readany():
        chunks.append(chunk)
        size += len(chunk)
        if size > limit:
            raise TooLargeError(f"the response exceeds the limit of {limit // 2**20} MiB")
    # A task that was woken before it was cancelled keeps running, and must not act on the body.
    await checkpoint_if_cancelled()
    return b"".join(chunks)


def build_status_error(code: int, body: bytes, retry_after: str = "", secret: str = "") -> StatusError:
    """`retry_after` is the Retry-After header. `secret` is redacted from the Status message."""
    message, about = f"HTTP {code}", None
    delay = int(retry_after[:6]) if retry_after.isdecimal() else 0
    with suppress(ValueError):
        message += f" {HTTPStatus(code).phrase}"
    try:
        status = decode(body, Status)
    except InvalidResponseError:
        status = None
    if status and status.kind == "Status":
        if status.message and status.message not in message:
            redacted = status.message.replace(secret, "***") if secret else status.message
            message += f": {truncate(redacted, 500)}"
        if details := status.details:
            about = (details.group, details.kind, details.name)
            delay = delay or max(details.retry_after_seconds, 0)
    if code == 401:
        message += ". The credentials are invalid or have expired: renew them"
    return StatusError(message, code, min(delay, MAX_RETRY_AFTER), about)


def build_transport_error(error: BaseException, server: str) -> ClusterError:
    """Describe `error` by its type, because aiohttp's messages can quote headers and a proxy's password."""
    if isinstance(error, OSError) and error.errno == errno.EMFILE:
        return ClusterError(f"cannot open a connection to {server}: {describe_os_error(error, '')}")
    if isinstance(error, aiohttp.ClientConnectorCertificateError):
        problem = getattr(error.certificate_error, "verify_message", "verification failed")
        cause = f"its certificate is not trusted ({problem}). Check the kubeconfig's CA and tls-server-name"
    elif isinstance(error, aiohttp.ClientSSLError):
        cause = "the TLS handshake failed"
    elif isinstance(error, aiohttp.ClientHttpProxyError):
        cause = f"the proxy responded with HTTP {error.status}"
    elif isinstance(error, TimeoutError):
        cause = "the request timed out"
    elif isinstance(error, aiohttp.ClientConnectorDNSError):
        cause = "the DNS lookup failed"
    elif isinstance(error, aiohttp.ClientConnectorError):
        cause = os.strerror(error.errno).lower() if error.errno else "the connection failed"
        if isinstance(error, aiohttp.ClientProxyConnectionError):
            cause = f"the proxy is unreachable ({cause})"
    else:
        cause = f"the connection was lost ({type(error).__name__})"
    is_unsent = isinstance(error, aiohttp.ClientConnectorError | aiohttp.ClientHttpProxyError)
    return (NetworkError if is_unsent else NoResponseError)(f"cannot reach {server}: {cause}")

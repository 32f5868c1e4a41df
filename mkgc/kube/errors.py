"""Errors of requests to a cluster."""

from mkgc.errors import MkgcError


class ClusterError(MkgcError):
    """No usable response. It proves nothing about the requested object."""

    code = "unreachable"
    """A metric label, which also distinguishes consecutive failures."""

    retry_after = 0.0
    retryable = True
    """Whether the same request may succeed after a short delay."""
    outcome_unknown = False
    """Whether the server may have executed the request despite the error."""


class NetworkError(ClusterError):
    """Name resolution, the proxy, the TCP connection or TLS failed."""


class NoResponseError(NetworkError):
    """The request may have been sent, but its response did not arrive completely."""

    outcome_unknown = True


class InvalidResponseError(ClusterError):
    code = "bad_answer"


class TooLargeError(InvalidResponseError):
    retryable = False


class ReconnectError(ClusterError):
    """The cluster is reachable, but this client must be replaced."""


class StatusError(ClusterError):
    """An HTTP status other than success."""

    def __init__(
        self, message: str, status: int, retry_after: float = 0, about: tuple[str, str, str] | None = None
    ) -> None:
        super().__init__(message)
        self.status = status
        self.code = str(status)
        self.retry_after = retry_after
        self.retryable = status in (409, 410, 429) or status >= 500
        self.outcome_unknown = status in (502, 504)
        self.about = about
        """Group, plural and name of the object in the Status details, if there are any."""


def has_status(error: BaseException | None, *statuses: int) -> bool:
    return isinstance(error, StatusError) and error.status in statuses

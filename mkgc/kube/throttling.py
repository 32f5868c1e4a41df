"""Retries requests that the API server throttles, as client-go does."""

from collections.abc import Awaitable, Callable

import anyio

from mkgc.kube.errors import StatusError

MAX_THROTTLED_RETRIES = 10
DEFAULT_RETRY_AFTER = 1.0


def get_throttle_delay(error: BaseException) -> float | None:
    """Seconds to wait after a 429, or after a 5xx with Retry-After. None for any other error."""
    if isinstance(error, StatusError) and (
        error.status == 429 or (error.status >= 500 and error.retry_after)
    ):
        return error.retry_after or DEFAULT_RETRY_AFTER
    return None


async def retry_if_throttled[T](send_request: Callable[[], Awaitable[T]]) -> T:
    """Not for live reads or writes: after a delay, those need a new verdict."""
    for _ in range(MAX_THROTTLED_RETRIES):
        try:
            return await send_request()
        except StatusError as error:
            if (delay := get_throttle_delay(error)) is None:
                raise
        await anyio.sleep(delay)
    return await send_request()

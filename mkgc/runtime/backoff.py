"""Retries that never give up."""

import random
from collections.abc import Awaitable, Callable

import anyio
from tenacity import AsyncRetrying, RetryCallState, retry_if_exception_type

from mkgc.errors import MkgcError


def build_retrying(
    first: float,
    longest: float,
    sleep: Callable[[float], Awaitable[None]] = anyio.sleep,
    longest_refused: float | None = None,
) -> AsyncRetrying:
    """Jittered exponential back-off. `sleep` may end early, but not before a Retry-After has passed.

    `longest_refused` applies to errors that do not pass by themselves, such as a 403.
    """
    retry_after = 0.0

    def wait(state: RetryCallState) -> float:
        nonlocal retry_after
        error = state.outcome and state.outcome.exception()
        retry_after = getattr(error, "retry_after", 0.0)
        limit = longest if getattr(error, "retryable", False) else longest_refused or longest
        return min(limit, first * 2.0 ** min(state.attempt_number - 1, 30)) * random.uniform(0.5, 1)

    async def pause(seconds: float) -> None:
        if retry_after:
            await anyio.sleep(retry_after)
        await sleep(max(seconds - retry_after, 0))

    # Only these: tenacity would otherwise retry a cancellation too.
    return AsyncRetrying(retry=retry_if_exception_type(MkgcError), wait=wait, sleep=pause)

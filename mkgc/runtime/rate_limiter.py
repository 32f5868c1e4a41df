"""A token bucket rate limiter."""

import time

import anyio


class RateLimiter:
    def __init__(self, rate: float, burst: float) -> None:
        """`rate` is in tokens per second, and 0 disables the limit."""
        self._rate = rate
        self._burst = self._tokens = burst
        self._refilled_at = time.monotonic()

    async def acquire(self, count: int = 1) -> None:
        if not self._rate:
            return
        now = time.monotonic()
        self._tokens = min(self._burst, self._tokens + (now - self._refilled_at) * self._rate) - count
        self._refilled_at = now
        if self._tokens < 0:
            await anyio.sleep(-self._tokens / self._rate)

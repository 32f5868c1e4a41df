"""An event loop whose clock jumps to the next timer, so that a test of long delays takes milliseconds."""

import asyncio
import functools
import selectors


class PausedSelector(selectors.DefaultSelector):
    now = 0.0

    def select(self, timeout=None):
        assert timeout is not None, "deadlock: no task is ready and no timer is set"
        self.now += timeout
        return super().select(0)


class PausedClockLoop(asyncio.SelectorEventLoop):
    def __init__(self):
        self._paused_selector = PausedSelector()
        super().__init__(self._paused_selector)

    def time(self):
        return self._paused_selector.now


def on_paused_clock(test):
    @functools.wraps(test)
    def run_test(*args, **kwargs):
        asyncio.run(test(*args, **kwargs), loop_factory=PausedClockLoop)

    return run_test


def get_time():
    return asyncio.get_running_loop().time()

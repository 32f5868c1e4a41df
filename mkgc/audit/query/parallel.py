"""An ordered `map` over forked processes."""

import gc
import os
import signal
from collections.abc import Callable, Iterable, Iterator
from typing import Any
lazy import multiprocessing
lazy import threading
lazy from concurrent.futures.process import BrokenProcessPool, ProcessPoolExecutor

from mkgc.errors import MkgcError

MAX_PROCESS_COUNT = 4

_function: Callable[[Any], Any]


def map_in_processes[T, R](function: Callable[[T], R], items: Iterable[T]) -> Iterator[R]:
    """Children inherit `function`, so it may be a closure, but its side effects are lost."""
    process_count = min(os.process_cpu_count() or 1, MAX_PROCESS_COUNT)
    if process_count == 1:
        yield from map(function, items)
        return
    context = multiprocessing.get_context("fork")
    with ProcessPoolExecutor(process_count, context, _initialize_child, (function,)) as executor:
        try:
            yield from executor.map(_call_function, items, buffersize=2 * process_count)
        except BrokenProcessPool:
            raise MkgcError(
                "a child process was killed while reading the log. Check the memory limit."
            ) from None


def _initialize_child(function: Callable[[Any], Any]) -> None:
    global _function
    _function = function
    # Records and rows form no reference cycles, so frequent collections only cost time.
    gc.set_threshold(100_000)
    # The parent handles Ctrl-C.
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    threading.Thread(target=_exit_with_parent, daemon=True).start()


def _exit_with_parent() -> None:
    """Without this, the children of a killed parent wait for work forever."""
    if parent := multiprocessing.parent_process():
        parent.join()
        os._exit(1)


def _call_function(item: Any) -> Any:
    return _function(item)

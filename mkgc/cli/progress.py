"""A progress line on standard error, if that is a terminal."""

import os
import shutil
import sys
from collections.abc import Callable
from contextlib import suppress

import anyio

from mkgc.cache.clusters import ClusterSet
from mkgc.text import escape_control_characters

INITIAL_DELAY = 1.0
REFRESH_INTERVAL = 0.1
ERASE_LINE = "\r\x1b[K"


async def show_progress(describe: Callable[[], str]) -> None:
    """Display the result of `describe` until cancelled."""
    if not sys.stderr.isatty() or os.environ.get("TERM") == "dumb":
        await anyio.sleep_forever()
    await anyio.sleep(INITIAL_DELAY)
    displayed = ""
    try:
        while True:
            line = escape_control_characters(describe())[: shutil.get_terminal_size().columns - 1]
            # Redraw only on a change, since a credential plugin may be showing a prompt.
            if line != displayed:
                _write((ERASE_LINE if displayed else "") + line)
                displayed = line
            await anyio.sleep(REFRESH_INTERVAL)
    finally:
        _write(ERASE_LINE)


def describe_sync(clusters: ClusterSet) -> str:
    informer_sets = [clusters.manager, *clusters.workers.values()]
    pending = [informers.name for informers in informer_sets if not informers.status.is_settled]
    if not clusters.workers and pending:
        return "Reading the manager..."
    suffix = f"; waiting for {', '.join(pending)}" if pending else ""
    return f"Read {len(informer_sets) - len(pending)} of {len(informer_sets)} clusters{suffix}..."


def _write(text: str) -> None:
    # A terminal that has hung up must not abort the command.
    with suppress(OSError):
        print(text, end="", file=sys.stderr, flush=True)

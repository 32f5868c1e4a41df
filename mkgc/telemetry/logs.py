"""Structured logs, on standard error."""

import atexit
import sys
from functools import cache
from typing import Any

import msgspec
import structlog
from structlog.typing import EventDict, WrappedLogger

from mkgc.runtime.background_writer import BackgroundWriter
from mkgc.text import escape_control_characters


@cache
def _get_writer() -> BackgroundWriter:
    """A reader that blocks must not block the controllers."""
    atexit.register(flush)
    return BackgroundWriter(sys.stderr.fileno())


def flush() -> None:
    """Call before writing to standard error in another way."""
    _get_writer().drain(0.5)


class _Logger:
    def _write(self, line: str) -> None:
        _get_writer().offer(line.encode(errors="backslashreplace") + b"\n")

    debug = info = warning = error = critical = _write


def _render_json(_: WrappedLogger, __: str, entry: EventDict) -> str:
    # Under "event", a reader of `kubectl logs` would mistake a log line for an audit record.
    head = {"time": entry.pop("time"), "level": entry.pop("level"), "message": entry.pop("event")}
    return msgspec.json.encode({**head, **entry}, enc_hook=str).decode()


def _render_text(_: WrappedLogger, __: str, entry: EventDict) -> str:
    trace = entry.pop("exception", None)
    head = f"{entry.pop('time')[11:19]} {entry.pop('level'):7} {entry.pop('event')}"
    line = escape_control_characters("  ".join([head, *(f"{key}={value}" for key, value in entry.items())]))
    return f"{line}\n{trace}" if trace else line


def configure(level: str, style: str) -> None:
    is_text = style == "text" or (style == "auto" and sys.stderr.isatty())

    def create_logger(*_: Any) -> _Logger:
        return _Logger()

    structlog.configure(
        processors=[
            structlog.processors.add_log_level,
            structlog.processors.TimeStamper("iso", key="time"),
            structlog.processors.format_exc_info,
            _render_text if is_text else _render_json,
        ],
        wrapper_class=structlog.make_filtering_bound_logger(level),
        logger_factory=create_logger,
        cache_logger_on_first_use=True,
    )

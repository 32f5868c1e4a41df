"""The entry point. It imports no library before its SIGTERM handler is installed."""

import io
import os
import signal
import sys

lazy from cyclopts import CycloptsError

lazy from mkgc.cli.commands import app, describe_usage_error
lazy from mkgc.errors import Exit, MkgcError
lazy from mkgc.text import escape_control_characters


def main() -> None:
    # The kernel discards a SIGTERM for PID 1 that has no handler. Nothing needs cleanup until a command
    # replaces this handler with its own, and an exception could be swallowed by an import.
    signal.signal(signal.SIGTERM, lambda number, _: os._exit(128 + number))
    if sys.stdout is None:
        sys.exit(_report_error("standard output is closed. Redirect it to /dev/null.", Exit.INVALID_SETTINGS))
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        exit_code = _run_command()
        sys.stdout.flush()
    except KeyboardInterrupt:
        exit_code = 128 + signal.SIGINT
    except BrokenPipeError:
        # The reader has exited, as `head` does. Python would report the error again when it flushes at exit.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        exit_code = 128 + signal.SIGPIPE
    sys.exit(exit_code)


def _run_command() -> int:
    try:
        return app(exit_on_error=False, print_error=False) or Exit.SUCCESS
    except CycloptsError as error:
        return _report_error(describe_usage_error(error), Exit.INVALID_SETTINGS)
    except MkgcError as error:
        return _report_error(str(error), error.exit_code)


def _report_error(message: str, exit_code: int) -> int:
    print("mkgc:", "\n".join(map(escape_control_characters, message.split("\n"))), file=sys.stderr)
    return exit_code

"""Errors that reach the user as a message and an exit code, with no traceback."""

import errno
import os
import resource
from enum import IntEnum


class Exit(IntEnum):
    SUCCESS = 0
    FAILED = 1
    INVALID_SETTINGS = 2
    WORKER_UNREADABLE = 3
    FINDINGS_PRESENT = 4


class MkgcError(Exception):
    """The message names the subject, the cause and the fix, and never contains a credential."""

    exit_code = Exit.FAILED


class SettingsError(MkgcError):
    exit_code = Exit.INVALID_SETTINGS


def describe_os_error(error: OSError, remediation: str) -> str:
    """The cause of `error` without its file name, then `remediation` unless descriptors are exhausted."""
    if error.errno == errno.EMFILE:
        limit, _ = resource.getrlimit(resource.RLIMIT_NOFILE)
        return (
            f"too many open files (RLIMIT_NOFILE is {limit}). Each watch needs a file descriptor: "
            "raise the hard limit (ulimit -Hn), or pass fewer --namespace values."
        )
    return f"{os.strerror(error.errno) if error.errno else type(error).__name__}. {remediation}"

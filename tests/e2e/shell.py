"""Runs commands as the reader of docs/install.md does: in a shell, in the repository's root."""

import os
import re
import sys
from pathlib import Path

from tests.deploy.chart import ROOT, run_program
from tests.e2e.images import MKGC_REPOSITORY

COMMAND_TIMEOUT = 180
VARIABLES = {"PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"}

_PLACEHOLDERS = {
    "REGISTRY/mkgc": MKGC_REPOSITORY,
    "gpu-east": "worker1",
    "east": "worker1",
    "team-a": "default",
}


def run_shell(command, stdin=""):
    """Return the command's standard output, or raise CommandError."""
    argv = ["timeout", "--verbose", str(COMMAND_TIMEOUT), "bash", "-e", "-o", "pipefail", "-c", command]
    return run_program(*argv, stdin=stdin, env=VARIABLES)


def run_documented(command):
    """Run a command that must appear in docs/install.md, with the guide's placeholders replaced."""
    guide = re.sub(r" *\\\n *", " ", (ROOT / "docs/install.md").read_text())
    assert command in guide, f"docs/install.md does not contain: {command}"
    for placeholder, value in _PLACEHOLDERS.items():
        command = re.sub(rf"\b{placeholder}\b", value, command)
    return run_shell(command)

"""Helpers that read the output of a command."""

import re
import shlex


def unwrap_text(text):
    return " ".join(text.split())


def list_commands(text, prefix):
    """Return the arguments of each indented command in `text` that starts with `prefix`."""
    return [shlex.split(line)[1:] for line in re.findall(rf"^ +({prefix} .*)$", text, re.MULTILINE)]

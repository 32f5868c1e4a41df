"""The entry point, help and completion."""

import signal
import subprocess
import sys

import pytest

from mkgc import __version__
from mkgc.cli.commands import COMMANDS
from tests.support.commands import build_environment, run_mkgc


@pytest.mark.parametrize("command", COMMANDS)
async def test_help_has_an_example_and_only_the_commands_own_flags(command):
    text = (await run_mkgc(command, "--help")).stdout
    assert f"mkgc {command}" in text.rpartition("Example")[2]
    assert ("--leader-elect" in text) == (command == "run")


def test_top_level_help_imports_no_command():
    code = "import sys; from mkgc.cli.commands import app; app(['--help']); print(*sys.modules)"
    text = subprocess.check_output([sys.executable, "-c", code], text=True, env=build_environment())
    assert "mkgc plan --context manager" in text
    assert not {"pydantic", "aiohttp", "mkgc.cli.plan", "mkgc.cli.audit"} & set(text.split())


async def test_bash_completes_a_flag():
    script = (await run_mkgc("completion", "bash")).stdout
    script += "\nCOMP_WORDS=(mkgc plan --worker-c); COMP_CWORD=2; COMP_LINE='mkgc plan --worker-c'"
    script += '\nCOMP_POINT=${#COMP_LINE}; _mkgc; echo "${COMPREPLY[@]}"'
    assert subprocess.check_output(["bash"], input=script, text=True).split() == ["--worker-context"]


async def test_version_is_a_command_and_a_flag():
    for argument in ("version", "--version"):
        result = await run_mkgc(argument)
        assert (result.code, result.stdout) == (0, f"mkgc {__version__}\n")


def test_sigterm_handler_is_installed_before_the_first_library_is_imported():
    # PID 1 gets no signal that lacks a handler, so death by the signal's default action would fail here.
    code = """
import os, signal, sys, types
def find_spec(name, *_):
    if name.partition(".")[0] not in {"mkgc", *sys.stdlib_module_names}:
        os.kill(os.getpid(), signal.SIGTERM)
sys.meta_path.insert(0, types.SimpleNamespace(find_spec=find_spec))
from mkgc.cli.main import main
main()
"""
    result = subprocess.run([sys.executable, "-c", code, "run"], env=build_environment(), capture_output=True)
    assert (result.returncode, result.stderr) == (128 + signal.SIGTERM, b"")

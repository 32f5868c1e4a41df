"""YAML whose aliases expand exponentially is refused before it is expanded."""

import subprocess
import sys
from pathlib import Path

import pytest

from mkgc.documents import parse_mapping

ADDRESS_SPACE_KIB = 2**20
LOAD_FILE = """
import asyncio, pathlib, sys, time
from mkgc.errors import SettingsError
from mkgc.kube.kubeconfig import UserKubeconfig
from mkgc.kueue.access_providers import read_provider_file
from mkgc.settings import Settings

path, started_at = pathlib.Path("file"), time.process_time()
try:
    {}
except SettingsError as error:
    print(time.process_time() - started_at, error)
"""
KUBECONFIG = """
contexts: [{name: a, context: {cluster: a, user: a}}]
users: [{name: a, user: {exec: {apiVersion: v1, command: "true", provideClusterInfo: true}}}]
clusters: [{name: a, cluster: {server: "https://127.0.0.1:1", extensions: [
  {name: client.authentication.k8s.io/exec, extension: VALUE}]}}]
"""
FILES = {
    "config": ("grace: VALUE", "Settings(config=path)"),
    "kubeconfig": (KUBECONFIG, "asyncio.run(UserKubeconfig(path).load())"),
    "providers": ("providers: VALUE", "read_provider_file(path)"),
}


def build_alias_chain(template, length):
    steps = (f"&a{n + 1} " + template.replace("*", f"*a{n}") for n in range(length))
    return f"[&a0 x, {', '.join(steps)}]"


VALUES = {
    "wide": (build_alias_chain("[*, *, *, *, *, *, *, *, *]", 30), "aliases expand to more than 1 MiB"),
    "mappings": (build_alias_chain("{a: *, b: *}", 60), "aliases expand to more than 1 MiB"),
    "long scalar": (f"[&a {'x' * 100_000}{', *a' * 100_000}]", "aliases expand to more than 1 MiB"),
    "deep": (build_alias_chain("[" * 50 + "*" + "]" * 50, 2000), "nesting depth exceeds 100"),
    "recursive": ("&a [*a]", "undefined alias"),
}


@pytest.mark.skipif(sys.platform != "linux", reason="macOS does not enforce ulimit -v")
@pytest.mark.parametrize(
    ("file", "value"),
    [*(("config", value) for value in VALUES), ("kubeconfig", "wide"), ("providers", "wide")],
)
def test_alias_bomb_is_refused_within_a_second_and_a_memory_limit(file, value):
    (template, statement), (text, expected_error) = FILES[file], VALUES[value]
    Path("file").write_text(template.replace("VALUE", text))
    limited_python = ["sh", "-c", f'ulimit -v {ADDRESS_SPACE_KIB}; exec "$@"', "sh", sys.executable]
    output = subprocess.check_output([*limited_python, "-c", LOAD_FILE.format(statement)], text=True)
    cpu_seconds, _, message = output.partition(" ")
    assert expected_error in message
    assert float(cpu_seconds) < 1


def test_aliases_and_merge_keys_follow_the_yaml_specification():
    content = "a: &a {x: 1, y: 1}\nb: &b {y: 2, z: ~}\nc: {x: '~', <<: [*a, *b]}\nd: *a"
    document = parse_mapping(content, "file")
    assert (document["c"], document["d"]) == ({"x": "~", "y": "1", "z": None}, {"x": "1", "y": "1"})

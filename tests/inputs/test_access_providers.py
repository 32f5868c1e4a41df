"""The file of --clusterprofile-provider-file, and the one that Kueue's configuration implies."""

import json
from pathlib import Path

import pytest

from mkgc.errors import SettingsError
from mkgc.kube.endpoint import ClusterEntry, NamedExtension
from mkgc.kueue.access_providers import (
    ARGS_EXTENSION,
    ENV_EXTENSION,
    read_provider_file,
    render_provider_file,
)

EXEC_CONFIG = {
    "command": "get-token",
    "apiVersion": "client.authentication.k8s.io/v1",
    "args": ["--file"],
    "env": [{"name": "A", "value": "file"}],
    "provideClusterInfo": True,
}
CLUSTER = ClusterEntry(
    extensions=[
        NamedExtension(ARGS_EXTENSION, ["--profile"]),
        NamedExtension(ENV_EXTENSION, {"A": "profile", "B": "profile"}),
    ]
)


def load_providers(content):
    Path("providers.json").write_text(
        content if isinstance(content, str) else json.dumps({"providers": content})
    )
    return read_provider_file(Path("providers.json"))


@pytest.mark.parametrize(
    ("policies", "expected_args", "expected_env"),
    [
        ({}, ("--file",), {"A": "file"}),
        (
            {"profileSourcedCLIArgsPolicy": "Ignore", "profileSourcedEnvVarsPolicy": "Ignore"},
            ("--file",),
            {"A": "file"},
        ),
        ({"profileSourcedCLIArgsPolicy": "Append"}, ("--file", "--profile"), {"A": "file"}),
        ({"profileSourcedEnvVarsPolicy": "AppendIfNotExists"}, ("--file",), {"A": "file", "B": "profile"}),
        ({"profileSourcedEnvVarsPolicy": "Replace"}, ("--file",), {"A": "profile", "B": "profile"}),
    ],
)
def test_profile_adds_arguments_and_variables_only_if_a_policy_allows_it(
    policies, expected_args, expected_env
):
    [provider] = load_providers([{"name": "cloud", "execConfig": EXEC_CONFIG, **policies}])
    config = provider.build_exec_config(CLUSTER, "the profile")
    assert (config.args, {v.name: v.value for v in config.env}) == (expected_args, expected_env)
    assert config.interactive_mode == "Never"


@pytest.mark.parametrize(
    ("content", "expected_error"),
    [
        ("", "missing required field `providers`"),
        ('{"providers": [', "invalid YAML"),
        ([{"name": "cloud"}], r"`execConfig` - at `\$.providers\[0\]`"),
        (
            [{"name": "cloud", "execConfig": EXEC_CONFIG, "profileSourcedCLIArgsPolicy": "All"}],
            "CLIArgsPolicy",
        ),
    ],
)
def test_invalid_provider_file_gets_an_error_that_names_the_flag_and_the_cause(content, expected_error):
    with pytest.raises(
        SettingsError, match=f"--clusterprofile-provider-file providers.json.*{expected_error}"
    ):
        load_providers(content)


@pytest.mark.parametrize(("key", "expected_name"), [("accessProviders", "new"), ("unknown", "old")])
def test_rendered_file_has_kueues_providers_and_no_policy(key, expected_name):
    section = {
        "credentialsProviders": [{"name": "old", "execConfig": EXEC_CONFIG}],
        key: [{"name": "new", "execConfig": EXEC_CONFIG, "profileSourcedCLIArgsPolicy": "Append"}],
    }
    rendered = render_provider_file(section)
    assert json.loads(rendered) == {"providers": [{"name": expected_name, "execConfig": EXEC_CONFIG}]}
    assert [provider.name for provider in load_providers(rendered)] == [expected_name]


@pytest.mark.parametrize("section", [None, {}, "text", {"accessProviders": [{"name": "incomplete"}]}])
def test_no_file_is_rendered_without_valid_providers(section):
    assert render_provider_file(section) is None

"""Kubeconfig parsing. No test connects to the servers that the files reference."""

import json
import traceback
from base64 import b64encode
from pathlib import Path

import msgspec
import pytest
import yaml

from mkgc.errors import SettingsError
from mkgc.kube import kubeconfig
from mkgc.kube.config import get_environment_proxy
from mkgc.kube.endpoint import SIZE_LIMIT, UserEntry
from mkgc.kube.errors import ClusterError
from mkgc.kube.kubeconfig import UserKubeconfig, parse_inline_kubeconfig
from mkgc.kueue.credentials import build_manager_provider
from mkgc.settings import Settings

TOKEN = "s3cr3t-t0ken"


def build_document(name="east", cluster=(), user=(), **fields):
    return {
        "current-context": name,
        "clusters": [{"name": name, "cluster": {"server": f"https://{name}.example:6443", **dict(cluster)}}],
        "users": [{"name": name, "user": {"token": TOKEN, **dict(user)}}],
        "contexts": [{"name": name, "context": {"cluster": name, "user": name}}],
        **fields,
    }


def build_yaml(**parts):
    return yaml.safe_dump(build_document(**parts))


def write_file(content, path="config"):
    Path(path).parent.mkdir(exist_ok=True)
    Path(path).write_text(content)
    return Path(path)


async def test_first_file_of_kubeconfig_wins_and_the_others_add_to_it(monkeypatch):
    write_file(build_yaml(), "a")
    write_file(build_yaml(name="west"), "b")
    write_file(build_yaml(user={"token": "shadowed"}), "c")
    monkeypatch.setenv("KUBECONFIG", "missing:a::b:c")
    config = await UserKubeconfig().load()
    assert (config.server, config.token) == ("https://east.example:6443", TOKEN)
    assert (await UserKubeconfig(context="west").load()).server == "https://west.example:6443"
    assert (await UserKubeconfig(Path("c")).load()).token == "shadowed"


async def test_default_is_in_the_home_directory():
    with pytest.raises(SettingsError, match=r"no kubeconfig at .*\.kube/config\. Pass --kubeconfig"):
        UserKubeconfig().check()
    write_file(build_yaml(), ".kube/config")
    assert (await UserKubeconfig().load()).token == TOKEN


async def test_pod_uses_its_service_account(monkeypatch, tmp_path):
    for name, content in {"token": TOKEN, "ca.crt": "authority", "namespace": "mkgc\n"}.items():
        write_file(content, name)
    monkeypatch.setattr(kubeconfig, "SERVICE_ACCOUNT", tmp_path)
    monkeypatch.setenv("KUBERNETES_SERVICE_HOST", "2001:db8::1")
    config = await UserKubeconfig().load()
    assert (config.server, config.token, config.namespace) == ("https://[2001:db8::1]:443", TOKEN, "mkgc")


async def test_paths_are_relative_to_the_file_and_a_token_file_is_reloaded():
    path = write_file(
        build_yaml(cluster={"certificate-authority": "ca"}, user={"tokenFile": "token"}), "sub/config"
    )
    write_file("authority", "sub/ca")
    provider = UserKubeconfig(path)
    for token in ("first", "second"):
        write_file(f"{token}\n", "sub/token")
        config = await provider.load()
        assert (config.token, config.ca, config.is_token_from_file) == (token, b"authority", True)


async def test_switching_the_current_context_does_not_switch_the_manager():
    east, west = build_document(), build_document("west")
    both = {key: east[key] + west[key] for key in ("clusters", "users", "contexts")}
    provider = UserKubeconfig(Path("config"))
    for current in ("east", "west"):
        write_file(json.dumps(both | {"current-context": current}))
        assert (await provider.load()).server == "https://east.example:6443"


async def test_impersonation_becomes_headers():
    config = await UserKubeconfig(write_file(build_yaml(user={"as": "me", "as-groups": ["a"]}))).load()
    assert config.impersonate == (("Impersonate-User", "me"), ("Impersonate-Group", "a"))


def test_unknown_context_gets_a_suggestion():
    with pytest.raises(SettingsError, match=r'no context "eats"\. Did you mean "east"'):
        UserKubeconfig(write_file(build_yaml()), "eats").check()


def test_file_over_the_limit_is_refused():
    with pytest.raises(SettingsError, match="exceeds the limit of 8 MiB"):
        UserKubeconfig(write_file("#" * (SIZE_LIMIT + 1))).check()


INVALID_KUBECONFIGS = [
    ("", "has no contexts"),
    ("contexts: [{name: a}, {name: b}]", "no current-context"),
    ("current-context: a\xa0b", r'no context "a\\xa0b"'),
    (TOKEN, "key: value"),
    (build_yaml(users=[]), 'no user "east"'),
    (build_yaml(users=TOKEN), "malformed"),
    (build_yaml(user={"token": [TOKEN]}), "malformed"),
    (build_yaml(user={"token": f"{TOKEN}\nx"}), "line break"),
    (build_yaml(user={"client-key-data": f"-----BEGIN {TOKEN}-----"}), "not base64"),
    (build_yaml(cluster={"server": TOKEN}), "must be a URL"),
    (build_yaml(cluster={"server": f"https://east.example:{TOKEN}"}), "must be a URL"),
    (build_yaml(cluster={"server": f"https://east.example?token={TOKEN}"}), "must be a URL"),
    (build_yaml(cluster={"server": f"https://me:{TOKEN}@east.example"}), "password in its URL"),
    (build_yaml(cluster={"server": "http://east.example"}), "unencrypted"),
    (build_yaml(cluster={"proxy-url": f"socks5://me:{TOKEN}@proxy.example"}), "SOCKS"),
    (build_yaml(user={"token": "", "username": "me", "password": TOKEN}), "password|inline"),
    (build_yaml(user={"as": "me\r\nyou"}), "line break|inline"),
    *(
        (build_yaml().replace(TOKEN, form.format(TOKEN)), "YAML|tag")
        for form in ('"{}', "*{}", "!{}", "!{}!x y", "{}: x: y", "!!int {}", "!!bool {}", "@{}", "[{}")
    ),
]


@pytest.mark.parametrize(
    ("content", "expected_error"), INVALID_KUBECONFIGS, ids=range(len(INVALID_KUBECONFIGS))
)
@pytest.mark.parametrize("in_secret", [False, True])
def test_invalid_kubeconfig_gets_an_error_that_names_the_cause_and_no_token(
    content, expected_error, in_secret
):
    with pytest.raises(SettingsError, match=expected_error) as raised:
        parse_inline_kubeconfig(content.encode(), "Secret") if in_secret else UserKubeconfig(
            write_file(content)
        ).check()
    assert TOKEN not in "".join(traceback.format_exception(raised.value))


def test_secret_may_contain_inline_credentials():
    data = b64encode(b"pem" * 40).decode()
    cluster = {"certificate-authority-data": f"{data[:64]}\n{data[64:]}\n", "insecure-skip-tls-verify": False}
    user = {"client-certificate-data": data, "client-key-data": data, "exec": None}
    config = parse_inline_kubeconfig(build_yaml(cluster=cluster, user=user).encode(), "Secret")
    assert (config.ca, config.certificate, config.key) == (b"pem" * 40,) * 3
    assert (config.token, config.insecure, config.is_token_from_file) == (TOKEN, False, False)
    assert TOKEN not in repr(config)


@pytest.mark.parametrize(
    ("section", "key", "value"),
    [
        ("user", "exec", {"apiVersion": "client.authentication.k8s.io/v1", "command": "true"}),
        ("user", "auth-provider", {"name": "oidc"}),
        ("user", "as", "admin"),
        ("user", "not-yet-invented", "x"),
        ("cluster", "insecure-skip-tls-verify", True),
        *(("user", key, "false") for key in ("tokenFile", "client-key", "client-certificate")),
        ("cluster", "certificate-authority", "false"),
    ],
)
def test_secret_may_reference_no_command_and_no_file(section, key, value):
    write_file("a file of mkgc's own", "false")
    with pytest.raises(SettingsError, match=f'"{key}", but may contain only inline credentials'):
        parse_inline_kubeconfig(build_yaml(**{section: {key: value}}).encode(), "Secret")


@pytest.mark.parametrize(
    ("host", "no_proxy", "is_direct"),
    [
        ("api.east.example", "", False),
        ("api.east.example", "other.example, east.example", True),
        ("api.east.example", ".east.example", True),
        ("api.east.example", "*.east.example", True),
        ("api.east.example", "localhost,*", True),
        ("api.east.example", "API.east.example:6443", True),
        ("api.east.example", "api.east.example:443", False),
        ("api.beast.example", "east.example", False),
        ("192.0.2.7", "192.0.2.0/24", True),
        ("192.0.2.7", "192.0.2.7:6443", True),
        ("192.0.2.7", "198.51.100.0/24", False),
        ("[2001:db8::1]", "2001:db8::/32", True),
        ("127.0.0.1", "", True),
        ("localhost", "", True),
    ],
)
def test_no_proxy_is_read_as_kubectl_reads_it(monkeypatch, host, no_proxy, is_direct):
    monkeypatch.setenv("HTTPS_PROXY", "proxy.example:3128")
    monkeypatch.setenv("NO_PROXY", no_proxy)
    assert get_environment_proxy(f"https://{host}:6443") == ("" if is_direct else "http://proxy.example:3128")


def test_clusters_proxy_url_overrides_the_variables(monkeypatch):
    monkeypatch.setenv("HTTPS_PROXY", "http://proxy.example")
    assert parse_inline_kubeconfig(build_yaml().encode(), "Secret").proxy == "http://proxy.example"
    monkeypatch.setenv("NO_PROXY", "*")
    own = build_yaml(cluster={"proxy-url": "http://own.example"})
    assert parse_inline_kubeconfig(own.encode(), "Secret").proxy == "http://own.example"


async def test_as_flag_replaces_the_impersonation_of_the_file():
    path = write_file(build_yaml(user={"as": "me", "as-uid": "1", "as-groups": ["system:masters"]}))
    config = await build_manager_provider(Settings(kubeconfig=path, as_user="you", as_group=["ml"])).load()
    assert config.impersonate == (("Impersonate-User", "you"), ("Impersonate-Group", "ml"))


MARKER = "Marked0Value0f00dfeed"
MARKED_VALUES = [
    MARKER,
    f"dir/{MARKER}",
    MARKER * 300,
    f"{MARKER}\n{MARKER}",
    f"{MARKER}\0",
    [MARKER],
    {MARKER: MARKER},
]
USER_KEYS = [*(field.encode_name for field in msgspec.structs.fields(UserEntry)), "password", "as-user-extra"]
ECHOING_PLUGIN = {
    "apiVersion": "v1",
    "command": "sh",
    "args": ["-c", 'echo "$@" "$SECRET" >&2; exit 1', "sh"],
}


def build_marked_users(key):
    if key in USER_KEYS:
        return [{key: value} for value in MARKED_VALUES]
    overrides = [{key: value} for value in MARKED_VALUES]
    if key == "args":
        overrides += [
            {key: [*ECHOING_PLUGIN[key], value]} for value in (*MARKED_VALUES, f"--secret={MARKER}")
        ]
    if key == "env":
        overrides += [{key: [{"name": "SECRET", "value": value}]} for value in MARKED_VALUES]
        overrides += [{key: [{"name": f"{MARKER}=", "value": ""}]}]
    return [{"exec": ECHOING_PLUGIN | override} for override in overrides]


@pytest.mark.parametrize(
    "key", [*USER_KEYS, "command", "args", "env", "apiVersion", "interactiveMode", "provideClusterInfo"]
)
async def test_no_value_of_a_user_entry_appears_in_any_output(key, capfd):
    outputs = []
    for user in build_marked_users(key):
        content = build_yaml(user={"token": None, **user})
        try:
            outputs.append(repr(await UserKubeconfig(write_file(content)).load()))
        except (SettingsError, ClusterError) as error:
            outputs += traceback.format_exception(error)
        try:
            outputs.append(repr(parse_inline_kubeconfig(content.encode(), "Secret")))
        except SettingsError as error:
            outputs += traceback.format_exception(error)
    assert MARKER not in "".join([*outputs, *capfd.readouterr()])


def test_inline_data_under_a_path_key_is_explained():
    path = write_file(build_yaml(user={"client-key": b64encode(b"key").decode()}))
    with pytest.raises(SettingsError, match=r'client-key of context "east".*use client-key-data'):
        UserKubeconfig(path).check()

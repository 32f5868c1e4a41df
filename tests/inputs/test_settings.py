import re
from pathlib import Path

import pytest

from mkgc.errors import SettingsError
from mkgc.settings import CONFIG_LIMIT, EXTERNAL_NAMES, Settings


def load_from_file(content, **flags):
    Path("mkgc.yaml").write_bytes(content if isinstance(content, bytes) else content.encode())
    return Settings(config="mkgc.yaml", **flags)


def test_defaults_are_a_dry_run_with_every_guard():
    settings = Settings()
    assert (settings.dry_run, settings.origin, settings.listen) == (True, None, "127.0.0.1:8080")
    assert (settings.grace, settings.max_orphans, len(settings.reasons)) == (15, 0, 4)


def test_flag_overrides_variable_and_variable_overrides_file(monkeypatch):
    monkeypatch.setenv("MKGC_GRACE", "2s")
    monkeypatch.setenv("MKGC_MAX_ORPHANS", "2")
    settings = load_from_file("grace: 3s\nmax-orphans: 3\nqps: 3\n", grace="1s")
    assert (settings.grace, settings.max_orphans, settings.qps) == (1, 2, 3)


def test_variable_names_the_file_and_an_empty_one_is_unset(monkeypatch):
    Path("mkgc.yaml").write_text("grace: 3s")
    monkeypatch.setenv("MKGC_CONFIG", "~/mkgc.yaml")
    monkeypatch.setenv("MKGC_GRACE", "")
    assert Settings().grace == 3


@pytest.mark.parametrize("value", ["a,b", "a, b,", '["a", "b"]', "a,b,a"])
def test_variable_holds_a_list(monkeypatch, value):
    monkeypatch.setenv("MKGC_EXCLUDE_NAMESPACE", value)
    assert Settings().exclude_namespace == ["a", "b"]


@pytest.mark.parametrize(
    "content",
    [
        "max-orphans: 3\nnamespace: [no, 010]\n",
        "maxOrphans: '3'\nnamespace: no, 010\n",
        "---\n# mkgc\nmax_orphans: 3  # few\ngrace:\nnamespace:\n- no\n- 010\n---\n",
        '{"max-orphans": 3, "namespace": ["no", "010"]}',
        '{\n\t"max-orphans": 3,\n\t"namespace": ["no", "010"]\n}',
        "max-orphans:\t3\t# few\nnamespace: [no, 010]",
        "<<: {max-orphans: 3, namespace: x}\nnamespace: [no, 010]\n",
        "max-orphans: 3\r\nnamespace: [no, 010]\r\n".encode("utf-8-sig"),
        "max-orphans: 3\r\nnamespace: [no, 010]\r\n".encode("utf-16"),
    ],
)
def test_file_reads_the_same_however_it_is_written(content):
    settings = load_from_file(content)
    assert (settings.max_orphans, settings.namespace, settings.grace) == (3, ["no", "010"], 15)


@pytest.mark.parametrize(
    ("content", "expected_error"),
    [
        ("grase: 5s", 'unknown key "grase". Did you mean "grace"'),
        ("grace: 5", 'grace in the config file: "5" is not a duration. Use a number and a unit'),
        ("grace: -5s", "not a duration"),
        ("grace: 5s\ngrace: 6s", "line 2.*twice"),
        ("dry-run: true\ndry_run: false", "twice"),
        ("dry-run: maybe", "dry-run in the config file.*maybe"),
        ("max-orphans: -1", "max-orphans.*greater than or equal to 0"),
        ("qps: nan", "qps"),
        ("timeout: 0", "timeout.*greater than 0"),
        ("reasons: live", "not one of rejected, orphaned, finished, withdrawn"),
        ("namespace: ''", "empty"),
        ("namespace: Team_A", "not a valid namespace name"),
        ("origin: a,b", "not a valid label value"),
        ("origin: aéb", "not a valid label value"),
        ('origin: "\\ud800"', "invalid YAML"),
        ("listen: 8080", "HOST:PORT"),
        ("worker-context: worker1", "NAME=CONTEXT"),
        ("worker-context: [a=b, a=c]", "twice"),
        ("audit-max-size: 1Ki", "audit-max-size.*65536"),
        ("local-queue-selector: a in b", "not a label requirement"),
        ("- grace", "key: value"),
        ("grace: 5s\n---\nqps: 1", "several YAML documents"),
        ("grace: 5s\n\tqps: 1", "line 2"),
        ("qps: !!int ''", "tags are not supported"),
        ("[a]: b", "not a string"),
        (b"grace: \xff", "UTF-8"),
        pytest.param("a: " + "[" * 1_000_000, "nesting depth", id="nested"),
        pytest.param("grace: " + "1" * 100_000, r'"1{97}\.\.\." is not a duration', id="long"),
        pytest.param("#" * (CONFIG_LIMIT + 1), "exceeds the limit of 1 MiB", id="large"),
    ],
)
def test_invalid_file_gets_an_error_that_names_the_cause(content, expected_error):
    with pytest.raises(SettingsError, match=expected_error):
        load_from_file(content)


def test_merges_of_merges_do_not_exhaust_memory():
    steps = ", ".join(f"&a{n + 1} {{<<: [*a{n}, *a{n}]}}" for n in range(60))
    assert load_from_file(f"<<: [&a0 {{qps: 7}}, {steps}]").qps == 7


@pytest.mark.parametrize("path", ["missing.yaml", "~no-such-user/mkgc.yaml", ".", "a\0b"])
def test_file_that_cannot_be_read_is_an_error(path):
    with pytest.raises(SettingsError, match="Check the path"):
        Settings(config=path)


def test_error_names_whether_a_flag_or_a_variable_is_wrong(monkeypatch):
    monkeypatch.setenv("MKGC_STUCK_AFTER", "soon")
    with pytest.raises(SettingsError, match=r'--grace: "1 day" is not.*\nMKGC_STUCK_AFTER: "soon" is not'):
        Settings(grace="1 day")


def test_variable_that_is_not_text_is_an_error(monkeypatch):
    monkeypatch.setenv("MKGC_LISTEN", "host:\udcff")
    with pytest.raises(SettingsError, match="MKGC_LISTEN"):
        Settings()


def test_misspelled_variable_is_refused(monkeypatch):
    monkeypatch.setenv("MKGC_EXCLUDE_NAMESPACES", "prod")
    with pytest.raises(SettingsError, match=r"Did you mean MKGC_EXCLUDE_NAMESPACE\?"):
        Settings()


@pytest.mark.parametrize(
    "name", ["PORT", "SERVICE_HOST", "SERVICE_PORT", "SERVICE_PORT_HTTP", "PORT_8080_TCP"]
)
def test_variables_of_a_service_named_mkgc_are_ignored(monkeypatch, name):
    before = Settings()
    monkeypatch.setenv(f"MKGC_{name}", "tcp://10.0.0.1:8080")
    assert Settings() == before


def test_worker_contexts_are_a_list_or_a_mapping():
    for content in ("worker-context: {east: 'arn:aws=1'}", "worker-context: ['east=arn:aws=1']"):
        assert load_from_file(content).worker_contexts == {"east": "arn:aws=1"}


def test_manual_lists_every_setting():
    manual = (Path(__file__).parents[2] / "docs/settings.md").read_text()
    listed = re.findall(r"^\| `--([a-z-]+)", manual, re.MULTILINE)
    assert sorted(listed) == sorted(
        EXTERNAL_NAMES.get(name, name).replace("_", "-") for name in Settings.model_fields
    )


LIST_KEYS = [
    name.replace("_", "-") for name, field in Settings.model_fields.items() if isinstance(field.default, list)
]


@pytest.mark.parametrize("key", [*LIST_KEYS, "enforce-namespace-selector"])
def test_setting_with_every_item_commented_out_is_refused(key):
    with pytest.raises(SettingsError, match=f'"{key}" is empty'):
        load_from_file(f"{key}:\n  # - ml\ngrace: 5s\n")


@pytest.mark.parametrize("key", ["namespace", "cluster", "reasons"])
def test_empty_list_never_selects_everything(key):
    with pytest.raises(SettingsError, match=f'"{key}" is empty'):
        load_from_file(f"{key}: [\n  # ml\n]\n")


def test_explicit_empty_list_is_accepted_where_it_means_none():
    settings = load_from_file("exclude-namespace: []\nenforce-reasons: []")
    assert (settings.exclude_namespace, settings.enforce_reasons) == ([], [])


def test_impersonation_is_a_flag_a_variable_and_a_key(monkeypatch):
    content = "as: from-file\nas-group: [a, b]"
    assert (load_from_file(content).as_user, load_from_file(content).as_group) == ("from-file", ["a", "b"])
    monkeypatch.setenv("MKGC_AS", "from-variable")
    assert load_from_file(content).as_user == "from-variable"
    assert load_from_file(content, as_user="from-flag").as_user == "from-flag"


def test_group_cannot_be_impersonated_without_a_user():
    with pytest.raises(SettingsError, match="Pass --as USER"):
        Settings(as_group=["admins"])

"""The validation of the suite's options, which requires no Kueue."""

import pytest

from mkgc.errors import MkgcError
from tests.real_kueue.operators import parse_releases


@pytest.mark.parametrize(
    ("configs", "binaries", "expected"),
    [
        (["jobset"], [], "expected NAME=PATH"),
        (["volcano=."], [], "NAME in jobset, lws"),
        (["jobset=absent"], [], "absent does not exist"),
        (["jobset=."], [], "--operator-binary is required for jobset"),
        ([], ["jobset=."], "has no --operator-config"),
        (["trainer=."], ["trainer=."], "requires the operator jobset"),
        (["appwrapper=."], [], "has no CRD"),
    ],
)
def test_invalid_options_are_rejected(configs, binaries, expected, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises((ValueError, MkgcError), match=expected):
        parse_releases(configs, binaries, dashboard_url="")

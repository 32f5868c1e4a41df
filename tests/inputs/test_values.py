"""Durations, quantities, selectors and text."""

from decimal import Decimal

import pytest

from mkgc.kube.selector import LIMIT, check_selector
from mkgc.text import escape_control_characters, truncate
from mkgc.units import format_age, format_quantity, parse_duration, parse_quantity


@pytest.mark.parametrize(
    ("text", "seconds"),
    [("0", 0), ("500ms", 0.5), ("15s", 15), ("1.5m", 90), ("1h30m", 5400), ("7d", 604800)],
)
def test_duration_is_parsed_to_seconds(text, seconds):
    assert parse_duration(text) == seconds


@pytest.mark.parametrize("text", ["", "15", "s", "-1s", "1,5s", "15 s", "1w", "5M", "1h30", "9" * 400 + "s"])
def test_invalid_duration_is_refused(text):
    with pytest.raises(ValueError, match="not a duration"):
        parse_duration(text)


def test_age_has_one_unit():
    assert [format_age(age) for age in (-3, 119, 120, 7200, 172800)] == ["0s", "119s", "2m", "2h", "2d"]


@pytest.mark.parametrize(
    ("text", "amount", "formatted"),
    [
        ("0", "0", "0"),
        ("500m", "0.5", "500m"),
        (".5", "0.5", "500m"),
        ("100u", "0.0001", "1m"),
        ("2k", "2000", "2000"),
        ("1e3", "1000", "1000"),
        ("1E", "1e18", "1" + "0" * 18),
        ("1.5Gi", "1610612736", "1536Mi"),
        ("1024Gi", "1099511627776", "1Ti"),
    ],
)
def test_quantity_is_parsed_exactly_and_formatted(text, amount, formatted):
    assert parse_quantity(text) == Decimal(amount)
    assert format_quantity(parse_quantity(text)) == formatted


@pytest.mark.parametrize("text", ["", "Gi", "1GB", "1 Gi", "1K", "nan", "1e999999"])
def test_invalid_quantity_is_refused(text):
    with pytest.raises(ValueError, match="not a quantity"):
        parse_quantity(text)


@pytest.mark.parametrize(
    "selector",
    ["", "team", "!team", "a=b,c!=d", " a == b ", "a=", "example.com/a_b in (x, y),c notin (z)", "n>3"],
)
def test_valid_selector_is_accepted(selector):
    assert check_selector(selector) == selector.strip()


@pytest.mark.parametrize(
    "selector",
    ["a b", "a,", "=b", "!a=b", "a in b", "a in (b", "a=b c", "a: b", "A.com/b", "a=é", "a=" + "b" * 64],
)
def test_invalid_selector_is_refused(selector):
    with pytest.raises(ValueError, match="not a label requirement"):
        check_selector(selector)


def test_selector_over_the_limit_is_refused():
    with pytest.raises(ValueError, match="exceeds the limit"):
        check_selector("a," * LIMIT + "a")


def test_control_characters_are_escaped():
    assert escape_control_characters("é \x1b[2J\n\u202e") == "é \\x1b[2J\\n\\u202e"


def test_wide_spaces_and_joiners_are_not_escaped():
    text = "a\u00a0b\u3000c\u200cd\u200de"
    assert escape_control_characters(text) == text


def test_text_is_truncated_at_a_character_boundary():
    assert [truncate("é" * 4, limit) for limit in (8, 7, 6)] == ["éééé", "éé...", "é..."]
    assert truncate("\ud800" * 9, 5) == "??..."

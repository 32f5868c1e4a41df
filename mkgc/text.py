"""Escapes and formats untrusted text for display."""

from collections.abc import Iterable
from difflib import get_close_matches
from unicodedata import category


def escape_control_characters(text: str) -> str:
    """Escape control characters, so that a terminal displays them instead of interpreting them."""
    if text.isprintable():
        return text
    return "".join(c if _is_displayable(c) else _escape_character(c) for c in text)


def _escape_character(character: str) -> str:
    return character.encode("unicode_escape").decode()


def _is_displayable(character: str) -> bool:
    """str.isprintable rejects wide spaces and joiners, which many scripts need."""
    return character.isprintable() or category(character) == "Zs" or character in "\u200c\u200d"


def truncate(text: str, limit: int) -> str:
    """Shorten `text` to at most `limit` bytes of UTF-8."""
    data = text.encode(errors="replace")
    return data.decode() if len(data) <= limit else data[: limit - 3].decode(errors="ignore") + "..."


def quote_name(name: str) -> str:
    """Quote a name that was not found. No-break spaces are escaped, because one may be the cause."""
    return '"' + "".join(c if c.isprintable() else _escape_character(c) for c in truncate(name, 200)) + '"'


def pluralize(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def suggest_name(word: str, choices: Iterable[str]) -> str:
    """A sentence for an error that suggests the closest of `choices`, or an empty string."""
    return "".join(f' Did you mean "{match}"?' for match in get_close_matches(word, list(choices), n=1))

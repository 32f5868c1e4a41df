"""Reads user-written YAML: the config file, kubeconfigs, the provider file and Kueue's configuration.

Values are built from PyYAML's event stream, because its loaders limit neither nesting nor alias expansion,
accept duplicate keys, and turn a namespace named `no` or `1.10` into a boolean or a number.
"""

from collections.abc import Iterable, Iterator
from itertools import batched
from pathlib import Path
from typing import Any, NamedTuple

import msgspec
import yaml

from mkgc.errors import SettingsError, describe_os_error

MAX_DEPTH = 100
MAX_ALIAS_EXPANSION = 2**20
"""Nodes plus characters that all aliases of a file may expand to."""

_NULL_SCALARS = ("", "~", "null", "Null", "NULL")
_MERGE_KEY = "<<"
_SUPPORTED_TAGS = (None, "!", *(f"tag:yaml.org,2002:{name}" for name in ("str", "seq", "map")))


def read_file(path: Path, description: str, limit: int, remediation: str = "Check the path.") -> bytes:
    """Errors name the file only by `description`, because `path` may be a misplaced credential."""
    try:
        with path.open("rb") as file:
            data = file.read(limit + 1)
    except OSError as error:
        raise SettingsError(f"cannot read {description}: {describe_os_error(error, remediation)}") from None
    except ValueError:
        raise SettingsError(f"cannot read {description}: invalid character. {remediation}") from None
    if len(data) > limit:
        raise SettingsError(f"{description} exceeds the limit of {limit // 2**20} MiB. {remediation}")
    return data


def parse_mapping(data: bytes | str, description: str) -> dict[str, Any]:
    """Every scalar is a string or None. Errors never quote `data`, which may contain a credential."""
    try:
        documents = _DocumentBuilder(yaml.parse(data, yaml.CSafeLoader)).build_documents()
    except _UnsupportedYamlError as error:
        raise SettingsError(
            f"{description} is invalid YAML{_format_position(error)}: {error.problem}."
        ) from None
    except yaml.MarkedYAMLError as error:
        raise SettingsError(
            f"{description} is invalid YAML{_format_position(error)}: {error.problem}. "
            "Check that line and the previous one for quotes, tabs and no-break spaces."
        ) from None
    except yaml.YAMLError, UnicodeError:
        raise SettingsError(f"{description} is not a text file. Save it as UTF-8.") from None
    if len(documents) > 1:
        raise SettingsError(f"{description} contains several YAML documents. Keep one.")
    if documents and not isinstance(documents[0], dict):
        raise SettingsError(f"{description} must be a mapping, with lines of the form `key: value`.")
    return documents[0] if documents else {}


def convert_document[T](value: object, target_type: type[T], description: str) -> T:
    """Convert a parsed value to `target_type`. Errors give the path of the invalid field."""
    try:
        return msgspec.convert(value, target_type, strict=False)
    except msgspec.ValidationError as error:
        raise SettingsError(f"{description} is malformed: {error}.") from None


def _format_position(error: yaml.MarkedYAMLError) -> str:
    mark = error.problem_mark
    return f" at line {mark.line + 1}, column {mark.column + 1}" if mark else ""


class _UnsupportedYamlError(yaml.MarkedYAMLError):
    def __init__(self, event: Any, problem: str) -> None:
        super().__init__(problem=problem, problem_mark=event.start_mark)


class _Node(NamedTuple):
    event: Any
    content: Any
    """A string, None, a list of nodes, or a dict of nodes."""
    size: int
    height: int = 0

    def to_value(self) -> Any:
        if isinstance(self.content, dict):
            return {key: child.to_value() for key, child in self.content.items()}
        if isinstance(self.content, list):
            return [child.to_value() for child in self.content]
        return self.content


class _DocumentBuilder:
    def __init__(self, events: Iterator[Any]) -> None:
        self._events = events
        self._anchors: dict[str, _Node] = {}
        self._alias_expansion = 0

    def build_documents(self) -> list[Any]:
        """The value of each document that is not empty."""
        roots = [self._build_node(event, 0) for event in self._events if isinstance(event, yaml.NodeEvent)]
        return [root.to_value() for root in roots if root.content is not None]

    def _build_node(self, event: Any, depth: int) -> _Node:
        if isinstance(event, yaml.AliasEvent):
            node = self._resolve_alias(event)
        elif event.tag not in _SUPPORTED_TAGS:
            raise _UnsupportedYamlError(event, "tags are not supported. Remove the tag, or quote the value")
        elif isinstance(event, yaml.ScalarEvent):
            is_null = event.implicit[0] and event.value in _NULL_SCALARS
            node = _Node(event, None if is_null else event.value, 1 + len(event.value))
        else:
            node = self._build_collection(event, depth) if depth < MAX_DEPTH else _Node(event, None, 1, 1)
        if depth + node.height > MAX_DEPTH:
            raise _UnsupportedYamlError(event, f"the nesting depth exceeds {MAX_DEPTH} levels")
        if event.anchor:
            self._anchors[event.anchor] = node
        return node

    def _resolve_alias(self, event: Any) -> _Node:
        if event.anchor not in self._anchors:
            raise _UnsupportedYamlError(event, "undefined alias. Quote a value that starts with *")
        node = self._anchors[event.anchor]
        self._alias_expansion += node.size
        if self._alias_expansion > MAX_ALIAS_EXPANSION:
            raise _UnsupportedYamlError(event, "aliases expand to more than 1 MiB. Use fewer aliases")
        return node

    def _build_collection(self, start_event: Any, depth: int) -> _Node:
        children = []
        while not isinstance(event := next(self._events), yaml.CollectionEndEvent):
            children.append(self._build_node(event, depth + 1))
        content: Any = children
        size = 1
        if isinstance(start_event, yaml.MappingStartEvent):
            content = _build_mapping(children)
            children, size = list(content.values()), 1 + sum(map(len, content))
        size += sum(child.size for child in children)
        return _Node(start_event, content, size, 1 + max((child.height for child in children), default=0))


def _build_mapping(keys_and_values: Iterable[_Node]) -> dict[str, _Node]:
    mapping: dict[str, _Node] = {}
    for key, value in batched(keys_and_values, 2, strict=True):
        if not isinstance(key.content, str) or key.content in mapping:
            raise _UnsupportedYamlError(key.event, "this key appears twice, or is not a string")
        mapping[key.content] = value
    if merged := mapping.pop(_MERGE_KEY, None):
        for source in merged.content if isinstance(merged.content, list) else [merged]:
            if not isinstance(source.content, dict):
                raise _UnsupportedYamlError(
                    source.event, f"{_MERGE_KEY} needs a mapping or a list of mappings"
                )
            for name, value in source.content.items():
                mapping.setdefault(name, value)
    return mapping

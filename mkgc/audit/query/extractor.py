"""Finds records that are nested in other text, as a JSON object or as a quoted string, at any depth."""

import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

import msgspec

from mkgc.audit.record import MAX_LINE_BYTES

RECORD_START = b'{"audit":'
CONTINUATION_BYTES = b" \t\r\n}]"
"""A line that starts with one of these continues a pretty-printed document."""
_MAX_QUOTING_DEPTH = 8

_FORMAT_KEY = rb'"audit"\s*:\s*(?="?\d)'
# A string also ends at RECORD_START, where `cat` has joined a truncated line to the next file.
_TOKEN = re.compile(rb'[{}]|(?P<format_key>%b)|"(?:[^"\\{]++|\\.|\{(?!"audit":))*+(?P<end>")?' % _FORMAT_KEY)
_CSV_RECORD = re.compile(rb'""audit\\*""')
_CSV_CELL = re.compile(rb'"((?:[^"]++|"")*+)"?')
# Text from the start, middle or end of a record that other programs do not write.
_RECORD_FRAGMENT = re.compile(
    rb'%b|"seq"\s*:\s*\d+\s*,\s*"prev"|"requests":(?:null|\{[^{}]*\}),"attempt":' % _FORMAT_KEY
)
_JSON_PREFIX = re.compile(
    rb'(?:"(?:[^"\\]++|\\.)*+"|[-+.,:{}\[\]\s\deE]|true|false|null)*+(?:"(?:[^"\\]++|\\.)*+\\?|[a-z]{0,4})'
)


class Candidate(NamedTuple):
    """Text that is a record if it decodes, and a corrupt record otherwise."""

    text: bytes
    position: int
    is_truncated: bool = False


@dataclass(slots=True)
class _OpenObject:
    offset: int
    position: int
    is_record: bool = False
    # Unquoted only when the object ends: a tenant's text inside a record must not be read as a record.
    strings: list[tuple[bytes, int]] = field(default_factory=list)


class RecordExtractor:
    """An incremental scanner. A document is one line and its continuation lines."""

    def __init__(self, quoting_depth: int = 0) -> None:
        self.skipped_line_count = 0
        self._quoting_depth = quoting_depth
        self._stack: list[_OpenObject] = []
        self._buffer = bytearray()
        self._buffer_offset = 0
        self._line_count = 0
        self._has_candidate = False
        self._fragment: Candidate | None = None

    @property
    def is_inside_document(self) -> bool:
        return bool(self._line_count)

    def feed_line(self, line: bytes, position: int) -> list[Candidate]:
        candidates = self.end_document() if line[:1] not in CONTINUATION_BYTES else []
        new_candidates = list(self._scan_line(line, position))
        # An outer object of this size is an envelope around many records, and need not be buffered.
        while self._stack and self._end_offset - self._stack[0].offset > MAX_LINE_BYTES:
            new_candidates += self._abandon(self._stack.pop(0))
        start_offset = self._stack[0].offset if self._stack else self._end_offset
        del self._buffer[: start_offset - self._buffer_offset]
        self._buffer_offset = start_offset

        self._has_candidate |= bool(new_candidates)
        self._line_count += line.strip() not in (b"", b"[", b"]")
        if not self._has_candidate and not self._fragment and is_record_fragment(line):
            self._fragment = Candidate(line[max(line.find(b"{"), 0) :], position)
        return candidates + new_candidates

    def end_document(self) -> list[Candidate]:
        candidates = [candidate for item in self._stack for candidate in self._abandon(item)]
        if not candidates and not self._has_candidate:
            if self._fragment:
                candidates.append(self._fragment)
            else:
                self.skipped_line_count += self._line_count
        self._stack.clear()
        self._line_count, self._has_candidate, self._fragment = 0, False, None
        return candidates

    @property
    def _end_offset(self) -> int:
        return self._buffer_offset + len(self._buffer)

    def _scan_line(self, line: bytes, position: int) -> Iterator[Candidate]:
        if b'""audit' in line and _CSV_RECORD.search(line):
            for cell in _CSV_CELL.findall(line):
                yield from self._scan_text(cell.replace(b'""', b'"'), position)
            return
        line_offset, stack = self._end_offset, self._stack
        self._buffer += line
        for match in _TOKEN.finditer(line):
            token = match[0]
            if token == b"{":
                stack.append(_OpenObject(line_offset + match.start(), position))
            elif token == b"}":
                if stack:
                    yield from self._close(stack.pop(), line_offset + match.end(), position)
            elif b"audit" not in token:
                continue
            elif match["format_key"]:
                if stack:
                    stack[-1].is_record = True
            else:
                string = token if match["end"] else token + b'"'
                if stack:
                    stack[-1].strings.append((string, position))
                else:
                    yield from self._scan_strings([(string, position)])

    def _close(self, item: _OpenObject, end_offset: int, position: int) -> Iterator[Candidate]:
        if item.is_record:
            text = bytes(self._buffer[item.offset - self._buffer_offset : end_offset - self._buffer_offset])
            yield Candidate(text if position == item.position else _compact_json(text), item.position)
        elif item.strings and not any(parent.is_record for parent in self._stack):
            yield from self._scan_strings(item.strings)

    def _abandon(self, item: _OpenObject) -> Iterator[Candidate]:
        """Handle an object that has no closing brace."""
        start = item.offset - self._buffer_offset
        if item.is_record:
            end = self._buffer.find(RECORD_START, start + 1)
            text = bytes(self._buffer[start : end if end >= 0 else None])
            yield Candidate(text, item.position, is_truncated=bool(_JSON_PREFIX.fullmatch(text)))
        elif len(self._buffer) <= len(RECORD_START) and RECORD_START.startswith(self._buffer):
            yield Candidate(bytes(self._buffer), item.position, is_truncated=True)
        else:
            yield from self._scan_strings(item.strings)

    def _scan_strings(self, strings: list[tuple[bytes, int]]) -> Iterator[Candidate]:
        for string, position in strings:
            try:
                text = msgspec.json.decode(string, type=str).encode()
            except ValueError:
                if is_record_fragment(string[1:-1].replace(b"\\", b"")):
                    yield Candidate(string, position)
            else:
                yield from self._scan_text(text, position)

    def _scan_text(self, text: bytes, position: int) -> Iterator[Candidate]:
        if b'"audit' in text and self._quoting_depth < _MAX_QUOTING_DEPTH:
            if text.startswith(RECORD_START) and _is_json(text):
                yield Candidate(text.rstrip(), position)
                return
            extractor = RecordExtractor(self._quoting_depth + 1)
            for line in text.splitlines():
                yield from extractor.feed_line(line, position)
            yield from extractor.end_document()


def is_record_fragment(text: bytes) -> bool:
    return bool(_RECORD_FRAGMENT.search(text))


def has_complete_documents(lines: bytes) -> bool:
    """Return whether `lines` neither starts nor ends inside a pretty-printed document."""
    last_line = lines[lines.rfind(b"\n", 0, -1) + 1 :].rstrip()
    return (
        lines[:1] not in CONTINUATION_BYTES
        and last_line[:1] not in CONTINUATION_BYTES
        and last_line[-1:] in b'}"'
    )


def _is_json(text: bytes) -> bool:
    try:
        msgspec.json.decode(text, type=msgspec.Raw)
    except ValueError, RecursionError:
        return False
    return True


def _compact_json(text: bytes) -> bytes:
    try:
        return msgspec.json.format(text, indent=-1)
    except ValueError, RecursionError:
        return text

"""Decodes the response of a watch request."""

import io
import re
from collections.abc import Callable

import aiohttp
from anyio.lowlevel import checkpoint_if_cancelled
from msgspec import Raw, Struct

from mkgc.kube.errors import InvalidResponseError, TooLargeError
from mkgc.kube.response import OBJECT_LIMIT, decode

_EVENT_PREFIX = re.compile(rb'\{"type":"(ADDED|MODIFIED|DELETED)","object":')


class WatchEvent(Struct, gc=False):
    type: str
    object: Raw

    def get_resource_version(self) -> str:
        return decode(self.object, _VersionedObject).metadata.resource_version


class _VersionMetadata(Struct, rename="camel"):
    resource_version: str = ""


class _VersionedObject(Struct):
    metadata: _VersionMetadata


async def read_event_batches(
    stream: aiohttp.StreamReader, on_events: Callable[[list[WatchEvent]], None]
) -> None:
    """Pass the complete events of each read to `on_events`. aiohttp's readline would refuse long lines."""
    partial_line = bytearray()
    while chunk := await stream.readany():
        await checkpoint_if_cancelled()
        events = []
        for line in io.BytesIO(chunk):
            if not line.endswith(b"\n"):
                partial_line += line
            elif partial_line or line != b"\n":
                events.append(_decode_event(b"".join([partial_line, line]) if partial_line else line))
                partial_line.clear()
        if events:
            on_events(events)
        if len(partial_line) > OBJECT_LIMIT:
            raise TooLargeError(f"a watch event exceeds the limit of {OBJECT_LIMIT // 2**20} MiB")
    if partial_line:
        raise InvalidResponseError("a watch ended in the middle of an event")


def _decode_event(line: bytes) -> WatchEvent:
    # The handler decodes the object. Scanning it here too, only to find its end, would cost 15% more CPU.
    if (prefix := _EVENT_PREFIX.match(line)) and line.endswith(b"}}\n"):
        return WatchEvent(prefix[1].decode(), Raw(memoryview(line)[prefix.end() : -2]))
    return decode(line, WatchEvent)

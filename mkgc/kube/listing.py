"""Lists a resource with pagination."""

from collections.abc import Callable
from urllib.parse import urlencode

import aiohttp
import anyio
from msgspec import Raw, Struct, field

from mkgc.kube.client import JSON, METADATA_LIST, Client
from mkgc.kube.errors import TooLargeError
from mkgc.kube.resource import Resource
from mkgc.kube.response import decode

INITIAL_PAGE_SIZE = 20
MAX_PAGE_SIZE = 1000
SHARED_PAGE_BYTES = 8 * 2**20
"""Divided among concurrent lists, so that memory grows with neither object size nor worker count."""
MAX_PAGE_BYTES = 32 * 2**20
LONG_LIST_PAUSE = 0.01
"""Caching a long list blocks the event loop. A pause before each lets the deletions in flight complete."""
TIMEOUT = aiohttp.ClientTimeout(total=90, sock_read=30)

_active_list_count = 0
_decode_lock = anyio.Lock()
"""Limits concurrent lists to one page per event loop iteration, so that they do not delay deletions."""


class Query(Struct, frozen=True):
    resource: Resource
    namespace: str | None = None
    labels: str = ""
    name: str = ""
    metadata_only: bool = False
    fields: str = ""
    """A field selector, applied in addition to `name`."""

    def path(self, **parameters: object) -> str:
        selectors = {
            "labelSelector": self.labels,
            "fieldSelector": ",".join(
                filter(None, [self.name and f"metadata.name={self.name}", self.fields])
            ),
        }
        query = urlencode({key: value for key, value in {**selectors, **parameters}.items() if value})
        return f"{self.resource.path(self.namespace)}?{query}"


class Listing[T](Struct):
    items: list[T]
    resource_version: str


class _PageMetadata(Struct, rename="camel"):
    resource_version: str
    token: str = field(default="", name="continue")


class _Page(Struct):
    """Both fields are required, so that a proxy's `{}` is not taken for an empty list."""

    metadata: _PageMetadata
    items: list[Raw] | None


async def list_all[T](client: Client, query: Query, convert: Callable[[Raw], T]) -> Listing[T]:
    """Return the complete list or raise: a partial list is never returned."""
    global _active_list_count
    _active_list_count += 1
    try:
        return await _list_pages(client, query, convert)
    finally:
        _active_list_count -= 1


async def _list_pages[T](client: Client, query: Query, convert: Callable[[Raw], T]) -> Listing[T]:
    accept = METADATA_LIST if query.metadata_only else JSON
    items: list[T] = []
    page_size, token = INITIAL_PAGE_SIZE, ""
    while True:
        try:
            body = await client.get(
                query.path(limit=page_size, **{"continue": token}), accept, TIMEOUT, MAX_PAGE_BYTES
            )
        except TooLargeError:
            if page_size == 1:
                raise
            page_size = max(page_size // 16, 1)
            continue
        async with _decode_lock:
            page = decode(body, _Page)
            items.extend(map(convert, page.items or ()))
            if not page.metadata.token and len(items) > MAX_PAGE_SIZE:
                await anyio.sleep(LONG_LIST_PAUSE)
        token = page.metadata.token
        if not token:
            return Listing(items, page.metadata.resource_version)
        if page.items:
            page_bytes = SHARED_PAGE_BYTES // max(_active_list_count, 2)
            page_size = max(1, min(MAX_PAGE_SIZE, page_bytes * len(page.items) // len(body)))
        # Otherwise each list would hold two pages in memory.
        del body, page

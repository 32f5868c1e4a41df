"""/healthz, /readyz and /metrics."""

import os
from collections.abc import AsyncIterator, Callable, Iterable
from contextlib import asynccontextmanager

from aiohttp import web
from prometheus_client import CollectorRegistry
from prometheus_client.exposition import choose_encoder

from mkgc.errors import SettingsError


def build_routes(
    get_unready_cause: Callable[[], str | None], registry: CollectorRegistry
) -> list[web.RouteDef]:
    async def get_health(_: web.Request) -> web.Response:
        return web.Response(text="ok\n")

    async def get_readiness(_: web.Request) -> web.Response:
        cause = get_unready_cause()
        return web.Response(status=503 if cause else 200, text=f"{cause or 'ok'}\n")

    async def get_metrics(request: web.Request) -> web.Response:
        encode, content_type = choose_encoder(request.headers.get("Accept", ""))
        return web.Response(body=encode(registry), headers={"Content-Type": content_type})

    return [
        web.get("/healthz", get_health),
        web.get("/readyz", get_readiness),
        web.get("/metrics", get_metrics),
    ]


@asynccontextmanager
async def serve_routes(address: str, flag: str, routes: Iterable[web.RouteDef]) -> AsyncIterator[None]:
    """`flag` is the setting that names the address."""
    host, _, port = address.rpartition(":")
    application = web.Application()
    application.add_routes(routes)
    runner = web.AppRunner(application, access_log=None, shutdown_timeout=0.2)
    await runner.setup()
    try:
        try:
            await web.TCPSite(runner, host.strip("[]") or None, int(port)).start()
        except (OSError, UnicodeError) as error:
            errno = getattr(error, "errno", None) or 0
            cause = os.strerror(errno).lower() if errno > 0 else "the host name does not resolve"
            raise SettingsError(f"cannot listen on {address}: {cause}. Name another with {flag}.") from None
        yield
    finally:
        await runner.cleanup()

"""Serves the log to `mkgc audit --from-cluster`. It has no authentication: bind it to loopback only."""

from contextlib import suppress
from pathlib import Path

import anyio.to_thread
from aiohttp import web

from mkgc.audit.files import FILE_NAME


def build_routes(log_directory: Path) -> list[web.RouteDef]:
    """Return the routes /audit (file names and sizes) and /audit/NAME (one file; supports Range)."""

    def get_file_sizes() -> dict[str, int]:
        sizes = {}
        for path in sorted(log_directory.iterdir()):
            # Retention can remove a file concurrently.
            with suppress(FileNotFoundError):
                if FILE_NAME.fullmatch(path.name):
                    sizes[path.name] = path.stat().st_size
        return sizes

    async def serve_index(_: web.Request) -> web.Response:
        return web.json_response(await anyio.to_thread.run_sync(get_file_sizes))

    async def serve_file(request: web.Request) -> web.FileResponse:
        name = request.match_info["name"]
        if not FILE_NAME.fullmatch(name):
            raise web.HTTPNotFound
        return web.FileResponse(log_directory / name)

    return [web.get("/audit", serve_index), web.get("/audit/{name}", serve_file)]

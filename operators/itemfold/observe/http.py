"""The routes that every long-running command serves, and the server that carries them."""

import ipaddress
import logging
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager
from errno import EACCES, EADDRINUSE

from aiohttp import web
from aiohttp.typedefs import Handler
from prometheus_client import CollectorRegistry
from prometheus_client.aiohttp import make_aiohttp_handler

from itemfold.errors import ItemfoldError
from itemfold.observe.logs import log

Probe = Callable[[], str | None]
"""Says what is wrong, or returns None when all is well."""


def add_service_routes(app: web.Application, registry: CollectorRegistry, health: Probe, ready: Probe) -> None:
    app.router.add_get("/metrics", make_aiohttp_handler(registry))
    app.router.add_get("/healthz", _probe_route(health))
    app.router.add_get("/readyz", _probe_route(ready))


def _probe_route(probe: Probe) -> Handler:
    async def route(_: web.Request) -> web.Response:
        problem = probe()
        return web.Response(text=f"{problem or 'ok'}\n", status=503 if problem else 200)

    return route


def is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"


@asynccontextmanager
async def quiet_runner(app: web.Application) -> AsyncIterator[web.AppRunner]:
    # aiohttp would log paths, which carry session ids, and the faulty line of a bad request, which may be a token's.
    silent = logging.Logger("aiohttp.server", logging.CRITICAL)
    runner = web.AppRunner(app, access_log=None, logger=silent, shutdown_timeout=1)
    await runner.setup()
    try:
        yield runner
    finally:
        await runner.cleanup()


@asynccontextmanager
async def serving(app: web.Application, host: str, port: int) -> AsyncIterator[int]:
    """Serve the application, and yield its port."""
    async with quiet_runner(app) as runner:
        try:
            await web.TCPSite(runner, host, port).start()
        except OSError as error:
            advice = "Choose another --http-port" if error.errno in (EADDRINUSE, EACCES) else "Check --http-host"
            raise ItemfoldError(f"cannot listen on {host}:{port}: {error.strerror}. {advice}") from None
        log.info("listening", host=host, port=runner.addresses[0][1])
        yield runner.addresses[0][1]

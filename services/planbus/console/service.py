"""Runs the console on its own thread and connection, so that no tool can block it."""

import asyncio
import concurrent.futures
import contextlib
import logging
from collections.abc import AsyncIterator, Callable
from contextlib import AbstractContextManager, asynccontextmanager

import uvicorn

from planbus.console.backend import open_backend
from planbus.console.settings import Settings
from planbus.console.web import application
from planbus.hosting.loop_thread import run_on_thread
from planbus_bus.bus import Bus, open_bus
from planbus_bus.transport.tasks import cancel_on_failure

# How long a request retries during an outage of NATS, and how long it may take to finish at shutdown.
_RETRY_SECONDS, _GRACE_SECONDS = 10, 5


@asynccontextmanager
async def serving(
    settings: Settings,
    url: str | None,
    namespace: str | None,
    *,
    connect_timeout: float = 0,
    around_bus: Callable[[Bus], AbstractContextManager[object]] = contextlib.nullcontext,
) -> AsyncIterator[None]:
    """Enters once requests are accepted. If the console fails later, the block raises that error."""
    ready: concurrent.futures.Future[None] = concurrent.futures.Future()
    stop: concurrent.futures.Future[None] = concurrent.futures.Future()

    async def serve() -> None:
        # Like any service, it waits without limit for a router to create the streams.
        opening = open_bus(
            url, namespace, name="planbus console", retry_timeout=None, connect_timeout=connect_timeout
        )
        with settings.listener:
            async with opening as bus:
                bus.set_retry_timeout(_RETRY_SECONDS)
                with around_bus(bus), cancel_on_failure(bus.auth_failed):
                    await _serve(settings, bus, lambda: ready.set_result(None))

    finished = run_on_thread("planbus-console", serve, stop)
    try:
        await asyncio.wait([asyncio.wrap_future(ready), finished], return_when=asyncio.FIRST_COMPLETED)
        if not finished.done():
            with cancel_on_failure(finished):
                yield
    finally:
        stop.set_result(None)
        await asyncio.shield(finished)


async def _serve(settings: Settings, bus: Bus, ready: Callable[[], None]) -> None:
    # Uvicorn would otherwise warn about each connection that does not speak HTTP.
    logging.getLogger("uvicorn.error").setLevel(logging.ERROR)
    async with open_backend(bus) as backend:
        config = uvicorn.Config(
            application(settings, backend),
            http="h11",
            ws="none",
            lifespan="off",
            log_config=None,
            access_log=False,
            server_header=False,
            proxy_headers=False,
            timeout_graceful_shutdown=_GRACE_SECONDS,
        )
        server = uvicorn.Server(config)
        running = asyncio.create_task(server.serve([settings.listener]))
        try:
            # The socket is already listening, so reporting readiness a moment early loses no request.
            ready()
            await asyncio.shield(running)
        finally:
            backend.closing.set()
            server.should_exit = True
            await running

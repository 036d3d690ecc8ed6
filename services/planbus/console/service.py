"""Runs the console on a thread and a connection of its own, where no tool can hold it up."""

import asyncio
import concurrent.futures
import contextlib
import logging
import threading
from collections.abc import AsyncIterator, Callable
from contextlib import AbstractContextManager, asynccontextmanager

import uvicorn

from planbus.console.backend import open_backend
from planbus.console.settings import Settings
from planbus.console.web import application
from planbus.hosting.roles import run_loop
from planbus_bus.bus import Bus, open_bus
from planbus_bus.transport.tasks import cancel_on_failure

# How long a request waits out an outage of NATS, and how long one may take to finish at the end.
_PATIENCE_SECONDS, _GRACE_SECONDS = 10, 5


@asynccontextmanager
async def serving(
    settings: Settings,
    url: str | None,
    namespace: str | None,
    *,
    connect_patience: float = 0,
    around_bus: Callable[[Bus], AbstractContextManager[object]] = contextlib.nullcontext,
) -> AsyncIterator[None]:
    """Enters once requests are taken. If the console fails meanwhile, the block raises that error."""
    ready: concurrent.futures.Future[None] = concurrent.futures.Future()
    leave: concurrent.futures.Future[None] = concurrent.futures.Future()
    left: concurrent.futures.Future[None] = concurrent.futures.Future()

    async def serve() -> None:
        this = asyncio.current_task()
        asyncio.wrap_future(leave).add_done_callback(lambda _: this and this.cancel())
        # Like any service, it waits for as long as it takes a router to create the streams.
        opening = open_bus(
            url, namespace, name="planbus console", retry_timeout=None, connect_timeout=connect_patience
        )
        async with opening as bus:
            bus.js.retry_timeout = _PATIENCE_SECONDS
            with around_bus(bus), cancel_on_failure(bus.connection.auth_failed):
                await _serve(settings, bus, lambda: ready.set_result(None))

    def thread() -> None:
        try:
            with contextlib.suppress(asyncio.CancelledError), settings.listener:
                run_loop(serve())
            left.set_result(None)
        except BaseException as error:
            left.set_exception(error)

    threading.Thread(target=thread, name="planbus-console", daemon=True).start()
    gone = asyncio.wrap_future(left)
    try:
        await asyncio.wait([asyncio.wrap_future(ready), gone], return_when=asyncio.FIRST_COMPLETED)
        if not gone.done():
            with cancel_on_failure(gone):
                yield
    finally:
        leave.set_result(None)
        await asyncio.shield(gone)


async def _serve(settings: Settings, bus: Bus, ready: Callable[[], None]) -> None:
    # It would otherwise warn of each stranger that speaks no HTTP.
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
            # The socket is listening already, so no request is lost by saying this a moment early.
            ready()
            await asyncio.shield(running)
        finally:
            backend.closing.set()
            server.should_exit = True
            await running

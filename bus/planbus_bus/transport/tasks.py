"""Background tasks, and cancellation."""

import asyncio
import contextlib
import logging
from collections.abc import Awaitable, Iterator
from typing import Any

from planbus_schemas.errors import PlanbusError

log = logging.getLogger("planbus.bus")


class Tasks:
    """Keeps a reference to each task until it ends, and logs its exception."""

    def __init__(self) -> None:
        self._running: set[asyncio.Future[None]] = set()

    def spawn(self, work: Awaitable[None]) -> None:
        task = asyncio.ensure_future(work)
        self._running.add(task)
        task.add_done_callback(self._ended)

    def _ended(self, task: asyncio.Future[None]) -> None:
        self._running.discard(task)
        if not task.cancelled() and (error := task.exception()):
            log.error("%s", error, exc_info=None if isinstance(error, PlanbusError) else error)

    async def wait(self, timeout: float | None = None) -> None:
        if not self._running:
            return
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(timeout):
                while self._running:
                    await asyncio.wait(self._running)

    async def cancel(self) -> None:
        for task in self._running:
            task.cancel()
        await self.wait(1)


async def wait_for_event(event: asyncio.Event, seconds: float) -> bool:
    """False if the time ran out first."""
    with contextlib.suppress(TimeoutError):
        async with asyncio.timeout(seconds):
            await event.wait()
    return event.is_set()


@contextlib.contextmanager
def cancel_on_failure(failure: asyncio.Future[Any]) -> Iterator[None]:
    """If the future fails while the block lasts, the block is cancelled and raises that error."""
    task, inside, cancelled_here = asyncio.current_task(), True, False

    def on_done(_: object) -> None:
        nonlocal cancelled_here
        if task and inside and not failure.cancelled() and failure.exception():
            cancelled_here = task.cancel()

    failure.add_done_callback(on_done)
    try:
        yield
    finally:
        inside = False
        if task and cancelled_here:
            task.uncancel()
            failure.result()

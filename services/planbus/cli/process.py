"""What every command that hosts roles needs of its process: signals and a tidy lifespan."""

import asyncio
import os
import signal
import traceback
from collections.abc import AsyncIterator, Iterator
from contextlib import AsyncExitStack, asynccontextmanager, contextmanager

from planbus.app.app import App
from planbus.app.runner import crash_text
from planbus.cli.logs import log_for_app
from planbus.cli.place import Place
from planbus.hosting import Roles, host
from planbus_bus.trace import HANDLING, valid
from planbus_schemas.errors import BadInput
from planbus_schemas.tools import ToolSpec

_SIGNALS = (signal.SIGINT, signal.SIGTERM)


def join_callers_trace() -> None:
    """A script or a CI job names its span in TRACEPARENT."""
    traceparent = valid(os.environ.get("TRACEPARENT"))
    HANDLING.set((traceparent.split("-")[1], traceparent) if traceparent else None)


@contextmanager
def cancelled_by_signals() -> Iterator[list[int]]:
    """Each SIGINT or SIGTERM cancels this task, and joins the list. The block ends without raising."""
    loop, task = asyncio.get_running_loop(), asyncio.current_task()
    assert task
    received: list[int] = []

    # Not one of the loop's own handlers: a tool that blocks the loop must not make the process deaf.
    def handle(number: int, _: object) -> None:
        received.append(number)
        if len(received) > 1:
            for each in _SIGNALS:
                signal.signal(each, signal.SIG_DFL)
        loop.call_soon_threadsafe(task.cancel)

    earlier = {number: signal.signal(number, handle) for number in _SIGNALS}
    try:
        yield received
    except asyncio.CancelledError:
        if not received:
            raise
        while task.uncancel():
            pass
    finally:
        for number, handler in earlier.items():
            signal.signal(number, handler)


class LifespanFailed(BadInput):
    """The app's lifespan raised while closing, when the work was already done."""


@asynccontextmanager
async def hosted(roles: Roles, place: Place) -> AsyncIterator[list[ToolSpec]]:
    """However the block ends, the lifespan ends normally, so the code after its `yield` runs."""
    log_for_app()
    stack = AsyncExitStack()
    served = await stack.enter_async_context(host(roles, place.nats, place.namespace))
    try:
        yield served
    finally:
        try:
            await stack.aclose()
        except Exception as error:
            if all(frame.name != App._living.__name__ for frame in traceback.extract_tb(error.__traceback__)):
                raise
            raise LifespanFailed(
                f"The app's lifespan failed while closing: {crash_text(error)}. Mend the lifespan."
            ) from None

"""Signal handling and orderly shutdown for the commands that host roles."""

import asyncio
import os
import signal
import threading
import traceback
from collections.abc import AsyncIterator, Iterator
from contextlib import AsyncExitStack, asynccontextmanager, contextmanager
from typing import Any

from planbus.cli.connection import ConnectionOptions
from planbus.cli.logs import log_for_app
from planbus.common.errors import crash_text
from planbus.hosting.lifespan import lifespan_context
from planbus.hosting.roles import Roles, host
from planbus_bus.trace import CURRENT_TRACE, valid_traceparent
from planbus_schemas.errors import BadInput
from planbus_schemas.tools import ToolSpec

DRAINING = "Finishing the work under way. A second signal stops at once."
_SIGNALS = (signal.SIGINT, signal.SIGTERM)


class _ForkHooks(threading.local):
    """Gives a process that a tool forks the signal handling that it would have outside planbus."""

    def __init__(self, replaced: dict[int, tuple[Any, Any]]) -> None:
        #: For each signal, our handler and the one that a child gets in its place. All threads share it.
        self.replaced = replaced
        self._blocked: set[signal.Signals] = set()

    def before(self) -> None:
        # Block the signals during the fork. Python would discard one that arrives before the child's first
        # line, as from an immediate terminate().
        if self.replaced:
            self._blocked = set(_SIGNALS) - signal.pthread_sigmask(signal.SIG_BLOCK, _SIGNALS)

    def after(self) -> None:
        blocked, self._blocked = self._blocked, set()
        signal.pthread_sigmask(signal.SIG_UNBLOCK, blocked)

    def in_child(self) -> None:
        if self.replaced:
            # Otherwise the child's signals would be written to its parent's event loop.
            signal.set_wakeup_fd(-1)
        while self.replaced:
            number, (ours, usual) = self.replaced.popitem()
            if signal.getsignal(number) is ours:
                signal.signal(number, usual)
        self.after()


_fork_hooks = _ForkHooks({})
if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=_fork_hooks.before, after_in_parent=_fork_hooks.after, after_in_child=_fork_hooks.in_child
    )


def join_callers_trace() -> None:
    """Continue the trace of the calling script or CI job, if it has set TRACEPARENT."""
    traceparent = valid_traceparent(os.environ.get("TRACEPARENT"))
    CURRENT_TRACE.set((traceparent.split("-")[1], traceparent) if traceparent else None)


@contextmanager
def cancelled_by_signals() -> Iterator[list[int]]:
    """Each SIGINT or SIGTERM cancels this task and is added to the list. The block then exits normally."""
    loop, task = asyncio.get_running_loop(), asyncio.current_task()
    assert task
    received: list[int] = []

    # Not `loop.add_signal_handler`: signals must still work while a tool blocks the loop.
    def handle(number: int, _: object) -> None:
        received.append(number)
        if len(received) > 1:
            for each in _SIGNALS:
                signal.signal(each, signal.SIG_DFL)
        loop.call_soon_threadsafe(task.cancel)

    earlier = {number: signal.signal(number, handle) for number in _SIGNALS}
    # The earlier handler of SIGINT is asyncio's, which would cancel a task that the child does not run.
    usual = earlier | {signal.SIGINT: signal.default_int_handler}
    _fork_hooks.replaced.update({number: (handle, usual[number]) for number in _SIGNALS})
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
        _fork_hooks.replaced.clear()


class LifespanFailed(BadInput):
    """The app's lifespan raised while closing, when the work was already done."""


@asynccontextmanager
async def hosted(roles: Roles, server: ConnectionOptions) -> AsyncIterator[list[ToolSpec]]:
    """However the block ends, the lifespan ends normally, so the code after its `yield` runs."""
    log_for_app()
    stack = AsyncExitStack()
    served = await stack.enter_async_context(host(roles, server.nats, server.namespace))
    try:
        yield served
    finally:
        try:
            await stack.aclose()
        except Exception as error:
            if all(
                frame.name != lifespan_context.__name__ for frame in traceback.extract_tb(error.__traceback__)
            ):
                raise
            raise LifespanFailed(
                f"The app's lifespan failed while closing: {crash_text(error)}. Fix the lifespan."
            ) from None

"""Runs users' functions off the bus's thread, so that none of them can stall a lease."""

import asyncio
import contextlib
import contextvars
import decimal
import inspect
import queue
import threading
from collections.abc import Awaitable, Callable, Coroutine
from concurrent.futures import Future
from typing import Any, TypeVar

from planbus.common.errors import Escaped, crash_text

T = TypeVar("T")

_IDLE_SECONDS = 30

_app_loop: contextvars.ContextVar[asyncio.AbstractEventLoop] = contextvars.ContextVar("app_loop")


class Runner:
    """Async functions go to the application's event loop, and plain ones to threads.

    The threads are daemons, unlike the standard pool's: a call that never returns must not block an exit.
    Each function sees the context variables of the code that made the runner, so make it within the lifespan.
    """

    def __init__(self, app_loop: asyncio.AbstractEventLoop) -> None:
        self.app_loop = app_loop
        self._decimal = decimal.getcontext()
        self.context = contextvars.copy_context()
        self._work: queue.SimpleQueue[Callable[[], None]] = queue.SimpleQueue()
        self._idle = threading.Semaphore(0)
        self._tasks: set[asyncio.Task[None]] = set()

    def in_thread(self, fn: Callable[[], T]) -> asyncio.Future[T]:
        future: asyncio.Future[T] = asyncio.get_running_loop().create_future()
        context = self._call_context()

        def work() -> None:
            try:
                _complete(future, context.run(fn), None)
            except BaseException as error:
                _complete(future, None, error)

        self._work.put(work)
        if not self._idle.acquire(blocking=False):
            threading.Thread(target=self._serve, name="planbus-tool", daemon=True).start()
        return future

    def _call_context(self) -> contextvars.Context:
        """The application's variables, and over them the caller's, such as its trace."""
        context = self.context.copy()
        context.run(self._copy_variables, contextvars.copy_context())
        return context

    def _copy_variables(self, caller: contextvars.Context) -> None:
        for variable, value in caller.items():
            variable.set(value)
        _app_loop.set(self.app_loop)
        # decimal's settings are changed in place, so calls that shared them would change each other's sums.
        decimal.setcontext(self._decimal.copy())

    def _serve(self) -> None:
        while True:
            try:
                self._work.get(timeout=_IDLE_SECONDS)()
                self._idle.release()
            except queue.Empty:
                if self._idle.acquire(blocking=False):
                    return

    def on_loop(self, make: Callable[[], Coroutine[Any, Any, T]], name: str) -> asyncio.Future[T]:
        future: asyncio.Future[T] = asyncio.get_running_loop().create_future()

        async def work() -> None:
            try:
                _complete(future, await make(), None)
            except BaseException as error:
                _complete(future, None, error)

        def start() -> None:
            task = self.app_loop.create_task(work(), name=name)
            self._tasks.add(task)
            task.add_done_callback(self._tasks.discard)

        self.app_loop.call_soon_threadsafe(start, context=self._call_context())
        return future


def run_loop(main: Coroutine[Any, Any, T]) -> T:
    """`asyncio.run`, on uvloop where that is installed."""
    results: list[T] = []

    async def keep() -> None:
        # Not the task's result: Python 3.11 takes the `repr` of that, which for a run can be gigabytes.
        results.append(await main)

    try:
        import uvloop
    except ImportError:
        asyncio.run(keep())
    else:
        uvloop.run(keep())
    return results[0]


def with_awaited_result(fn: Callable[..., Any]) -> Callable[..., Any]:
    """A plain function may return an awaitable, as `lambda: fetch()` does. Its thread then waits for that."""

    def call(**arguments: Any) -> Any:
        value = fn(**arguments)
        return _wait_for(value) if inspect.isawaitable(value) else value

    return call


def _wait_for(awaitable: Awaitable[T]) -> T:
    outcome: Future[T] = Future()

    async def work() -> None:
        try:
            outcome.set_result(await awaitable)
        except BaseException as error:
            # SystemExit would stop the loop.
            outcome.set_exception(error)

    if loop := _app_loop.get(None):
        asyncio.run_coroutine_threadsafe(work(), loop).result()
    else:
        asyncio.run(work())
    return outcome.result()


def _complete(future: asyncio.Future[Any], value: Any, error: BaseException | None) -> None:
    def finish() -> None:
        if future.done():
            return
        if error is None:
            future.set_result(value)
        elif isinstance(error, Exception) and not isinstance(error, StopIteration):
            future.set_exception(error)
        else:
            # A future refuses StopIteration, and the rest would stop or cancel the task that awaits it.
            future.set_exception(Escaped(crash_text(error)))

    # The bus may have closed while an abandoned call ran on.
    with contextlib.suppress(RuntimeError):
        future.get_loop().call_soon_threadsafe(finish)

"""A client on an event loop of its own, for code that has none."""

import asyncio
import atexit
import contextlib
import os
import threading
import weakref
from collections.abc import AsyncIterable, Awaitable, Callable, Generator, Iterator
from concurrent.futures import CancelledError, Future
from contextlib import AbstractAsyncContextManager
from typing import TypeVar

from planbus.client.client import Client
from planbus_schemas.errors import BadInput, Unreachable

T = TypeVar("T")
Opener = Callable[[], AbstractAsyncContextManager[Client]]

_CLOSED = "This client is closed. Call planbus.connect_sync() again."


class Session:
    """One connection, its loop and its thread. It serves only the process that opened it."""

    def __init__(self, opener: Opener) -> None:
        self._pid = os.getpid()
        self._lock, self._closed = threading.Lock(), False
        self._opened: Future[Client] = Future()
        self._closing: Future[None] = Future()
        # Not uvloop, whose handles a forked process could close for its parent.
        self._loop = asyncio.new_event_loop()
        self._thread = threading.Thread(target=self._main, args=[opener], name="planbus-client", daemon=True)
        self._thread.start()
        try:
            self.client = self._opened.result()
        except BaseException:
            self._closing.set_result(None)
            raise

    def _main(self, opener: Opener) -> None:
        async def serve() -> None:
            async with opener() as client:
                self._opened.set_result(client)
                await asyncio.wrap_future(self._closing)

        try:
            # Its end cancels the calls that other threads still wait for.
            with asyncio.Runner(loop_factory=lambda: self._loop) as runner:
                runner.run(serve())
        except BaseException as error:
            if self._opened.done():
                raise
            self._opened.set_exception(error)

    @property
    def usable(self) -> bool:
        return self._pid == os.getpid() and not self._closed

    def start(self, work: Callable[[], Awaitable[T]]) -> Future[T]:
        async def run() -> T:
            return await work()

        if self._pid != os.getpid():
            raise BadInput("This was opened before the process forked. Open it again here.")
        if threading.current_thread() is self._thread:
            raise BadInput("An async function that this client serves cannot call it. Make it a plain `def`.")
        with self._lock:
            if self._closed:
                raise BadInput(_CLOSED)
            return asyncio.run_coroutine_threadsafe(run(), self._loop)

    def call(self, work: Callable[[], Awaitable[T]]) -> T:
        future = self.start(work)
        try:
            return future.result()
        except (CancelledError, Unreachable):
            if not self._closed:
                raise
            raise BadInput(_CLOSED) from None
        finally:
            # After Ctrl-C, the work must not go on unseen.
            future.cancel()

    def iterate(self, source: AsyncIterable[T]) -> Generator[T, None, None]:
        items = aiter(source)
        try:
            while True:
                yield self.call(items.__anext__)
        except StopAsyncIteration:
            return
        finally:
            # It does not wait, since the garbage collector may call this on the loop's own thread.
            if self.usable and (close := getattr(items, "aclose", None)):
                with contextlib.suppress(RuntimeError):
                    self._loop.call_soon_threadsafe(_close_quietly, close)

    @contextlib.contextmanager
    def enter(self, manager: AbstractAsyncContextManager[T]) -> Iterator[T]:
        value = self.call(manager.__aenter__)
        try:
            yield value
        except BaseException as error:
            details = type(error), error, error.__traceback__
            if not (self.usable and self.call(lambda: manager.__aexit__(*details))):
                raise
        else:
            if self.usable:
                self.call(lambda: manager.__aexit__(None, None, None))

    def close(self) -> None:
        with self._lock:
            if not self._closed:
                self._closed = True
                self._closing.set_result(None)
        self._thread.join()


def _close_quietly(close: Callable[[], Awaitable[None]]) -> None:
    """A generator whose last step was cancelled may still be running, and then ends by itself."""
    asyncio.ensure_future(close()).add_done_callback(lambda done: done.cancelled() or done.exception())


class Background:
    """Gives each process a session of its own, on first use."""

    def __init__(self, opener: Opener) -> None:
        self._opener, self._lock, self._closed = opener, threading.Lock(), False
        self._session: Session | None = Session(opener)
        _open.add(self)

    def session(self) -> Session:
        with self._lock:
            if self._closed:
                raise BadInput(_CLOSED)
            self._session = self._session or Session(self._opener)
            return self._session

    def close(self) -> None:
        with self._lock:
            session, self._session, self._closed = self._session, None, True
        if session:
            session.close()

    def __del__(self) -> None:
        if session := getattr(self, "_session", None):
            with contextlib.suppress(RuntimeError):
                threading.Thread(target=session.close, daemon=True).start()

    def forget(self) -> None:
        """In a forked process. The parent's session is kept, since its finalizers would use its sockets."""
        _inherited.append(self._session)
        self._session, self._lock = None, threading.Lock()


_open: "weakref.WeakSet[Background]" = weakref.WeakSet()
_inherited: list[Session | None] = []


def _for_each(action: Callable[[Background], None]) -> None:
    for each in list(_open):
        action(each)


atexit.register(_for_each, Background.close)
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=lambda: _for_each(Background.forget))

"""Sends the text that a tool or a model streams to the run's readers, with its secrets masked."""

import asyncio
import contextlib
import logging
import threading
import time

from planbus.common.redact import StreamRedactor
from planbus.telemetry.logs import LogContext
from planbus_bus.bus import Bus
from planbus_bus.stores.texts import SEGMENT
from planbus_bus.transport.tasks import wait_for_event
from planbus_schemas.errors import PlanbusError
from planbus_schemas.messages import MAX_STREAMED_LENGTH, Envelope, Streamed

log = logging.getLogger("planbus")

_SEND_SECONDS = 0.03
# Most replies end before they are first stored, and need no write at all.
_FIRST_STORE_SECONDS, _STORE_SECONDS = 0.3, 1.0
_CLOSE_SECONDS = 2.0


class TextWriter:
    """`write` and `reset` never wait, and any thread may call them. The rest runs on the bus's `loop`."""

    def __init__(
        self, bus: Bus, loop: asyncio.AbstractEventLoop, request: Envelope, work: LogContext | None
    ) -> None:
        self._bus, self._loop, self._request, self._work = bus, loop, request, work
        self._lock = threading.Lock()
        self._unsent: list[str] = []
        self._length = 0
        self._restarts = self._closed = False
        self._task: asyncio.Task[None] | None = None
        self._written = asyncio.Event()
        self._began = 0.0
        self._begin()

    def _begin(self) -> None:
        self._began = max(time.time(), self._began + 1e-6)
        self._redactors: list[StreamRedactor] | None = None
        self._text, self._stored = "", 0

    def write(self, text: str) -> None:
        with self._lock:
            if not self._closed and (text := text[: MAX_STREAMED_LENGTH - self._length]):
                self._length += len(text)
                self._unsent.append(text)
                if len(self._unsent) == 1:
                    self._wake_soon()

    def reset(self) -> None:
        with self._lock:
            if self._length and not self._closed:
                self._unsent, self._length, self._restarts = [], 0, True
                self._wake_soon()

    def _wake_soon(self) -> None:
        # The bus may have closed while an abandoned call ran on.
        with contextlib.suppress(RuntimeError):
            self._loop.call_soon_threadsafe(self._wake)

    def _wake(self) -> None:
        self._written.set()
        if self._task is None and not self._closed:
            self._task = self._loop.create_task(self._pump())

    async def _pump(self) -> None:
        store_at = time.monotonic() + _FIRST_STORE_SECONDS
        while True:
            self._written.clear()
            try:
                await self._send(last=False)
                if time.monotonic() >= store_at:
                    store_at = time.monotonic() + _STORE_SECONDS
                    await self._store()
            except PlanbusError as error:
                log.debug("Streamed text was not sent: %s", error)
            await asyncio.sleep(_SEND_SECONDS)
            if self._stored < len(self._text):
                await wait_for_event(self._written, max(store_at - time.monotonic(), 0))
            else:
                await self._written.wait()

    def discard(self) -> None:
        """Readers drop the text of a request that has failed, so what is unsent need not go."""
        with self._lock:
            self._closed = True
        if self._task:
            self._task.cancel()

    async def finish(self) -> None:
        """Sends and stores the rest. Do so before the result, so that whoever reads that finds it all."""
        self.discard()
        try:
            async with asyncio.timeout(_CLOSE_SECONDS):
                await self._send(last=True)
                await self._store()
        except (PlanbusError, TimeoutError) as error:
            cause = str(error) or "timeout"
            log.warning("Late readers will lack the end of a call's streamed text: %s", cause)

    async def _send(self, *, last: bool) -> None:
        with self._lock:
            text, self._unsent, restarts, self._restarts = "".join(self._unsent), [], self._restarts, False
        if restarts:
            self._begin()
        if self._redactors is None:
            known = (self._work.mask, self._work.env_keys) if self._work else ()
            self._redactors = [StreamRedactor(each) for each in known]
        for redactor in self._redactors:
            text = redactor.feed(text, last=last)
        start, self._text = len(self._text), self._text + text
        for offset in range(start, len(self._text), SEGMENT) or [0] * restarts:
            await self._bus.notifications.publish(self._piece(offset))

    async def _store(self) -> None:
        if self._stored < (length := len(self._text)):
            for offset in range(self._stored - self._stored % SEGMENT, length, SEGMENT):
                await self._bus.texts.store(self._piece(offset))
            self._stored = length
            # From this empty piece, a reader that joined late learns that it lacks something.
            await self._bus.notifications.publish(self._piece(length))

    def _piece(self, offset: int) -> Envelope:
        request, text = self._request, self._text[offset : offset + SEGMENT]
        piece = Streamed(request=request.id, began=self._began, offset=offset, text=text)
        return request.notification(piece, "text")

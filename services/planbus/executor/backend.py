"""What a running call does through the bus: `once` values, progress, text and access to the world."""

import asyncio
import contextlib
import threading
import time
from collections.abc import Mapping
from concurrent.futures import Future
from typing import Any

import msgspec

from planbus.app.context import OnceInterrupted
from planbus.app.streaming import TextWriter
from planbus.common.errors import clip
from planbus.policy.key_acl import KeyAcl, author_of, call_fact_store
from planbus.telemetry.logs import LOG_CONTEXT
from planbus.world.keys import DisputeRule
from planbus_bus.bus import Bus
from planbus_bus.encoding.blobs import CHUNK, Blob
from planbus_schemas.messages import Call, CallResult, Envelope, Progress, Returned

_PROGRESS_SECONDS = 0.1


class BusBackend:
    """Made on the bus's loop, and called from whichever thread runs the tool."""

    def __init__(
        self, bus: Bus, request: Envelope, call: Call, keys: KeyAcl, rules: Mapping[str, DisputeRule]
    ) -> None:
        self._bus = bus
        self._keys = keys
        self._run_id = request.run_id or ""
        self.author = author_of(request.to, self._run_id, request.trace_id, call, rules)
        self._loop = asyncio.get_running_loop()
        self._request = request
        self._call = call
        self._begun: dict[str, int] = {}
        self._sent_at = -_PROGRESS_SECONDS
        self._unsent: Progress | None = None
        self._lock = threading.Lock()
        self._work = LOG_CONTEXT.get()
        self._writer: TextWriter | None = None
        self._ended = False

    def world(self, method: str, args: list[Any]) -> Future[Any]:
        work = call_fact_store(self._bus.facts, self._keys, self._call.world, self._run_id, method, args)
        return asyncio.run_coroutine_threadsafe(work, self._loop)

    def once_begin(self, name: str) -> Future[list[Any]]:
        return asyncio.run_coroutine_threadsafe(self._begin(str(name)), self._loop)

    def once_end(self, name: str, stored: list[Any]) -> Future[None]:
        return asyncio.run_coroutine_threadsafe(self._end(str(name), stored), self._loop)

    def _key(self, name: str) -> tuple[str, ...]:
        return "once", self._request.to, self._run_id, self._call.idempotency_key, name

    async def _begin(self, name: str) -> list[Any]:
        """The marker is stored before the effect, so that a crash between the two cannot repeat it."""
        while True:
            version, cell = await self._bus.claims.get(*self._key(name))
            cell = cell or {}
            if "value" in cell:
                return [cell["value"]]
            if "blob" in cell:
                return [msgspec.json.decode(await self._bus.blobs.get(self._run_id, Blob(**cell["blob"])))]
            if cell.get("begun", 0) > self._call.cleared:
                raise OnceInterrupted(f'attempt {cell["begun"]} began once("{name}") and did not finish it')
            marker = {"begun": self._call.attempt}
            if written := await self._bus.claims.swap(*self._key(name), value=marker, version=version):
                self._begun[name] = written
                return []

    async def _end(self, name: str, stored: list[Any]) -> None:
        cell: dict[str, Any] = {}
        if stored and len(data := msgspec.json.encode(stored[0])) > CHUNK:
            blobs = self._bus.blobs
            cell["blob"] = await blobs.put(self._run_id, data, blobs.owner(self._request.to))
        elif stored:
            cell["value"] = stored[0]
        await self._bus.claims.swap(*self._key(name), value=cell, version=self._begun.pop(name))

    def stream(self, text: str) -> None:
        with self._lock:
            if not (self._writer or self._ended):
                self._writer = TextWriter(self._bus, self._loop, self._request, self._work)
        if self._writer:
            self._writer.write(text)

    async def finish_text(self, result: CallResult) -> None:
        if self._writer and isinstance(result, Returned):
            await self._writer.finish()

    def discard_text(self) -> None:
        with self._lock:
            self._ended = True
        if self._writer:
            self._writer.discard()

    def progress(self, message: str, done: float | None, total: float | None) -> None:
        """Reports that come faster than they are sent replace each other, so the latest always goes out."""
        report = Progress(step=self._call.step, message=clip(message, 500), done=done, total=total)
        with self._lock:
            due, self._unsent = self._unsent is None, report
        # The bus may have closed while an abandoned call ran on.
        with contextlib.suppress(RuntimeError):
            if due:
                self._loop.call_soon_threadsafe(self._send_progress)

    def _send_progress(self) -> None:
        if (wait := self._sent_at + _PROGRESS_SECONDS - time.monotonic()) > 0:
            self._loop.call_later(wait, self._send_progress)
            return
        self._sent_at = time.monotonic()
        with self._lock:
            latest, self._unsent = self._unsent, None
        assert latest
        report = self._request.notification(latest, "progress")
        asyncio.run_coroutine_threadsafe(self._bus.notifications.publish(report), self._loop)

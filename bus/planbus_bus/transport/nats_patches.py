"""nats-py's client, mended where it would stop or is slow. This uses its private names."""

import re
import time
from typing import Any, TypeVar

from nats.aio.client import Client
from nats.aio.msg import Msg
from nats.protocol import parser

F = TypeVar("F")

# Headers that nats-py would neither refuse nor alter.
_PLAIN = r"([A-Za-z-]+): ([!-~]+)\r\n"
_ALL_PLAIN = re.compile(f"(?:{_PLAIN})+").fullmatch
_ONE_PLAIN = re.compile(rf"NATS/1\.0\r\n{_PLAIN}\r\n".encode()).fullmatch
_END_OF_PULL = re.compile(
    rb"NATS/1\.0 (40[89]) (\w[\w ]*\w)\r\nNats-Pending-Messages: (\d+)\r\nNats-Pending-Bytes: (\d+)\r\n\r\n"
).fullmatch
_END_NAMES = "Status", "Description", "Nats-Pending-Messages", "Nats-Pending-Bytes"
# Far below what makes a sender wait.
_BUFFERED = 256 << 10
_STALLED_SECONDS = 1.0


def inline_handler(handler: F) -> F:
    """Marks a handler that never waits for the server, so that the socket's reader can call it itself."""
    handler.prompt = True  # type: ignore[attr-defined]
    return handler


# The server lets a form feed or a vertical tab into a subject, and nats-py takes those for spaces. One such
# message in a queue would cut off each reader in turn, for ever. No valid line is read differently.
for _name in "MSG_RE", "HMSG_RE":
    _pattern = getattr(parser, _name).pattern.replace(rb"[^\s]", rb"[^ \t\r\n]")
    setattr(
        parser, _name, re.compile(_pattern.replace(b"[^\\S\r\n]", rb"[ \t]").replace(rb"\s+", rb"[ \t]+"))
    )


class _Parser(parser.Parser):
    """Notes when a read ends in the middle of a message."""

    midway_at = 0.0

    async def parse(self, data: bytes = b"") -> None:
        await super().parse(data)
        self.midway_at = time.monotonic() if self.state == parser.AWAITING_MSG_PAYLOAD else 0.0
        if self.midway_at and data:
            # The server's pongs are queued behind that message, so their absence shows nothing.
            self.nc._pings_outstanding = 0


class PatchedClient(Client):
    _ps: _Parser

    def __init__(self) -> None:
        super().__init__()
        self._ps = _Parser(self)

    @property
    def receiving(self) -> bool:
        return self._ps.midway_at > time.monotonic() - _STALLED_SECONDS

    def publish_plainly(self, subject: str, data: bytes, reply: str, headers: dict[str, str] | None) -> bool:
        """`publish`, at a fraction of its cost. False, with nothing sent, if this is no ordinary case."""
        queue, flusher = self._flush_queue, self._flusher_task
        if self._status != Client.CONNECTED or not (subject and queue and flusher) or flusher.done():
            return False
        if self._pending_data_size + len(data) > _BUFFERED or len(data) > self._max_payload:
            return False
        if headers is None:
            head = f"PUB {subject} {reply} {len(data)}\r\n"
        else:
            lines = ""
            for name, value in headers.items():
                lines += f"{name}: {value}\r\n"
            if not _ALL_PLAIN(lines) or lines.count("\n") != len(headers):
                return False
            block = f"NATS/1.0\r\n{lines}\r\n"
            head = f"HPUB {subject} {reply} {len(block)} {len(block) + len(data)}\r\n{block}"
        self._pending.append(command := b"".join((head.encode(), data, b"\r\n")))
        self._pending_data_size += len(command)
        if queue.empty():
            queue.put_nowait(flusher.get_loop().create_future())
        return True

    # nats-py's reader dies of a malformed header, or of a subject that is not UTF-8, and says nothing.

    async def _process_headers(self, headers: bytes) -> dict[str, str] | None:
        if plain := _ONE_PLAIN(headers or b""):
            return {plain[1].decode(): plain[2].decode()}
        if end := _END_OF_PULL(headers or b""):
            return dict(zip(_END_NAMES, map(bytes.decode, end.groups()), strict=True))
        try:
            return await super()._process_headers(headers)
        except (IndexError, UnicodeError):
            return None

    async def _process_msg(self, sid: int, subject: bytes, reply: bytes, data: bytes, headers: bytes) -> None:
        # nats-py would pass it through a queue to a task, and so through another round of the loop.
        handler = (wire := self._subs.get(sid)) and wire._cb
        if not (handler and hasattr(handler, "prompt")):
            return await super()._process_msg(sid, subject, reply, data, headers)
        try:
            parsed = await self._process_headers(headers) if headers else None
            await handler(self._build_message(sid, subject, reply, data, parsed))
        except Exception as error:
            await self._error_cb(error)

    def _build_message(
        self, sid: int, subject: bytes, reply: bytes, data: bytes, headers: dict[str, str] | None
    ) -> Any:
        if not (subject.isascii() and reply.isascii()):
            subject, reply = (each.decode(errors="replace").encode() for each in (subject, reply))
        return Msg(self, subject.decode(), reply.decode(), data, headers, _sid=sid)

    async def _process_connect_init(self) -> None:
        await super()._process_connect_init()
        if not self.is_connected:
            # nats-py takes the end of the stream for a welcome.
            raise ConnectionResetError("it closed the connection")

    def _connect_command(self) -> bytes:
        writer = getattr(self._transport, "_io_writer", None)
        if writer and writer.get_extra_info("sslcontext"):
            # nats-py does not tell its protocol of the upgrade, so asyncio would warn at each disconnection.
            writer._protocol._over_ssl = True
        return super()._connect_command()

    async def _flush_pending(self, force_flush: bool = False) -> Any:
        try:
            return await super()._flush_pending(force_flush)
        except RuntimeError as error:
            # uvloop's word for a write to a socket that has been reset.
            raise ConnectionResetError(str(error)) from None

    async def _close(self, status: int, do_cbs: bool = True) -> None:
        try:
            await super()._close(status, do_cbs)
        except (OSError, RuntimeError):
            # nats-py breaks off when it cannot write its buffer to a dead socket. Close again without it.
            self._pending, self._pending_data_size, self._status = [], 0, Client.DISCONNECTED
            await super()._close(status, do_cbs)

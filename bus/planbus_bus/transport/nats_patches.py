"""nats-py's client, with fixes and fast paths. Only this module uses nats-py's private names.

Each fix has a test in tests/bus/test_nats_patches.py that the plain client fails, and
benchmarks/nats_patches.py measures each fast path. Run both when nats-py is upgraded.
"""

import re
import time
from types import FunctionType
from typing import Any, TypeVar

from nats.aio.client import Client
from nats.aio.msg import Msg
from nats.protocol import parser

F = TypeVar("F")

# A header that nats-py would neither refuse nor alter.
_PLAIN = r"[A-Za-z-]++: [!-~]++\r\n"
_ALL_PLAIN = re.compile(f"(?:{_PLAIN})++").fullmatch
_PLAIN_BLOCK = re.compile(rf"NATS/1\.0\r\n(?:{_PLAIN})++\r\n".encode()).fullmatch
_END_OF_PULL = re.compile(
    rb"NATS/1\.0 (40[89]) (\w[\w ]*\w)\r\nNats-Pending-Messages: (\d+)\r\nNats-Pending-Bytes: (\d+)\r\n\r\n"
).fullmatch
_END_NAMES = "Status", "Description", "Nats-Pending-Messages", "Nats-Pending-Bytes"
# Far below the size at which nats-py makes a publisher wait.
_MAX_BUFFERED = 256 << 10
# So many messages are written at once, so that their receivers work while this process makes the next.
_BURST = 8
_STALLED_SECONDS = 1.0


def inline_handler(handler: F) -> F:
    """Marks a handler that never waits for the server, so that the socket's reader can call it directly."""
    handler.inline = True  # type: ignore[attr-defined]
    return handler


def _split_on_blanks(line: re.Pattern[bytes]) -> re.Pattern[bytes]:
    pattern = line.pattern.replace(rb"[^\s]", rb"[^ \t\r\n]")
    return re.compile(pattern.replace(b"[^\\S\r\n]", rb"[ \t]").replace(rb"\s+", rb"[ \t]+"))


# The server allows a form feed or a vertical tab in a subject, and nats-py takes those for separators. One
# such message in a queue would disconnect each reader in turn, for ever. The patterns are globals of
# nats-py's module, so this is its `parse` with a copy of those globals: other clients are not affected.
_patterns = {name: _split_on_blanks(getattr(parser, name)) for name in ("MSG_RE", "HMSG_RE")}
_parse = FunctionType(parser.Parser.parse.__code__, vars(parser) | _patterns)


class _Parser(parser.Parser):
    #: When a read last ended in the middle of a message. 0 if the latest read did not.
    partial_at = 0.0

    async def parse(self, data: bytes = b"") -> None:
        await _parse(self, data)
        self.partial_at = time.monotonic() if self.state == parser.AWAITING_MSG_PAYLOAD else 0.0
        if self.partial_at and data:
            # The server's pongs are queued behind that message, so missing ones do not mean that it is dead.
            self.nc._pings_outstanding = 0


class PatchedClient(Client):
    _ps: _Parser

    def __init__(self) -> None:
        super().__init__()
        self._ps = _Parser(self)
        self._will_write = False

    @property
    def server_info(self) -> dict[str, Any]:
        return self._server_info

    @property
    def receiving(self) -> bool:
        return self._ps.partial_at > time.monotonic() - _STALLED_SECONDS

    def publish_nowait(self, subject: str, data: bytes, reply: str, headers: dict[str, str] | None) -> bool:
        """The fast path of `publish`. False, with nothing sent, if the message needs `publish` itself."""
        queue, flusher = self._flush_queue, self._flusher_task
        if self._status != Client.CONNECTED or not (subject and queue and flusher) or flusher.done():
            return False
        if self._pending_data_size + len(data) > _MAX_BUFFERED or len(data) > self._max_payload:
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
        if len(self._pending) >= _BURST:
            self._write_pending()
        elif not self._will_write:
            self._will_write = True
            flusher.get_loop().call_soon(self._write_pending)
        return True

    def _write_pending(self) -> None:
        """A socket that has taken all so far needs no task. Otherwise nats-py's flusher waits for it."""
        self._will_write = False
        queue, flusher = self._flush_queue, self._flusher_task
        if not (self._pending and queue and flusher):
            return
        socket = (writer := getattr(self._transport, "_io_writer", None)) and writer.transport
        if socket and self.is_connected and not (socket.is_closing() or socket.get_write_buffer_size()):
            pending, self._pending, self._pending_data_size = self._pending, [], 0
            socket.write(b"".join(pending))
        elif queue.empty():
            queue.put_nowait(flusher.get_loop().create_future())

    async def _process_headers(self, headers: bytes) -> dict[str, str] | None:
        # Fast paths for the two commonest blocks: plain headers, and the status that ends a pull.
        if not headers:
            return None
        if _PLAIN_BLOCK(headers):
            words = iter(headers[10:-4].decode().replace("\r\n", ": ").split(": "))
            return dict(zip(words, words, strict=False))
        if end := _END_OF_PULL(headers):
            return dict(zip(_END_NAMES, map(bytes.decode, end.groups()), strict=True))
        try:
            return await super()._process_headers(headers)
        except (IndexError, UnicodeError):
            # A malformed header would end nats-py's reader, while the client still counts as connected.
            return None

    async def _process_msg(self, sid: int, subject: bytes, reply: bytes, data: bytes, headers: bytes) -> None:
        # A fast path: nats-py would queue the message for a task, which costs a round of the event loop.
        handler = (subscription := self._subs.get(sid)) and subscription._cb
        if not (handler and hasattr(handler, "inline")):
            return await super()._process_msg(sid, subject, reply, data, headers)
        try:
            parsed = await self._process_headers(headers) if headers else None
            await handler(self._build_message(sid, subject, reply, data, parsed))
        except Exception as error:
            await self._error_cb(error)

    def _build_message(
        self, sid: int, subject: bytes, reply: bytes, data: bytes, headers: dict[str, str] | None
    ) -> Any:
        # A subject that is not UTF-8 would end nats-py's reader too.
        name, reply_to = subject.decode("utf-8", "replace"), reply.decode("utf-8", "replace")
        return Msg(self, name, reply_to, data, headers, _sid=sid)

    async def _process_connect_init(self) -> None:
        await super()._process_connect_init()
        if not self.is_connected:
            # nats-py reports success when the server closes the socket in place of its first PONG.
            raise ConnectionResetError("it closed the connection")

    def _connect_command(self) -> bytes:
        writer = getattr(self._transport, "_io_writer", None)
        if writer and writer.get_extra_info("sslcontext"):
            # nats-py does not mark its protocol as upgraded to TLS, so asyncio would warn at each disconnect.
            writer._protocol._over_ssl = True
        return super()._connect_command()

    async def _flush_pending(self, force_flush: bool = False) -> Any:
        try:
            return await super()._flush_pending(force_flush)
        except RuntimeError as error:
            # uvloop raises this for a write to a socket that has been reset.
            raise ConnectionResetError(str(error)) from None

    async def _close(self, status: int, do_cbs: bool = True) -> None:
        try:
            await super()._close(status, do_cbs)
        except (OSError, RuntimeError):
            # nats-py stops half-way if it cannot write its buffer to a dead socket. Close again without it.
            self._pending, self._pending_data_size, self._status = [], 0, Client.DISCONNECTED
            await super()._close(status, do_cbs)

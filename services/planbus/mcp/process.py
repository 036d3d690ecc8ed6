"""A server's process: its lines, the end of its stderr, and a sure end."""

import asyncio
import contextlib
import json
import logging
import os
import shutil
import signal
import subprocess
from collections.abc import Callable
from typing import Any

from planbus.common.json_values import preview, printable
from planbus.mcp.config import ServerConfig
from planbus_schemas.errors import BadInput

log = logging.getLogger("planbus.mcp")

_LONGEST_LINE = 256 << 20
# Lines in a row that are no messages.
_MOST_JUNK = 10_000
_TAIL_BYTES = 16_384
_TAIL_LINES = 12
_GRACE_SECONDS = 1.0
# Its input closes when planbus dies, even by SIGKILL, and a server need not heed the end of its own.
_WARDEN = "read group || exit; read _; kill -s TERM -- -$group || exit; sleep 1; kill -s KILL -- -$group"


class Process(asyncio.SubprocessProtocol):
    """Not the SDK's, which tells neither the exit status nor the stderr, and leaves orphans after a kill."""

    def __init__(self, config: ServerConfig, deliver: Callable[[dict[str, Any] | None], None]) -> None:
        """`deliver` gets each message, and None after the last."""
        self._config = config
        self._deliver = deliver
        self._line = bytearray()
        self._stderr = b""
        self._junk: str | None = None
        self._junk_lines = 0
        self._transport: asyncio.SubprocessTransport | None = None
        self._warden: subprocess.Popen[bytes] | None = None
        self._exited = asyncio.Event()
        self._drained = asyncio.Event()
        #: How it ended, if it did so by itself.
        self.fate: str | None = None
        self._stopping = False

    async def start(self, inherited: dict[str, str]) -> None:
        """Raises BadInput."""
        config, env = self._config, inherited | self._config.env
        command = config.argv[0]
        if os.name == "posix":
            self._warden = subprocess.Popen(
                ["/bin/sh", "-c", _WARDEN],
                stdin=subprocess.PIPE,
                stdout=subprocess.DEVNULL,
                stderr=subprocess.DEVNULL,
                bufsize=0,
                start_new_session=True,
            )
        else:
            command = shutil.which(command) or command
        try:
            await asyncio.get_running_loop().subprocess_exec(
                lambda: self, command, *config.argv[1:], env=env, cwd=config.cwd, start_new_session=True
            )
        except (OSError, ValueError) as error:
            shown = preview(config.secrets.given.text(config.argv[0]), 300)
            if isinstance(error, FileNotFoundError):
                raise BadInput(f"there is no command {shown}. Install it, or give its full path") from None
            raise BadInput(f"{shown} cannot be run: {getattr(error, 'strerror', None) or error}") from None

    def connection_made(self, transport: Any) -> None:
        self._transport = transport
        if self._warden and self._warden.stdin:
            self._warden.stdin.write(b"%d\n" % transport.get_pid())

    def send(self, line: bytes) -> None:
        stdin: Any = self._transport and self._transport.get_pipe_transport(0)
        if stdin and not stdin.is_closing():
            stdin.write(line + b"\n")

    def pipe_data_received(self, fd: int, data: bytes | str) -> None:
        assert isinstance(data, bytes)
        if fd == 2:
            self._stderr = (self._stderr + data)[-_TAIL_BYTES:]
            return
        *ends, rest = data.split(b"\n")
        for end in ends:
            if self._junk_lines > _MOST_JUNK:
                return self._give_up(f"it printed over {_MOST_JUNK:,} lines and no message")
            line, self._line = self._line + end, bytearray()
            self._read(line.decode(errors="replace").lstrip("\ufeff").strip())
        self._line += rest
        if len(self._line) > _LONGEST_LINE:
            self._give_up(f"it sent a line of over {_LONGEST_LINE >> 20} MiB")

    def _give_up(self, why: str) -> None:
        self._line, self.fate = bytearray(), self.fate or why
        if not self._exited.is_set():
            self._signal(force=True)

    def _read(self, line: str) -> None:
        # Text that was printed with no end of line sticks to the front of the next message.
        start = 0 if line.startswith("{") else max(0, line.find('{"'))
        try:
            message = json.loads(line[start:])
        except (ValueError, RecursionError):
            message = None
        self._junk_lines += 1
        if isinstance(message, dict) and "jsonrpc" in message:
            self._junk_lines = 0
            self._deliver(message)
            line = line[:start]
        if line and self._junk is None:
            self._junk = preview(self._config.secrets.given.text(line[:_TAIL_BYTES]), 200)
            log.warning(
                'MCP server "%s" printed %s on stdout, which is for MCP alone. Such lines are ignored.',
                *(self._config.name, self._junk),
            )

    def pipe_connection_lost(self, fd: int, exc: Exception | None) -> None:
        if fd == 1:
            self._deliver(None)
        elif fd == 2:
            self._drained.set()

    def process_exited(self) -> None:
        status = (self._transport and self._transport.get_returncode()) or 0
        if not self._stopping and not self.fate:
            self.fate = (
                f"it was killed by signal {-status}" if status < 0 else f"it exited with status {status}"
            )
        self._exited.set()
        # What it started may hold its pipes open.
        self._signal(force=True)
        asyncio.get_running_loop().call_later(_GRACE_SECONDS, self._deliver, None)

    def _signal(self, *, force: bool) -> None:
        with contextlib.suppress(ProcessLookupError, PermissionError):
            if self._transport and os.name == "posix":
                os.killpg(self._transport.get_pid(), signal.SIGKILL if force else signal.SIGTERM)
            elif self._transport:
                self._transport.kill()

    async def settle(self) -> None:
        """After its output has ended, wait a moment for its status and its last words."""
        await _within(self._exited, _GRACE_SECONDS)
        await _within(self._drained, _GRACE_SECONDS)

    def last_words(self) -> str:
        """Lines to put after a sentence."""
        text = self._config.secrets.given.text(self._stderr.decode(errors="replace"))
        # The first line of a full buffer is cut, perhaps in the middle of a secret.
        lines = text.splitlines()[1 if len(self._stderr) == _TAIL_BYTES else 0 :]
        tail = [f"\n  {printable(line.expandtabs(4), 300)}" for line in lines if line.strip()][-_TAIL_LINES:]
        junk = f"\nIts stdout had {self._junk}, which is no MCP message." if self._junk else ""
        return junk + ("\nIts stderr ended with:" + "".join(tail) if tail else "")

    async def stop(self) -> None:
        self._stopping = True
        try:
            if self._transport and not self._exited.is_set():
                if stdin := self._transport.get_pipe_transport(0):
                    stdin.close()
                if not await _within(self._exited, _GRACE_SECONDS):
                    self._signal(force=False)
                    await _within(self._exited, _GRACE_SECONDS)
        finally:
            if not self._exited.is_set():
                self._signal(force=True)
            if self._warden:
                with self._warden:
                    self._warden.kill()
            if self._transport:
                try:
                    await _within(self._exited, _GRACE_SECONDS)
                finally:
                    self._transport.close()


async def _within(event: asyncio.Event, seconds: float) -> bool:
    with contextlib.suppress(TimeoutError):
        async with asyncio.timeout(seconds):
            await event.wait()
    return event.is_set()

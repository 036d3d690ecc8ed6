"""A stdio server's process: reads its messages, keeps the end of its stderr, and makes sure that it ends."""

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

from planbus.common.text import preview, printable
from planbus.mcp.config import ServerConfig
from planbus_bus.transport.tasks import wait_for_event
from planbus_schemas.errors import BadInput

log = logging.getLogger("planbus.mcp")

_MAX_LINE_LENGTH = 256 << 20
# The most consecutive lines that are not MCP messages.
_MAX_MALFORMED_LINES = 10_000
_TAIL_BYTES = 16_384
_TAIL_LINES = 12
_GRACE_SECONDS = 1.0
# A script that kills the server's process group when its own stdin closes, which happens even if planbus gets
# SIGKILL. A server may ignore the end of its own stdin.
_WATCHDOG = "read group || exit; read _; kill -s TERM -- -$group || exit; sleep 1; kill -s KILL -- -$group"


class ServerProcess(asyncio.SubprocessProtocol):
    """Replaces the SDK's launcher, which reports no exit status or stderr, and leaves orphans if killed."""

    def __init__(self, config: ServerConfig, deliver: Callable[[dict[str, Any] | None], None]) -> None:
        """`deliver` gets each message, and None after the last."""
        self._config = config
        self._deliver = deliver
        self._line = bytearray()
        self._stderr = b""
        self._first_malformed: str | None = None
        self._malformed_lines = 0
        self._transport: asyncio.SubprocessTransport | None = None
        self._watchdog: subprocess.Popen[bytes] | None = None
        self._exited = asyncio.Event()
        self._drained = asyncio.Event()
        #: Why the process ended, unless `stop` ended it.
        self.exit_reason: str | None = None
        self._stopping = False

    async def start(self, inherited: dict[str, str]) -> None:
        """Raises BadInput."""
        config, env = self._config, inherited | self._config.env
        command = config.argv[0]
        if os.name == "posix":
            self._watchdog = subprocess.Popen(
                ["/bin/sh", "-c", _WATCHDOG],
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
        if self._watchdog and self._watchdog.stdin:
            self._watchdog.stdin.write(b"%d\n" % transport.get_pid())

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
            if self._malformed_lines > _MAX_MALFORMED_LINES:
                return self._abort(f"it printed over {_MAX_MALFORMED_LINES:,} lines and no message")
            line, self._line = self._line + end, bytearray()
            self._parse_line(line.decode(errors="replace").lstrip("\ufeff").strip())
        self._line += rest
        if len(self._line) > _MAX_LINE_LENGTH:
            self._abort(f"it sent a line of over {_MAX_LINE_LENGTH >> 20} MiB")

    def _abort(self, why: str) -> None:
        self._line, self.exit_reason = bytearray(), self.exit_reason or why
        if not self._exited.is_set():
            self._signal(force=True)

    def _parse_line(self, line: str) -> None:
        # Text that was printed without a newline is prefixed to the next message.
        start = 0 if line.startswith("{") else max(0, line.find('{"'))
        try:
            message = json.loads(line[start:])
        except (ValueError, RecursionError):
            message = None
        self._malformed_lines += 1
        if isinstance(message, dict) and "jsonrpc" in message:
            self._malformed_lines = 0
            self._deliver(message)
            line = line[:start]
        if line and self._first_malformed is None:
            self._first_malformed = preview(self._config.secrets.given.text(line[:_TAIL_BYTES]), 200)
            log.warning(
                'MCP server "%s" printed %s on stdout, which is for MCP alone. Such lines are ignored.',
                *(self._config.name, self._first_malformed),
            )

    def pipe_connection_lost(self, fd: int, exc: Exception | None) -> None:
        if fd == 1:
            self._deliver(None)
        elif fd == 2:
            self._drained.set()

    def process_exited(self) -> None:
        status = (self._transport and self._transport.get_returncode()) or 0
        if not self._stopping and not self.exit_reason:
            how = f"was killed by signal {-status}" if status < 0 else f"exited with status {status}"
            self.exit_reason = f"it {how}"
        self._exited.set()
        # Its child processes may hold its pipes open.
        self._signal(force=True)
        asyncio.get_running_loop().call_later(_GRACE_SECONDS, self._deliver, None)

    def _signal(self, *, force: bool) -> None:
        with contextlib.suppress(ProcessLookupError, PermissionError):
            if self._transport and os.name == "posix":
                os.killpg(self._transport.get_pid(), signal.SIGKILL if force else signal.SIGTERM)
            elif self._transport:
                self._transport.kill()

    async def wait_for_exit(self) -> None:
        """Once stdout has closed, wait briefly for the exit status and the rest of stderr."""
        await wait_for_event(self._exited, _GRACE_SECONDS)
        await wait_for_event(self._drained, _GRACE_SECONDS)

    def output_tail(self) -> str:
        """The first malformed line of stdout and the end of stderr, redacted, to append to an error."""
        text = self._config.secrets.given.text(self._stderr.decode(errors="replace"))
        # The first line of a full buffer is cut, perhaps in the middle of a secret.
        lines = text.splitlines()[1 if len(self._stderr) == _TAIL_BYTES else 0 :]
        tail = [f"\n  {printable(line.expandtabs(4), 300)}" for line in lines if line.strip()][-_TAIL_LINES:]
        first = self._first_malformed
        stdout = f"\nIts stdout had {first}, which is no MCP message." if first else ""
        return stdout + ("\nIts stderr ended with:" + "".join(tail) if tail else "")

    async def stop(self) -> None:
        self._stopping = True
        try:
            if self._transport and not self._exited.is_set():
                if stdin := self._transport.get_pipe_transport(0):
                    stdin.close()
                if not await wait_for_event(self._exited, _GRACE_SECONDS):
                    self._signal(force=False)
                    await wait_for_event(self._exited, _GRACE_SECONDS)
        finally:
            if not self._exited.is_set():
                self._signal(force=True)
            if self._watchdog:
                with self._watchdog:
                    self._watchdog.kill()
            if self._transport:
                try:
                    await wait_for_event(self._exited, _GRACE_SECONDS)
                finally:
                    self._transport.close()

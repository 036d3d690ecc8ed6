"""Keeps one server running, and its list of tools fresh."""

import asyncio
import contextlib
import logging
import time
from collections.abc import Awaitable, Callable
from typing import TYPE_CHECKING, Any

from planbus.app.context import Retry
from planbus.common.errors import crash_text
from planbus.mcp.config import ServerConfig
from planbus_bus.transport.tasks import wait_for_event
from planbus_schemas.errors import BadInput

if TYPE_CHECKING:
    from planbus.mcp.connection import Connection

log = logging.getLogger("planbus.mcp")

_FIRST_PAUSE, _MAX_PAUSE = 0.1, 30.0
# The back-off is reset for a server that stayed up this long.
_STABLE_SECONDS = 10
_SLOW_SECONDS = 5
# Polling covers a server that does not announce its changes, or that went away while idle.
_RELIST_SECONDS = 60
_MIN_RELIST_SECONDS = 0.1


class Server:
    def __init__(
        self, config: ServerConfig, on_tools: Callable[["Server", list[Any], str], Awaitable[None]]
    ) -> None:
        self.config = config
        self._on_tools = on_tools
        self._connection: Connection | None = None
        self._up = asyncio.Event()
        self._refresh_needed = asyncio.Event()
        self._stopping = asyncio.Event()
        self._legacy = False
        self._last_error = ""
        #: Fails with BadInput if the first start does. Only later starts are tried again.
        self.started: asyncio.Future[None] = asyncio.get_running_loop().create_future()

    def refresh(self) -> None:
        """List the tools again, which also shows whether the server still answers."""
        self._refresh_needed.set()

    def stop(self) -> None:
        """Call this as well as cancelling `supervise`: the SDK can swallow a cancel that races a reply."""
        self._stopping.set()
        self._refresh_needed.set()

    async def connection(self, timeout: float) -> "Connection":
        """Raises Retry while the server is down."""
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(timeout):
                while not self._connection or self._connection.ended:
                    self._up.clear()
                    await self._up.wait()
                return self._connection
        raise Retry(f'MCP server "{self.config.name}" is down: {self._last_error or "it is starting again."}')

    async def supervise(self) -> None:
        try:
            from planbus.mcp.connection import Connection
        except Exception as error:
            fix = "Install it again: pip install --force-reinstall 'mcp~=2.4.0'"
            return self.started.set_exception(
                BadInput(f"The MCP SDK cannot be loaded: {crash_text(error)}. {fix}")
            )

        name, pause = self.config.name, _FIRST_PAUSE
        while True:
            connection, began = Connection(self.config, self._refresh_needed.set), time.monotonic()
            why = self._last_error = await self._serve(connection)
            if self._stopping.is_set():
                return
            if self.started.done():
                if connection is self._connection and time.monotonic() - began > _STABLE_SECONDS:
                    pause = _FIRST_PAUSE
                log.warning('MCP server "%s" is down, and is tried again in %g s: %s', name, pause, why)
                await asyncio.sleep(pause)
                pause = min(pause * 2, _MAX_PAUSE)
            elif connection.exited and not self._legacy:
                # Some older servers crash on the first request of the newer protocol.
                self._legacy = True
            else:
                fix = f'Fix {self.config.where}, or add "disabled": true there.'
                self.started.set_exception(BadInput(f'MCP server "{name}" did not start: {why}\n{fix}'))
                return

    async def _serve(self, connection: "Connection") -> str:
        """Returns why the connection ended."""
        seconds = self.config.settings.startupTimeout
        slow = asyncio.get_running_loop().call_later(_SLOW_SECONDS, self._warn_slow_start, connection)
        try:
            async with asyncio.timeout(seconds) as deadline, connection.open(legacy=self._legacy):
                self._refresh_needed.clear()
                tools = await connection.tools()
                deadline.reschedule(None)
                slow.cancel()
                try:
                    await self._on_tools(self, tools, connection.instructions)
                except BadInput as error:
                    # The configuration is wrong, not the server.
                    self.started.set_exception(error)
                    await self._stopping.wait()
                self._connection, self._last_error = connection, ""
                self._up.set()
                if not self.started.done():
                    self.started.set_result(None)
                await self._poll_tools(connection)
            return connection.explain(ConnectionError("it closed the connection"))
        except Exception as error:
            if deadline.expired():
                more = 'If it is only slow, raise its "startupTimeout"'
                return connection.explain(TimeoutError(f"it gave no list of tools in {seconds:g} s. {more}"))
            return connection.explain(error)
        finally:
            slow.cancel()

    def _warn_slow_start(self, connection: "Connection") -> None:
        name = self.config.name
        log.warning('Still waiting for MCP server "%s" to start.%s', name, connection.output_tail())

    async def _poll_tools(self, connection: "Connection") -> None:
        while not (connection.ended or self._stopping.is_set()):
            await wait_for_event(self._refresh_needed, _RELIST_SECONDS)
            self._refresh_needed.clear()
            if connection.ended:
                return
            seconds = self.config.settings.startupTimeout
            try:
                async with asyncio.timeout(seconds):
                    tools = await connection.tools()
            except Exception as error:
                # A server may be too busy with a call to answer, and a restart would abort that call.
                if connection.requests.running and not connection.ended:
                    self.refresh()
                    await asyncio.sleep(1)
                elif isinstance(error, TimeoutError):
                    raise TimeoutError(f"it has answered nothing for {seconds:g} s") from None
                else:
                    raise
            else:
                await self._on_tools(self, tools, connection.instructions)
            await asyncio.sleep(_MIN_RELIST_SECONDS)

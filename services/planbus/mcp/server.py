"""Keeps one server running, and its list of tools fresh."""

import asyncio
import contextlib
import logging
import time
from collections.abc import Awaitable, Callable
from typing import TYPE_CHECKING, Any

from planbus.app.context import Retry
from planbus.common.threads import crash_text
from planbus.mcp.config import ServerConfig
from planbus_schemas.errors import BadInput

if TYPE_CHECKING:
    from planbus.mcp.connection import Connection

log = logging.getLogger("planbus.mcp")

_FIRST_PAUSE, _LONGEST_PAUSE = 0.1, 30.0
# A server that stays up this long starts its back-off afresh.
_STEADY_SECONDS = 10
_SLOW_SECONDS = 5
# For a server that does not announce its changes, and one that went away while idle.
_RELIST_SECONDS = 60
_BETWEEN_LISTS = 0.1


class Server:
    def __init__(
        self, config: ServerConfig, on_tools: Callable[["Server", list[Any], str], Awaitable[None]]
    ) -> None:
        self.config = config
        self._on_tools = on_tools
        self._link: Connection | None = None
        self._up = asyncio.Event()
        self._stirred = asyncio.Event()
        self._leaving = asyncio.Event()
        self._legacy = False
        self._trouble = ""
        #: Fails with BadInput if the first start does. Only later starts are tried again.
        self.started: asyncio.Future[None] = asyncio.get_running_loop().create_future()

    def check(self) -> None:
        """List the tools again, which also shows whether the server still answers."""
        self._stirred.set()

    def leave(self) -> None:
        """Goes with cancelling `keep`, since the SDK can swallow a cancellation that meets a reply."""
        self._leaving.set()
        self._stirred.set()

    async def link(self, patience: float) -> "Connection":
        """Raises Retry while the server is down."""
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(patience):
                while not self._link or self._link.ended:
                    self._up.clear()
                    await self._up.wait()
                return self._link
        raise Retry(f'MCP server "{self.config.name}" is down: {self._trouble or "it is starting again."}')

    async def keep(self) -> None:
        try:
            from planbus.mcp.connection import Connection
        except Exception as error:
            fix = "Install it again: pip install --force-reinstall 'mcp>=2.4,<3'"
            return self.started.set_exception(
                BadInput(f"The MCP SDK cannot be loaded: {crash_text(error)}. {fix}")
            )

        name, pause = self.config.name, _FIRST_PAUSE
        while True:
            link, began = Connection(self.config, self._stirred.set), time.monotonic()
            self._trouble = await self._serve(link)
            if self._leaving.is_set():
                return
            if self.started.done():
                pause = (
                    _FIRST_PAUSE
                    if link is self._link and time.monotonic() - began > _STEADY_SECONDS
                    else pause
                )
                log.warning(
                    'MCP server "%s" is down, and is tried again in %g s: %s', name, pause, self._trouble
                )
                await asyncio.sleep(pause)
                pause = min(pause * 2, _LONGEST_PAUSE)
            elif link.exited and not self._legacy:
                # Some older servers die of the first request of the newer protocol.
                self._legacy = True
            else:
                fix = f'Mend {self.config.where}, or add "disabled": true there.'
                self.started.set_exception(
                    BadInput(f'MCP server "{name}" did not start: {self._trouble}\n{fix}')
                )
                return

    async def _serve(self, link: "Connection") -> str:
        """Returns why the connection ended."""
        seconds = self.config.choices.startupTimeout
        slow = asyncio.get_running_loop().call_later(_SLOW_SECONDS, self._note_slowness, link)
        try:
            async with asyncio.timeout(seconds) as deadline, link.open(legacy=self._legacy):
                self._stirred.clear()
                tools = await link.tools()
                deadline.reschedule(None)
                slow.cancel()
                try:
                    await self._on_tools(self, tools, link.instructions)
                except BadInput as error:
                    # The file is at fault, and not the server.
                    self.started.set_exception(error)
                    await self._leaving.wait()
                self._link, self._trouble = link, ""
                self._up.set()
                if not self.started.done():
                    self.started.set_result(None)
                await self._follow(link)
            return link.explain(ConnectionError("it closed the connection"))
        except Exception as error:
            if deadline.expired():
                more = 'If it is only slow, raise its "startupTimeout"'
                return link.explain(TimeoutError(f"it gave no list of tools in {seconds:g} s. {more}"))
            return link.explain(error)
        finally:
            slow.cancel()

    def _note_slowness(self, link: "Connection") -> None:
        log.warning('Still waiting for MCP server "%s" to start.%s', self.config.name, link.last_words())

    async def _follow(self, link: "Connection") -> None:
        while not (link.ended or self._leaving.is_set()):
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(_RELIST_SECONDS):
                    await self._stirred.wait()
            self._stirred.clear()
            if link.ended:
                return
            seconds = self.config.choices.startupTimeout
            try:
                async with asyncio.timeout(seconds):
                    tools = await link.tools()
            except Exception as error:
                # A server may be silent because it is at work, and a restart would cut that work short.
                if link.exchanges.running and not link.ended:
                    self.check()
                    await asyncio.sleep(1)
                elif isinstance(error, TimeoutError):
                    raise TimeoutError(f"it has answered nothing for {seconds:g} s") from None
                else:
                    raise
            else:
                await self._on_tools(self, tools, link.instructions)
            await asyncio.sleep(_BETWEEN_LISTS)

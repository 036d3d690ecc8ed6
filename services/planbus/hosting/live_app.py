"""Serves what is defined or redefined on an app while it is being served, as in a notebook."""

import asyncio
import logging
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import AsyncExitStack, asynccontextmanager

from planbus.app.definition import AppDefinition
from planbus.executor.service import Executor
from planbus.hosting.triggers import check_plans
from planbus.planner.service import Planner
from planbus_bus.bus import Bus

log = logging.getLogger("planbus")

_REGISTER_SECONDS = 10.0


class LiveApp:
    """Made on the bus's loop. `declare_triggers` keeps the app's triggers declared until its stack closes."""

    def __init__(
        self,
        bus: Bus,
        app: AppDefinition,
        executor: Executor | None,
        planner: Planner | None,
        declare_triggers: Callable[[AsyncExitStack], Awaitable[None]],
    ) -> None:
        self._bus, self._app, self._executor, self._planner = bus, app, executor, planner
        self._declare_triggers = declare_triggers
        self._loop = asyncio.get_running_loop()
        self._lock = asyncio.Lock()
        self._trigger_stack = AsyncExitStack()
        # What has been tried, so that a faulty definition is reported to its own cell alone.
        self._tools, self._declarations = dict(app.tools), dict(app.declarations)
        self._triggers = app.triggers

    @asynccontextmanager
    async def running(self) -> AsyncIterator[None]:
        async with self._trigger_stack:
            await self._declare_triggers(self._trigger_stack)
            self._app.listeners.append(self._on_change)
            try:
                yield
            finally:
                self._app.listeners.remove(self._on_change)

    def _on_change(self) -> None:
        """It blocks the definer's thread, so that the very next submission gets the new definition."""
        work = asyncio.run_coroutine_threadsafe(self._update(), self._loop)
        try:
            work.result(_REGISTER_SECONDS)
        except TimeoutError:
            log.warning("The new definition is not registered yet. It will be once the server answers.")

    async def _update(self) -> None:
        bus, app = self._bus, self._app
        async with self._lock:
            tools, self._tools = self._tools, dict(app.tools)
            declarations, self._declarations = self._declarations, dict(app.declarations)
            triggers, self._triggers = self._triggers, app.triggers
            if self._planner:
                await self._planner.update()
            put = [tool for name, tool in self._tools.items() if tools.get(name) is not tool]
            if self._executor and (put or tools.keys() - self._tools.keys()):
                await self._executor.change_tools(put, tools.keys() - self._tools.keys())
            for pattern, declaration in self._declarations.items():
                if declarations.get(pattern) != declaration:
                    await bus.registry.declare(declaration)
            if triggers != self._triggers:
                await bus.registry.refresh()
                check_plans(app, bus.registry.tools(), servers_started=True)
                await self._trigger_stack.aclose()
                await self._declare_triggers(self._trigger_stack)

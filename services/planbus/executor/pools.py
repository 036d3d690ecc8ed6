"""Keeps an executor's pools in step with its tools. An MCP server's tools may change while it runs."""

import asyncio
import contextlib
import logging
from collections.abc import Collection, Mapping

from planbus.app.tool import Tool, Toolbox
from planbus.executor.isolation import origin_of
from planbus.executor.pool import ExecutorContext, Pool
from planbus_bus.transport.tasks import Tasks
from planbus_schemas.errors import BadInput, PlanbusError
from planbus_schemas.tools import Presence, ToolSpec

log = logging.getLogger("planbus.executor")

MAX_TOOLS = 10_000


def check_count(tools: Mapping[str, Tool]) -> None:
    """Each tool takes one of the namespace's consumers, and one app must not take them all."""
    if len(tools) > MAX_TOOLS:
        raise BadInput(
            f'App "{next(iter(tools.values())).app}" has {len(tools):,} tools, and the most is '
            f"{MAX_TOOLS:,}. Split it into several apps, or serve fewer tools of its MCP servers."
        )


class Pools:
    def __init__(self, context: ExecutorContext, toolbox: Toolbox, slots: int) -> None:
        self._context = context
        self._bus = context.bus
        self._toolbox = toolbox
        self._slots = slots
        self._changed = asyncio.Event()
        self._loop = asyncio.get_running_loop()
        toolbox.on_change = self._note_change
        self._tools = dict(toolbox.tools)
        check_count(self._tools)
        self._active: dict[str, Pool] = {}
        # The pools of removed tools, until their last calls end.
        self._retiring: set[Pool] = set()
        # The pools of removed tools, until they are unregistered.
        self._gone: set[str] = set()
        self._updating = asyncio.Lock()
        self._closers = Tasks()
        self._follower = Tasks()
        self.presence = Presence(id=context.admission.holder, role="executor", slots=slots)
        grant = context.grant
        for warning in grant.inspect([tool.spec for tool in self._tools.values()]) if grant else ():
            log.warning("%s", warning)
        self._granted = {name for name, tool in self._tools.items() if not grant or grant.covers(tool.spec)}
        for name in self._granted:
            if self._tools[name].isolated:
                origin_of(self._tools[name])
        self._update_presence()
        self._receiver = self._bus.direct_receiver(self.presence.id)

    @property
    def all(self) -> list[Pool]:
        return [*self._active.values(), *self._retiring]

    @property
    def served(self) -> list[ToolSpec]:
        return [pool.tool.spec for pool in self._active.values()]

    def _note_change(self) -> None:
        with contextlib.suppress(RuntimeError):
            self._loop.call_soon_threadsafe(self._changed.set)

    def _update_presence(self) -> None:
        queue, may_register = self._context.registrar.queue, self._bus.registry.may_register
        pools = {name: tool.spec.pool for name, tool in self._tools.items()}
        self.presence.serves = [queue(pool) for name, pool in pools.items() if name in self._granted]
        others = [pool for name, pool in pools.items() if name not in self._granted]
        # A pool that this user may not register may be another's, whose processes are scaled to zero.
        self.presence.refuses = [queue(pool) for pool in others if may_register(pool)]

    async def listen(self) -> None:
        """Before the first heartbeat, which says whether this process takes direct calls."""
        if await self._receiver.start():
            self.presence.direct = self.presence.id

    async def start(self) -> None:
        # These match the pools of the MCP servers, whose earlier tools may still be registered.
        prefixes = tuple(f"{self._context.app.name}:{server.name}." for server in self._context.app.servers)
        await self._sync()
        if self._bus.embedded:
            own = {tool.spec.pool for tool in self._tools.values()}
            earlier = {pool for pool in self._bus.registry.pools if pool.startswith(prefixes)}
            await self._context.registrar.retire(self.presence, earlier - own)
        if prefixes:
            self._follower.spawn(self._follow())

    async def _sync(self) -> None:
        gone = [self._active.pop(name) for name in self._active.keys() - self._granted]
        self._retiring.update(gone)
        await asyncio.gather(*(pool.pause() for pool in gone))
        for pool in gone:
            self._closers.spawn(self._retire(pool))
        fresh = []
        for name in self._granted:
            if name not in self._active:
                self._active[name] = Pool(self._context, self._receiver, self._tools[name], self._slots)
                fresh.append(name)
            self._active[name].tool = self._tools[name]
        # Queues come first: a tool that can be planned must already be served.
        starts = await asyncio.gather(*(self._active[n].start() for n in fresh), return_exceptions=True)
        errors = {name: error for name, error in zip(fresh, starts, strict=True) if error}
        if errors:
            await asyncio.gather(*(self._active.pop(name).close() for name in errors))
            raise next(iter(errors.values()))
        specs = [
            tool.spec
            for name, tool in self._tools.items()
            if name in self._granted or self._bus.registry.may_register(tool.spec.pool)
        ]
        await self._context.registrar.publish(self.presence, specs)

    async def _retire(self, pool: Pool) -> None:
        await pool.tasks.wait()
        await pool.close()
        self._retiring.discard(pool)

    async def change(self, put: Collection[Tool], gone: Collection[str]) -> None:
        check_count(self._toolbox.tools | {tool.name: tool for tool in put})
        for tool in put:
            if tool.isolated:
                origin_of(tool)
        self._toolbox.change(put, gone)
        await self._update()

    async def _follow(self) -> None:
        problems = self._bus.problems
        while True:
            await self._changed.wait()
            self._changed.clear()
            try:
                check_count(self._toolbox.tools)
            except BadInput as error:
                problems.report(self, f"The changed tools are not served: {error}")
                continue
            try:
                await self._update()
                problems.clear(self)
            except PlanbusError as error:
                problems.report(self, f"The changed tools are not registered yet: {error}")
                await asyncio.sleep(5)
                self._changed.set()

    async def _update(self) -> None:
        async with self._updating:
            before, self._tools = self._tools, dict(self._toolbox.tools)
            kept = {name for name, tool in self._tools.items() if before.get(name) is tool}
            changed = {name for name, tool in self._tools.items() if name not in kept and self._grants(tool)}
            self._granted = (self._granted & kept) | changed
            self._update_presence()
            self._gone |= {tool.spec.pool for tool in before.values()}
            self._gone -= {tool.spec.pool for tool in self._tools.values()}
            await self._sync()
            await self._context.registrar.retire(self.presence, self._gone)
            self._gone = set()

    def _grants(self, tool: Tool) -> bool:
        """A changed tool is inspected again, since a bound on a renamed argument would allow anything."""
        grant = self._context.grant
        if grant is None or not grant.covers(tool.spec):
            return grant is None
        try:
            grant.inspect([each.spec for each in self._tools.values()], about=tool.spec)
        except BadInput as error:
            log.warning('"%s" has changed, and is not served: %s', tool.name, error)
            return False
        return True

    async def pause(self) -> None:
        await self._follower.cancel()
        await asyncio.gather(*(pool.pause() for pool in self.all))

    async def drain_results(self) -> None:
        await self._receiver.drain()

    async def close(self) -> None:
        await self._follower.cancel()
        for pool in self.all:
            pool.refuse_direct_calls()
        await self._closers.cancel()
        await asyncio.gather(*(pool.tasks.cancel() for pool in self.all))
        await self._receiver.close()
        await asyncio.gather(*(pool.queue.close() for pool in self.all))

"""An executor process: a pool for each tool of an app that its grant covers."""

import asyncio
import logging
import time
from collections.abc import AsyncIterator, Collection
from contextlib import AsyncExitStack, asynccontextmanager

from planbus.app.tool import Tool, Toolbox
from planbus.executor.jobs import TASK_PREFIX
from planbus.executor.pool import ExecutorContext, interrupt
from planbus.executor.pools import Pools
from planbus_schemas.messages import Envelope, Interrupt
from planbus_schemas.tools import ToolSpec, is_idempotent_read

log = logging.getLogger("planbus.executor")

DEFAULT_CONCURRENCY = 32
_BLOCKED_SECONDS = 1.0
_PING_SECONDS = 0.25


class Executor:
    def __init__(self, context: ExecutorContext, toolbox: Toolbox, concurrency: int | None) -> None:
        self._context = context
        self._pools = Pools(context, toolbox, concurrency or DEFAULT_CONCURRENCY)

    @asynccontextmanager
    async def running(self, *, finish_reads: bool) -> AsyncIterator[list[ToolSpec]]:
        """On exit, running calls are finished. Without `finish_reads`, slow reads are requeued."""
        bus, admission = self._context.bus, self._context.admission
        heartbeat = bus.heartbeat(self._pools.presence)
        async with AsyncExitStack() as stack:
            stack.push_async_callback((await bus.notifications.on_interrupt(self._on_interrupt)).close)
            is_active = admission.active.__contains__
            probe = await bus.claim_probe.answer(admission.holder, is_active, admission.done)
            stack.push_async_callback(probe.close)
            self._reset_listening_since()
            bus.on_reconnect.append(self._reset_listening_since)
            stack.callback(asyncio.create_task(self._watch_loop()).cancel)
            stack.push_async_callback(heartbeat.stop)
            stack.push_async_callback(self._pools.close)
            stack.push_async_callback(self._context.abandoned_calls.cancel)
            await self._pools.listen()
            await heartbeat.start()
            await self._pools.start()
            yield self._pools.served
            self._pools.presence.draining = True
            await heartbeat.announce()
            await self._pools.pause()
            admission.draining = True
            if self._context.running:
                log.info("Finishing the running calls: %d.", len(self._context.running))
            waits = [
                pool.tasks.wait(0.5 if not finish_reads and is_idempotent_read(pool.tool.spec) else None)
                for pool in self._pools.all
            ]
            await asyncio.gather(*waits)
            await self._pools.drain_results()
            await self._context.abandoned_calls.wait(1)

    async def change_tools(self, put: Collection[Tool], gone: Collection[str]) -> None:
        """Returns once the change is served and registered. Calls under way end with their earlier code."""
        await self._pools.change(put, gone)

    def _reset_listening_since(self) -> None:
        self._context.admission.listening_since = time.time()

    def _on_interrupt(self, envelope: Envelope) -> None:
        if isinstance(message := envelope.payload, Interrupt):
            for call in message.calls:
                self._context.admission.mark_withdrawn(call, running=message.running)
                if message.running and (running := self._context.running.get(call)):
                    interrupt(*running)

    async def _watch_loop(self) -> None:
        """Warns, once for each, of async tools that block the application's event loop."""
        app_loop, reported = self._context.runner.app_loop, set()
        while True:
            await asyncio.sleep(_PING_SECONDS)
            if not self._context.running:
                continue
            pong = self._context.runner.on_loop(lambda: asyncio.sleep(0), "planbus ping")
            while not (await asyncio.wait([pong], timeout=_BLOCKED_SECONDS))[0]:
                name = task.get_name() if (task := asyncio.current_task(app_loop)) else ""
                if name.startswith(TASK_PREFIX) and name not in reported:
                    reported.add(name)
                    log.warning(
                        'The async tool "%s" is blocking the event loop, which holds up every other async '
                        "tool. Await in it, or make it a plain `def`, which runs in a thread.",
                        name.removeprefix(TASK_PREFIX),
                    )

"""An executor process: a pool for each tool of an app that its grant covers."""

import asyncio
import logging
import secrets
import time
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager
from typing import Any

from planbus.app.definition import AppDefinition
from planbus.app.registration import Registrar
from planbus.app.toolbox import Toolbox
from planbus.common.threads import Runner
from planbus.executor.admission import Admission, is_idempotent_read
from planbus.executor.jobs import TASK_PREFIX
from planbus.executor.pool import ExecutorContext, interrupt
from planbus.executor.pools import Pools
from planbus.policy.grant import Grant
from planbus_bus.bus import Bus
from planbus_schemas.messages import Envelope, Interrupt
from planbus_schemas.tools import ToolSpec

log = logging.getLogger("planbus.executor")

DEFAULT_CONCURRENCY = 32
_BLOCKED_SECONDS = 1.0
_LOOK_SECONDS = 0.25


class Executor:
    def __init__(
        self,
        bus: Bus,
        app: AppDefinition,
        toolbox: Toolbox,
        runner: Runner,
        deps: Any,
        grant: Grant | None,
        concurrency: int | None,
        definitions: Registrar,
    ) -> None:
        self._bus = bus
        name = f"executor-{secrets.token_hex(6)}"
        gate = Admission(bus, name, private=definitions.private)
        self._shared = ExecutorContext(bus, runner, gate, grant, deps, app.rules, definitions)
        self._pools = Pools(self._shared, toolbox, concurrency or DEFAULT_CONCURRENCY)
        self._presence = self._pools.presence
        self._prefixes = tuple(f"{app.name}:{server.name}." for server in app.servers)

    @asynccontextmanager
    async def running(self, *, finish_reads: bool) -> AsyncIterator[list[ToolSpec]]:
        """On leaving, calls under way are finished. Without `finish_reads`, slow reads are handed back."""
        bus, gate = self._bus, self._shared.gate
        heartbeat = bus.heartbeat(self._presence)
        async with AsyncExitStack() as stack:
            stack.push_async_callback((await bus.listen(bus.subjects.under("interrupt"), self._hear)).close)
            stack.push_async_callback(
                (await bus.claim_probe.answer(self._presence.id, gate.in_hand.__contains__, gate.done)).close
            )
            self._listen_afresh()
            bus.connection.on_reconnect.append(self._listen_afresh)
            stack.callback(asyncio.create_task(self._watch_loop()).cancel)
            stack.push_async_callback(heartbeat.stop)
            stack.push_async_callback(self._pools.close)
            stack.push_async_callback(self._shared.strays.cancel)
            await heartbeat.start()
            await self._pools.start(self._prefixes)
            yield self._pools.served
            await self._pools.pause()
            gate.draining = True
            if self._shared.running:
                log.info("Finishing the calls under way: %d.", len(self._shared.running))
            waits = [
                pool.tasks.wait(0.5 if not finish_reads and is_idempotent_read(pool.tool.spec) else None)
                for pool in self._pools.all
            ]
            await asyncio.gather(*waits)
            await self._shared.strays.wait(1)

    def _listen_afresh(self) -> None:
        self._shared.gate.listening_since = time.time()

    def _hear(self, envelope: Envelope) -> None:
        if isinstance(word := envelope.payload, Interrupt):
            for call in word.calls:
                self._shared.gate.unwant(call, running=word.running)
                if word.running and (running := self._shared.running.get(call)):
                    interrupt(*running)

    async def _watch_loop(self) -> None:
        """Name the async tool that blocks the application's loop, once for each."""
        app_loop, named = self._shared.runner.app_loop, set()
        while True:
            await asyncio.sleep(_LOOK_SECONDS)
            if not self._shared.running:
                continue
            pong = self._shared.runner.on_loop(lambda: asyncio.sleep(0), "planbus ping")
            while not (await asyncio.wait([pong], timeout=_BLOCKED_SECONDS))[0]:
                name = task.get_name() if (task := asyncio.current_task(app_loop)) else ""
                if name.startswith(TASK_PREFIX) and name not in named:
                    named.add(name)
                    log.warning(
                        'The async tool "%s" is blocking the event loop, which holds up every other async '
                        "tool. Await in it, or make it a plain `def`, which runs in a thread.",
                        name.removeprefix(TASK_PREFIX),
                    )

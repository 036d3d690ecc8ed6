"""Where a process puts the definitions of what it serves: in the registry, or with one command's run."""

import asyncio
import contextlib
import secrets
import time
from collections.abc import AsyncIterator, Collection, Iterable, Sequence
from contextlib import AbstractAsyncContextManager, asynccontextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol

import msgspec

from planbus.app.definition import AppDefinition
from planbus.common.json_values import digest
from planbus.runs.secrets import tools_for_masking
from planbus_bus.bus import Bus
from planbus_bus.messaging.presence import HEARTBEAT_SECONDS
from planbus_bus.stores.inbox import CLIENT, ROUTER
from planbus_bus.transport.tasks import Tasks
from planbus_schemas.errors import NotGranted, PlanbusError
from planbus_schemas.messages import Host, wrap
from planbus_schemas.tools import Presence, PrivateApp, ToolSpec, private_queue

_RECONCILE_SECONDS = 2.0
# An agent need not answer a roll call, so listen for a whole beat.
_LISTEN_SECONDS = 1.2 * HEARTBEAT_SECONDS
_LEAVING_SECONDS = 2.0
# How long a later release may be gone before an earlier one takes that for a rollback, and not a restart.
_RESTART_SECONDS = 120.0
_MARKS = "marks", "private"


async def has_private_secret_marks(bus: Bus) -> bool:
    """Whether a command has ever hosted a tool that marks a secret. If not, only the registry has marks."""
    return bool((await bus.claims.get(*_MARKS))[0])


class Registrar(Protocol):
    #: Whether they are for one command's runs only.
    private: bool

    def queue(self, pool: str) -> str:
        """The name of the queue that this process pulls a pool's requests from."""

    async def publish(self, presence: Presence, specs: Sequence[ToolSpec]) -> None:
        """`specs` replace those that the same agent published before."""

    async def retire(self, presence: Presence, pools: Collection[str]) -> None:
        """The agent no longer has these."""

    def running(self) -> AbstractAsyncContextManager[None]:
        """Entered once every agent of the process has published."""


def _digest(value: Any) -> str:
    return digest(msgspec.to_builtins(value))[:10]


class ServiceRegistrar:
    """The last service to start sets a pool's entry. If it goes, one that is left puts its own back."""

    private = False

    def __init__(self, bus: Bus, code: Sequence[ToolSpec], file: str) -> None:
        """`code` is what the app's file defines, whichever of it this process serves."""
        self._bus = bus
        self._code = {spec.pool for spec in code}
        # From the working directory, since each release may be deployed to a folder of its own.
        path, here = Path(file), Path.cwd()
        self._file = _digest(str(path.relative_to(here) if path.is_relative_to(here) else path))
        self._release = f"{self._file}-{_digest(sorted(code, key=lambda spec: spec.pool))}"
        self._agents: dict[str, tuple[Presence, Sequence[ToolSpec]]] = {}
        # Other releases of this file: they have registered a pool that this one has too.
        self._rivals: set[str] = set()
        # Those that came after this process, each with the last time that it was known to be alive.
        self._later: dict[str, float] = {}
        self._started = False

    def queue(self, pool: str) -> str:
        return pool

    async def publish(self, presence: Presence, specs: Sequence[ToolSpec]) -> None:
        self._agents[presence.id] = presence, specs
        served = set(presence.serves)
        presence.definitions = [self._release, *(_digest(spec) for spec in specs if spec.pool in served)]
        await self._bus.registry.refresh()
        self._note_rivals()
        await self._register(specs)

    async def retire(self, presence: Presence, pools: Collection[str]) -> None:
        """Another executor's MCP server may still have them."""
        if pools:
            others = (agent for agent in await self._bus.roll_call() if agent.id != presence.id)
            await self._bus.registry.unregister(
                {*pools} - {pool for agent in others for pool in agent.serves}
            )

    @asynccontextmanager
    async def running(self) -> AsyncIterator[None]:
        tasks, self._started = Tasks(), True
        if self._agents and self._bus.connection.rights.may_subscribe(self._bus.subjects.under("presence")):
            # Before any run, which would wait for a check that a rollback has removed.
            await self.reconcile()
            tasks.spawn(self._follow())
        try:
            yield
        finally:
            await tasks.cancel()

    async def _follow(self) -> None:
        while True:
            await asyncio.sleep(_RECONCILE_SECONDS)
            try:
                await self.reconcile()
                self._bus.connection.problems.clear(self)
            except PlanbusError as error:
                self._bus.connection.problems.report(self, f"The registry may be out of date: {error}")

    async def reconcile(self) -> None:
        bus, registry = self._bus, self._bus.registry
        await registry.refresh()
        self._note_rivals()
        if not (self._replaced() or self._left_over()):
            return
        before = dict(registry.pools), dict(registry.releases)
        alive = [agent for agent in await bus.roll_call(_LISTEN_SECONDS) if agent.id not in self._agents]
        await registry.refresh()
        if before != (registry.pools, registry.releases):
            # A service has started meanwhile, and may not have been heard yet.
            return
        live = {each for agent in alive for each in agent.definitions}
        served = {pool for agent in alive for pool in agent.serves}
        unsaid = {pool for agent in alive if not agent.definitions for pool in agent.serves}
        now = time.monotonic()
        self._later |= dict.fromkeys(live & self._later.keys(), now)
        spared = live | {release for release, at in self._later.items() if now - at < _RESTART_SECONDS}
        gone = [p for p in self._left_over() if p not in served and registry.releases[p] not in spared]
        await registry.unregister(gone)
        await self._register(
            spec
            for spec in self._replaced()
            if spec.pool not in registry.pools
            or not (spec.pool in unsaid or _digest(registry.pools[spec.pool]) in live)
        )

    def _note_rivals(self) -> None:
        releases = self._bus.registry.releases
        found = {releases[pool] for pool in self._code if releases.get(pool, "").startswith(self._file)}
        found -= {self._release, *self._rivals}
        self._rivals |= found
        if self._started:
            self._later |= dict.fromkeys(found, time.monotonic())

    def _replaced(self) -> list[ToolSpec]:
        """What this process serves, and the registry describes otherwise."""
        pools = self._bus.registry.pools
        served = {pool for presence, _ in self._agents.values() for pool in presence.serves}
        specs = (spec for _, specs in self._agents.values() for spec in specs)
        return [spec for spec in specs if spec.pool in served and pools.get(spec.pool) != spec]

    def _left_over(self) -> list[str]:
        """What another release of this code has registered, and this one lacks."""
        bus = self._bus
        if not self._rivals:
            return []
        own = self._code | {spec.pool for _, specs in self._agents.values() for spec in specs}
        return [
            pool
            for pool, release in bus.registry.releases.items()
            if release in self._rivals and pool not in own
            if bus.connection.may_publish(bus.subjects.of("registry", pool))
        ]

    async def _register(self, specs: Iterable[ToolSpec]) -> None:
        """The tools of MCP servers and a model's planner come from flags, and belong to no release."""
        specs = list(specs)
        for release, of_code in (self._release, True), ("", False):
            if chosen := [spec for spec in specs if (spec.pool in self._code) == of_code]:
                await self._bus.registry.register(chosen, release)


@dataclass
class HostedRun:
    """The run that `run`, `wait` or `fork` hosts an app for."""

    run_id: str
    #: Names the command's queues.
    host_id: str
    #: Whether the run has been submitted, and so must be told what the command hosts.
    submitted: bool = False
    shares_planner: bool = False
    #: For a run that brought none.
    policy: dict[str, Any] | None = None
    #: What it hosts, once it does.
    hosted: PrivateApp | None = None


class PrivateRegistrar:
    """Only the command's run and its children learn of them, so nothing else is sent to its queues."""

    private = True

    def __init__(self, bus: Bus, app: AppDefinition, command: HostedRun) -> None:
        if not bus.connection.may_publish(bus.subjects.of("log", "run")):
            raise NotGranted(
                "A command that hosts an app makes queues of its own, which takes the admin role. Use an "
                "admin's key, or start `planbus executor` and `planbus planner` and leave --app, --mcp and "
                "--model out of this command."
            )
        self._bus = bus
        self._app = app
        self._command = command
        self._specs: dict[str, Sequence[ToolSpec]] = {}
        self._queues: set[str] = set()
        self._running = False
        bus.facts.private_declarations = dict(app.declarations)

    def queue(self, pool: str) -> str:
        self._queues.add(queue := private_queue(pool, self._command.host_id))
        return queue

    async def publish(self, presence: Presence, specs: Sequence[ToolSpec]) -> None:
        self._specs[presence.id] = specs
        if self._running:
            await self._tell_run()

    async def retire(self, presence: Presence, pools: Collection[str]) -> None:
        """`publish` has left them out."""

    @asynccontextmanager
    async def running(self) -> AsyncIterator[None]:
        await self._tell_run()
        self._running = True
        yield

    async def remove_queues(self) -> None:
        """A router removes them in the end anyway, so an outage does not hold the command up."""
        with contextlib.suppress(PlanbusError, TimeoutError):
            async with asyncio.timeout(_LEAVING_SECONDS if self._bus.connection.up else 0):
                await self._bus.calls.remove_consumers(self._queues)

    async def _tell_run(self) -> None:
        command = self._command
        command.hosted = PrivateApp(
            app=self._app.name,
            specs=sorted((spec for specs in self._specs.values() for spec in specs), key=lambda s: s.name),
            declarations=list(self._app.declarations.values()),
            shares_planner=command.shares_planner,
        )
        if tools_for_masking({spec.pool: spec for spec in command.hosted.specs}):
            await self._bus.claims.swap(*_MARKS, value=True, version=0)
        if command.submitted:
            host = Host(private=command.hosted, policy=command.policy)
            name = secrets.token_hex(12)
            await self._bus.inbox.send(
                wrap(host, id=name, sender=CLIENT, to=ROUTER, trace_id=name, run_id=command.run_id)
            )

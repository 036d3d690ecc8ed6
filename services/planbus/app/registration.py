"""Publishes the specs of what a process serves: in the registry, or with one command's run."""

import asyncio
import contextlib
import secrets
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Collection, Iterable, Sequence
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
_CLEANUP_SECONDS = 2.0
# A later release that is gone for longer than this counts as rolled back, not as restarting.
_RESTART_SECONDS = 120.0
_MARKS = "marks", "private"


async def has_private_secret_marks(bus: Bus) -> bool:
    """Whether a command has ever hosted a tool that marks a secret. If not, only the registry has marks."""
    return bool((await bus.claims.get(*_MARKS))[0])


class Registrar(Protocol):
    #: Whether the specs are for one command's runs only.
    private: bool

    def queue(self, pool: str) -> str:
        """The name of the queue that this process pulls a pool's requests from."""

    async def publish(self, presence: Presence, specs: Sequence[ToolSpec]) -> None:
        """`specs` replace those that the same agent published before."""

    async def retire(self, presence: Presence, pools: Collection[str]) -> None:
        """Unregisters pools that the agent no longer has."""

    def running(self) -> AbstractAsyncContextManager[None]:
        """Entered once every agent of the process has published."""


def _digest(value: Any) -> str:
    return digest(msgspec.to_builtins(value))[:10]


def file_digest(file: str) -> str:
    """Of its path from the working directory, since each release may be deployed to its own folder."""
    path, here = Path(file), Path.cwd()
    return _digest(str(path.relative_to(here) if path.is_relative_to(here) else path))


class ServiceRegistrar:
    """The last service to start sets a pool's entry. If it stops, a remaining one restores its own."""

    private = False

    def __init__(
        self,
        bus: Bus,
        code: Sequence[ToolSpec],
        file: str,
        warn: Callable[[Collection[str]], Awaitable[None]],
    ) -> None:
        """`code` is what the app's file defines, whichever of it this process serves.

        `warn` is awaited with the pools that are about to be unregistered.
        """
        self._bus = bus
        self._warn = warn
        self._code = {spec.pool for spec in code}
        self._file = file_digest(file)
        self._release = f"{self._file}-{_digest(sorted(code, key=lambda spec: spec.pool))}"
        self._agents: dict[str, tuple[Presence, Sequence[ToolSpec]]] = {}
        # Other releases of this file: they have registered a pool that this one has too.
        self._other_releases: set[str] = set()
        # The releases that started after this process, each with the time it was last seen alive.
        self._later: dict[str, float] = {}
        self._started = False

    def queue(self, pool: str) -> str:
        return pool

    async def publish(self, presence: Presence, specs: Sequence[ToolSpec]) -> None:
        self._agents[presence.id] = presence, specs
        served = set(presence.serves)
        presence.definitions = [self._release, *(_digest(spec) for spec in specs if spec.pool in served)]
        await self._bus.registry.refresh()
        self._note_other_releases()
        await self._register(specs)

    async def retire(self, presence: Presence, pools: Collection[str]) -> None:
        """Keeps those that another executor's MCP server still has."""
        if pools:
            others = (agent for agent in await self._bus.roll_call() if agent.id != presence.id)
            served = {pool for agent in others for pool in agent.serves}
            await self._unregister({*pools} - served)

    async def _unregister(self, pools: Collection[str]) -> None:
        """Keeps a pool that a service registers again during the warning, which may take seconds."""
        registry = self._bus.registry
        if before := {pool: (registry.pools.get(pool), registry.releases.get(pool)) for pool in pools}:
            await self._warn(pools)
            await registry.refresh()
            now = {pool: (registry.pools.get(pool), registry.releases.get(pool)) for pool in pools}
            await registry.unregister([pool for pool in pools if now[pool] == before[pool]])

    @asynccontextmanager
    async def running(self) -> AsyncIterator[None]:
        tasks, self._started = Tasks(), True
        if self._agents and self._bus.may_see_presence:
            # Done before any run starts, as it would wait for a check that a rollback has removed.
            await self.reconcile()
            tasks.spawn(self._keep_reconciling())
        try:
            yield
        finally:
            await tasks.cancel()

    async def _keep_reconciling(self) -> None:
        while True:
            await asyncio.sleep(_RECONCILE_SECONDS)
            try:
                await self.reconcile()
                self._bus.problems.clear(self)
            except PlanbusError as error:
                self._bus.problems.report(self, f"The registry may be out of date: {error}")

    async def reconcile(self) -> None:
        bus, registry = self._bus, self._bus.registry
        await registry.refresh()
        self._note_other_releases()
        if not (self._replaced() or self._stale_registrations()):
            return
        before = dict(registry.pools), dict(registry.releases)
        alive = [agent for agent in await bus.roll_call(_LISTEN_SECONDS) if agent.id not in self._agents]
        await registry.refresh()
        if before != (registry.pools, registry.releases):
            # A service has started meanwhile, and the roll call may have missed it.
            return
        live = {each for agent in alive for each in agent.definitions}
        served = {pool for agent in alive for pool in agent.serves}
        without_digests = {pool for agent in alive if not agent.definitions for pool in agent.serves}
        now = time.monotonic()
        self._later |= dict.fromkeys(live & self._later.keys(), now)
        spared = live | {release for release, at in self._later.items() if now - at < _RESTART_SECONDS}
        unserved = [pool for pool in self._stale_registrations() if pool not in served]
        dropped = [pool for pool in unserved if registry.releases[pool] not in spared]
        await self._register(
            spec
            for spec in self._replaced()
            if spec.pool not in registry.pools
            or not (spec.pool in without_digests or _digest(registry.pools[spec.pool]) in live)
        )
        await self._unregister(dropped)

    def _note_other_releases(self) -> None:
        releases = self._bus.registry.releases
        found = {releases[pool] for pool in self._code if releases.get(pool, "").startswith(self._file)}
        found -= {self._release, *self._other_releases}
        self._other_releases |= found
        if self._started:
            self._later |= dict.fromkeys(found, time.monotonic())

    def _replaced(self) -> list[ToolSpec]:
        """The specs that this process serves and that the registry has differently, or not at all."""
        pools = self._bus.registry.pools
        served = {pool for presence, _ in self._agents.values() for pool in presence.serves}
        specs = (spec for _, specs in self._agents.values() for spec in specs)
        return [spec for spec in specs if spec.pool in served and pools.get(spec.pool) != spec]

    def _stale_registrations(self) -> list[str]:
        """The pools that another release of this file has registered, and that this one lacks."""
        bus = self._bus
        if not self._other_releases:
            return []
        own = self._code | {spec.pool for _, specs in self._agents.values() for spec in specs}
        return [
            pool
            for pool, release in bus.registry.releases.items()
            if release in self._other_releases and pool not in own
            if bus.registry.may_register(pool)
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
    #: Whether the run exists already, and so must be sent what the command hosts.
    submitted: bool = False
    shares_planner: bool = False
    #: The policy for a run that was submitted without one.
    policy: dict[str, Any] | None = None
    #: What the command hosts. It is set once the roles are running.
    hosted: PrivateApp | None = None


class PrivateRegistrar:
    """Only the command's run and its children get the specs, so no other calls reach its queues."""

    private = True

    def __init__(self, bus: Bus, app: AppDefinition, command: HostedRun) -> None:
        if not bus.may_route:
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
            await self._send_to_run()

    async def retire(self, presence: Presence, pools: Collection[str]) -> None:
        """Nothing to do, since `publish` has left them out."""

    @asynccontextmanager
    async def running(self) -> AsyncIterator[None]:
        await self._send_to_run()
        self._running = True
        yield

    async def remove_queues(self) -> None:
        """A router removes them eventually, so the command does not wait for this during an outage."""
        with contextlib.suppress(PlanbusError, TimeoutError):
            async with asyncio.timeout(_CLEANUP_SECONDS if self._bus.connected else 0):
                await self._bus.calls.remove_consumers(self._queues)

    async def _send_to_run(self) -> None:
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
            message = wrap(host, id=name, sender=CLIENT, to=ROUTER, trace_id=name, run_id=command.run_id)
            await self._bus.inbox.send(message)

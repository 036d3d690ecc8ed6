"""Keeps the registry's run triggers of an app in line with the services that are alive."""

import asyncio
import itertools
import logging
from collections.abc import AsyncIterator, Collection, Iterable
from contextlib import AsyncExitStack, asynccontextmanager

import msgspec
from msgspec.structs import replace

from planbus.common.json_values import digest
from planbus.triggers import control, states
from planbus.triggers.checks import label, naming
from planbus_bus.bus import Bus
from planbus_bus.transport.tasks import Tasks
from planbus_schemas.errors import BadInput, PlanbusError
from planbus_schemas.triggers import RunTrigger

log = logging.getLogger("planbus.triggers")

_RECONCILE_SECONDS = 2.0
_QUIET_TRIES = 30
_ROLE = "trigger"


def _identity(trigger: RunTrigger) -> str:
    return digest(msgspec.to_builtins(replace(trigger, owner="")))


async def is_declared_by_live_service(bus: Bus, trigger: RunTrigger) -> bool:
    """Under accounts, only the processes of the declaring user can tell."""
    return await bus.has_live(_ROLE, _identity(trigger))


class TriggerRegistrar:
    """The last service to start sets a trigger. If it stops, a remaining one restores its own.

    A trigger stays when all its services stop. It is withdrawn by a service whose file used to declare it,
    once no live service does.
    """

    def __init__(self, bus: Bus, app: str, triggers: Iterable[RunTrigger], owners: Collection[str]) -> None:
        """`owners` stand for the files of this process, also for those that declare no trigger."""
        self._bus = bus
        self._app = app
        self._own = {each.name: each for each in triggers}
        self._owners = owners

    @asynccontextmanager
    async def running(self) -> AsyncIterator[None]:
        """Entered once every fact and message from then on will fire."""
        bus, tasks = self._bus, Tasks()
        await bus.registry.require_trigger_rights(self._app)
        async with AsyncExitStack() as stack:
            for trigger in self._own.values():
                stack.push_async_callback((await bus.answer_roll_call(_ROLE, _identity(trigger))).close)
            stack.push_async_callback(tasks.cancel)
            await self._declare()
            await self._reconcile()
            await self._warn_of_undeclared()
            tasks.spawn(self._keep_reconciling())
            yield

    async def _declare(self) -> None:
        bus = self._bus
        if not self._own:
            return
        for trigger in self._own.values():
            if bus.may_route and trigger.source.subject:
                with naming(label(trigger.name)):
                    await bus.captures.foreign_stream(trigger.source.subject)
        await bus.registry.refresh()
        earlier = bus.registry.triggers.get(self._app, {})
        await bus.registry.change_triggers(self._app, self._own)
        try:
            await self._wait_until_set_up()
        except BadInput:
            await bus.registry.change_triggers(self._app, {name: earlier.get(name) for name in self._own})
            raise

    async def _wait_until_set_up(self) -> None:
        bus = self._bus
        for tries in itertools.count():
            await (control.reconcile(bus) if bus.may_route else bus.registry.refresh())
            await bus.triggers.refresh()
            # Another service may have started since, and then its declarations are the ones to wait for.
            stored = [
                each for name, each in bus.registry.triggers.get(self._app, {}).items() if name in self._own
            ]
            cells = [(each, bus.triggers.cached(each.key).state) for each in stored]
            if not (waiting := [cell for cell in cells if not states.is_set_up(*cell)]):
                return bus.problems.clear(self)
            for trigger, state in waiting:
                if state and state.problem and state.refused == trigger.source:
                    raise BadInput(f"{label(trigger.name)}: {state.problem}")
            if tries >= _QUIET_TRIES:
                bus.problems.report(self, f"{label(waiting[0][0].name)} is not set up. Waiting for a router.")
            await asyncio.sleep(0.1 if tries < _QUIET_TRIES else 0.5)

    async def _warn_of_undeclared(self) -> None:
        """A file or an app that was renamed leaves its triggers behind, and routers go on firing them."""
        bus = self._bus
        await bus.registry.refresh()
        for key, trigger in bus.registry.all_triggers().items():
            is_near = trigger.app == self._app or (bus.may_route and trigger.owner in self._owners)
            is_own = trigger.app == self._app and trigger.name in self._own
            if is_near and not is_own and not await is_declared_by_live_service(bus, trigger):
                message = "No running service declares the trigger %s, and it still fires. To end that: %s"
                log.warning(message, key, f"planbus triggers remove {key}")

    async def _keep_reconciling(self) -> None:
        while True:
            await asyncio.sleep(_RECONCILE_SECONDS)
            try:
                await self._reconcile()
                self._bus.problems.clear(self)
            except PlanbusError as error:
                self._bus.problems.report(self, f"The triggers may be out of date: {error}")

    async def _reconcile(self) -> None:
        bus = self._bus
        await bus.registry.refresh()
        stored = bus.registry.triggers.get(self._app, {})
        changes: dict[str, RunTrigger | None] = {n: t for n, t in self._own.items() if n not in stored}
        for name, trigger in stored.items():
            own = self._own.get(name)
            differs = _identity(own) != _identity(trigger) if own else trigger.owner in self._owners
            if differs and not await is_declared_by_live_service(bus, trigger):
                changes[name] = own
        if changes:
            await bus.registry.refresh()
            # If they have changed, a service has started meanwhile, which the roll call may have missed.
            if bus.registry.triggers.get(self._app, {}) == stored:
                await bus.registry.change_triggers(self._app, changes)

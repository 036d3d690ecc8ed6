"""Has one router release each queue's held requests.

The router that first holds a request takes the queue, and says so every second. Another takes over when it
falls silent, and of two that have taken it, the one with the higher id stops. That only saves work: two
routers that release at once lose no request and pass no limit.
"""

import asyncio
import contextlib
import logging
import math
import time
from collections.abc import AsyncIterator
from dataclasses import dataclass, field

from planbus.router.background import retried
from planbus.router.releaser import Releaser
from planbus_bus.bus import Bus
from planbus_bus.messaging.presence import Roster
from planbus_bus.stores.held_calls import Signal, SignalKind
from planbus_bus.stores.placement import SILENCE_SECONDS, Workers
from planbus_bus.transport.tasks import Tasks, wait_for_event
from planbus_schemas.errors import PlanbusError
from planbus_schemas.tools import GUEST, STANDING

log = logging.getLogger("planbus.router")

_MAX_SLOTS = 100_000
_TICK_SECONDS = 0.5
_SEARCH_SECONDS, _IDLE_FACTOR = 5.0, 20
# Replies wake a releaser. It also polls, ever more slowly, since a reply can come late or before its ack.
_FIRST_POLL_SECONDS, _POLL_SECONDS, _UNSERVED_POLL_SECONDS = 0.004, 0.25, 2.0
# Between two steps it lets a small part of a call's time pass, so that each step moves several requests.
_GATHER_SHARE, _MAX_GATHER_SECONDS = 0.1, 0.02
_LINGER_SECONDS = _RETRY_SECONDS = 1.0


@dataclass(eq=False)
class _Owned:
    releaser: Releaser
    wake: asyncio.Event = field(default_factory=asyncio.Event)
    task: "asyncio.Task[None] | None" = None


class Scheduler:
    def __init__(self, bus: Bus, roster: Roster, router: str) -> None:
        self._bus, self._roster, self._id = bus, roster, router
        self._placement = bus.calls.placement
        self._owned: dict[str, _Owned] = {}
        # By queue, the other router that has it, and when it last said so.
        self._others: dict[str, tuple[str, float]] = {}
        self._unsent: dict[tuple[str, SignalKind, str], None] = {}
        self._search_at = -math.inf
        self._tasks = Tasks()

    @contextlib.asynccontextmanager
    async def running(self) -> AsyncIterator[None]:
        subscription = await self._bus.calls.held.on_signal(self._on_signal)
        self._placement.workers_of, self._placement.on_held = self._workers_of, self._on_held
        self._bus.on_reconnect.append(self._start_afresh)
        self._tasks.spawn(self._keep_leases())
        self._tasks.spawn(self._search())
        try:
            yield
        finally:
            self._bus.on_reconnect.remove(self._start_afresh)
            self._placement.on_held = lambda _: None
            await subscription.close()
            queues = list(self._owned)
            await self._tasks.cancel()
            for queue in queues:
                await self._bus.calls.held.signal(Signal("leaving", queue, self._id))

    def on_reply(self, queue: str, seconds: float | None) -> None:
        """A request of the queue has been answered, after so many seconds of work."""
        self._placement.note_reply(queue, seconds)
        if owned := self._owned.get(queue):
            owned.wake.set()
        elif other := self._others.get(queue):
            self._signal("reply", queue, other[0])

    def wake_all(self) -> None:
        """For when a worker has come or a pause has ended."""
        for owned in self._owned.values():
            owned.wake.set()

    def _workers_of(self, queue: str) -> Workers:
        alive = self._roster.alive()
        slots = [min(max(agent.slots, 0), _MAX_SLOTS) for agent in alive if queue in agent.serves]
        routers = sum(agent.role in (STANDING, GUEST) for agent in alive)
        return Workers(sum(slots), slots.count(0), max(routers, 1))

    def _on_held(self, queue: str) -> None:
        if queue not in self._owned and (other := self._others.get(queue)):
            self._signal("held", queue, other[0])
        else:
            self._take(queue)

    def _take(self, queue: str) -> None:
        self._others.pop(queue, None)
        if (owned := self._owned.get(queue)) is None:
            owned = self._owned[queue] = _Owned(Releaser(self._bus, queue))
            owned.task = asyncio.create_task(self._release(queue, owned))
            self._tasks.spawn(owned.task)
        owned.releaser.behind = True
        owned.wake.set()

    def _give_up(self, queue: str) -> None:
        if (owned := self._owned.pop(queue, None)) and owned.task:
            owned.task.cancel()

    def _start_afresh(self) -> None:
        """Signals were lost, and the server may have come back with an empty store."""
        self._search_at = -math.inf
        for queue in list(self._owned):
            self._give_up(queue)
            self._take(queue)

    def _on_signal(self, signal: Signal) -> None:
        kind, queue, router = signal.kind, signal.queue, signal.router
        if router == self._id:
            if kind == "held":
                self._take(queue)
            elif kind == "reply" and (owned := self._owned.get(queue)):
                owned.wake.set()
        elif kind == "leaving":
            self._take(queue)
        elif kind == "empty":
            self._others.pop(queue, None)
        elif kind in ("contended", "open") and not (queue in self._owned and self._id < router):
            if queue in self._owned:
                self._give_up(queue)
                self._signal("held", queue, router)
            self._others[queue] = router, time.monotonic()
            self._placement.note_contention(queue, kind == "contended")

    def _signal(self, kind: SignalKind, queue: str, router: str) -> None:
        """Equal signals of one moment are sent once, in the place of the last."""
        if not self._unsent:
            self._tasks.spawn(self._send_signals())
        self._unsent.pop((queue, kind, router), None)
        self._unsent[queue, kind, router] = None

    async def _send_signals(self) -> None:
        signals, self._unsent = self._unsent, {}
        for queue, kind, router in signals:
            await self._bus.calls.held.signal(Signal(kind, queue, router))

    def _announce(self, queue: str, contended: bool) -> None:
        self._placement.note_contention(queue, contended)
        self._signal("contended" if contended else "open", queue, self._id)

    async def _keep_leases(self) -> None:
        while True:
            await asyncio.sleep(_TICK_SECONDS)
            for queue, owned in self._owned.items():
                self._announce(queue, owned.releaser.contended)
            for queue, (_, heard_at) in list(self._others.items()):
                if time.monotonic() > heard_at + SILENCE_SECONDS:
                    self._take(queue)

    async def _search(self) -> None:
        """Finds the requests that were held by a restore, or whose signal was lost."""
        while True:
            if (began := time.monotonic()) >= self._search_at:
                self._search_at = math.inf
                with retried(log, "The search for held calls"):
                    for queue in await self._bus.calls.held.queues():
                        self._on_held(queue)
                pause = max(_SEARCH_SECONDS, min(_IDLE_FACTOR * (time.monotonic() - began), 60))
                self._search_at = min(self._search_at, time.monotonic() + pause)
            await asyncio.sleep(_TICK_SECONDS)

    async def _release(self, queue: str, owned: _Owned) -> None:
        while self._owned.get(queue) is owned:
            try:
                await self._release_all(queue, owned)
                await owned.releaser.close()
                if owned.releaser.empty and self._owned.get(queue) is owned:
                    del self._owned[queue]
                    return self._signal("empty", queue, self._id)
            except Exception as error:
                text = "Releasing the held calls of %r failed and will be retried: %s"
                log.warning(text, queue, error, exc_info=not isinstance(error, PlanbusError))
                await asyncio.sleep(_RETRY_SECONDS)
            owned.releaser = Releaser(self._bus, queue)

    async def _release_all(self, queue: str, owned: _Owned) -> None:
        releaser, poll, busy_at = owned.releaser, _FIRST_POLL_SECONDS, time.monotonic()
        while not (releaser.may_close and time.monotonic() > busy_at + _LINGER_SECONDS):
            if owned.wake.is_set():
                poll = _FIRST_POLL_SECONDS
            owned.wake.clear()
            was = None if releaser.behind else releaser.contended
            if not releaser.empty:
                busy_at = time.monotonic()
            more = await releaser.step()
            if releaser.contended != was:
                self._announce(queue, releaser.contended)
            load = self._placement.load(queue)
            is_served = (load.workers.slots or load.workers.silent) and not self._bus.registry.pause_of(queue)
            poll = min(2 * poll, _POLL_SECONDS if is_served else _UNSERVED_POLL_SECONDS)
            poll = _FIRST_POLL_SECONDS if more else poll
            wait = max(min(poll, releaser.next_start - time.time()), 0.001)
            if releaser.contended:
                await asyncio.sleep(min(load.seconds * _GATHER_SHARE, _MAX_GATHER_SECONDS, wait))
            if not (more and releaser.contended):
                await wait_for_event(owned.wake, wait)

"""Puts a request in its pool's live queue while that is short, and otherwise holds it for its turn.

A router counts what it has sent and has had no reply to, and asks the server only when that count fills the
queue. So a request that need not wait costs no further message or round trip.
"""

import asyncio
import math
import time
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from planbus_bus.stores.component import Component, Context
from planbus_bus.stores.held_calls import POOL_KEY, Depth, HeldCalls, Limit, short_digest
from planbus_bus.transport.jetstream import Outgoing
from planbus_schemas.budgets import Quota

# A live queue has less than one round of waiting calls. Holding would cost a quick tool much of its
# throughput, so more of its calls wait there: four rounds at 20 ms, and sixteen at 10 ms.
_WAITING_ROUNDS, _QUICK_SECONDS, _MAX_WAITING = 0.75, 0.04, 1000
_SMOOTHING = 0.1
#: How long a signal from a queue's scheduler stays valid.
SILENCE_SECONDS = 3.0
_WORKERS_SECONDS = 0.5
_MAX_QUEUES = 20_000
# About what a held request's subject, headers and framing take.
_OVERHEAD_BYTES = 512


class Request(NamedTuple):
    #: As it would be in the live queue.
    message: Outgoing
    queue: str
    tenant: str
    run_id: str
    quotas: Sequence[Quota] = ()
    #: The pool's own limits.
    concurrency: int | None = None
    rate: float | None = None
    paused: bool = False


class Workers(NamedTuple):
    """What the heartbeats say of a queue."""

    slots: int = 0
    #: How many serve it and do not say how many slots they have.
    silent: int = 0
    routers: int = 1


@dataclass(slots=True)
class Load:
    """What one router knows of one live queue."""

    workers: Workers = field(default_factory=Workers)
    workers_at: float = -math.inf
    #: How many were running when it was last measured.
    running: int = 0
    #: A moving average of its calls' times. It starts high, so a few quick calls do not make a quick tool.
    seconds: float = 1.0
    #: This router's part of the queue, and how much of that is not stored yet.
    sent: float = 0
    storing: int = 0
    #: How many it has stored there in all.
    stored: int = 0
    contended_until: float = -math.inf
    measured_at: float = -math.inf
    measuring: asyncio.Lock = field(default_factory=asyncio.Lock)

    @property
    def contended(self) -> bool:
        """Whether held requests wait for a place in the live queue, which no new request may take first."""
        return time.monotonic() < self.contended_until

    def slots(self, concurrency: float) -> int:
        known = max(self.workers.slots + self.workers.silent, self.running if self.workers.silent else 1)
        return int(min(known, concurrency))

    def most_waiting(self, concurrency: float) -> int:
        rounds = max(_WAITING_ROUNDS, (_QUICK_SECONDS / max(self.seconds, 0.004)) ** 2)
        return min(math.ceil(self.slots(concurrency) * rounds), max(_MAX_WAITING, self.slots(concurrency)))

    def share(self, request: Request) -> int:
        """How much of the live queue this router may fill."""
        concurrency = request.concurrency or math.inf
        # A pool's rate makes its calls wait however many slots are free.
        size = min(self.slots(concurrency) + self.most_waiting(concurrency), request.rate or math.inf)
        return math.ceil(size / self.workers.routers)


class Placement(Component):
    def __init__(self, context: Context, held: HeldCalls) -> None:
        super().__init__(context)
        self._held = held
        self._loads: dict[str, Load] = {}
        #: A router sets these two.
        self.workers_of: Callable[[str], Workers] = lambda _: Workers()
        self.on_held: Callable[[str], None] = lambda _: None

    def load(self, queue: str) -> Load:
        if (load := self._loads.get(queue)) is None:
            if len(self._loads) >= _MAX_QUEUES:
                self._loads.clear()
            load = self._loads[queue] = Load()
        now = time.monotonic()
        if now > load.workers_at + _WORKERS_SECONDS or not (load.workers.slots or load.workers.silent):
            load.workers, load.workers_at = self.workers_of(queue), now
        return load

    async def measure(self, queue: str) -> Depth:
        """What this router sent while the server was asked counts as waiting, as the reply may lack it."""
        load = self.load(queue)
        before = load.stored
        depth = await self._held.live_depth(queue)
        unseen = load.stored - before + load.storing
        load.running, load.sent = (
            depth.running,
            (depth.waiting + depth.running) / load.workers.routers + unseen,
        )
        return depth._replace(waiting=depth.waiting + unseen)

    def note_reply(self, queue: str, seconds: float | None) -> None:
        if load := self._loads.get(queue):
            load.sent = max(load.sent - 1, 0)
            if seconds is not None:
                load.seconds += (max(seconds, 0) - load.seconds) * _SMOOTHING

    def note_contention(self, queue: str, contended: bool) -> None:
        self.load(queue).contended_until = time.monotonic() + SILENCE_SECONDS if contended else -math.inf

    def contended(self, queue: str) -> bool:
        return (load := self._loads.get(queue)) is not None and load.contended

    async def store(self, requests: Sequence[Request], others: Sequence[Outgoing] = ()) -> None:
        """Stores the requests and the `others` in one batch, which is not atomic."""
        messages: list[Outgoing] = []
        storing: list[Load] = []
        held: dict[str, None] = {}
        began, left = time.monotonic(), Counter(request.queue for request in requests)
        try:
            for request in requests:
                load = self.load(request.queue)
                if await self._must_wait(request, load, left[request.queue], began) and await self._fits(
                    request
                ):
                    messages.append(self._held_message(request))
                    held[request.queue] = None
                else:
                    messages.append(request.message)
                    storing.append(load)
                    load.sent, load.storing = load.sent + 1, load.storing + 1
                left[request.queue] -= 1
            await self._js.store_all([*messages, *others])
        finally:
            for load in storing:
                load.storing, load.stored = load.storing - 1, load.stored + 1
        for queue in held:
            self.on_held(queue)

    async def _must_wait(self, request: Request, load: Load, wanted: int, began: float) -> bool:
        if request.quotas or request.paused:
            return True
        if "#" in request.queue:
            # A command's private queue serves one run or thread.
            return False
        if not load.contended and load.sent + wanted > load.share(request) and load.measured_at < began:
            async with load.measuring:
                if not load.contended and load.sent + wanted > load.share(request):
                    await self.measure(request.queue)
                    load.measured_at = time.monotonic()
        if not load.contended and load.sent >= load.share(request):
            self.note_contention(request.queue, True)
        return load.contended

    async def _fits(self, request: Request) -> bool:
        """In a stream that is nearly full, progress comes before fairness, but not before a quota."""
        while not await self._held.reserve(len(request.message.data) + _OVERHEAD_BYTES):
            if not request.quotas:
                return False
            if not await self._held.exists():
                break
            await asyncio.sleep(_WORKERS_SECONDS)
        return True

    def _held_message(self, request: Request) -> Outgoing:
        limits = [Limit(short_digest(q.per, q.value), q.concurrency, q.rate) for q in request.quotas]
        limits += [Limit(POOL_KEY, rate=request.rate)] if request.rate else []
        return self._held.message(request.message, request.queue, request.tenant, request.run_id, limits)

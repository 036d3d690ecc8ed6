"""Whether a delivered call may start now: its rate, its claim, and its deadline."""

import asyncio
import random
import time
from collections import OrderedDict
from enum import Enum
from typing import NamedTuple

from planbus.executor.invocation import failed
from planbus_bus.bus import Bus
from planbus_bus.messaging.direct_calls import SENT_DIRECTLY_HEADER
from planbus_bus.stores.claims import Claim
from planbus_bus.transport.consumer import Delivery
from planbus_schemas.codes import Code
from planbus_schemas.messages import Call, Failed
from planbus_schemas.tools import ToolSpec

#: A read that waited or ran for longer than this deals with claims, like any other call.
FRESH_SECONDS = 0.25
_REMEMBERED = 20_000
_BOOKING_SECONDS = 2.0


class ClaimResult(Enum):
    CLAIMED = "claimed"
    UNCLAIMED = "a fresh read, which needs no claim"
    DROP = "withdrawn, finished, or a copy of a message that is still queued"
    LEAVE = "another delivery of this very message is at work"


class Later(NamedTuple):
    """Hand the call back, to be delivered again."""

    seconds: float


def is_idempotent_read(what: Call | ToolSpec) -> bool:
    return what.effect == "read" and what.idempotent


class Admission:
    def __init__(self, bus: Bus, holder: str, *, private: bool = False) -> None:
        self._private = private
        self._bus = bus
        self._claims = bus.claims
        self.holder = holder
        #: The calls that this executor is dealing with, and the sequence of the message of each.
        self.in_hand: dict[str, int] = {}
        #: The latest calls whose results it has stored. Their acknowledgements may yet be lost.
        self.done: OrderedDict[str, None] = OrderedDict()
        # For each call that is not to start, whether it is also to stop.
        self._unwanted: OrderedDict[str, bool] = OrderedDict()
        self.listening_since = time.time()
        self.draining = False

    def unwant(self, call: str, *, running: bool) -> None:
        self._unwanted[call] = running
        if len(self._unwanted) > _REMEMBERED:
            self._unwanted.popitem(last=False)

    def finish(self, call: str) -> None:
        self.done[call] = None
        if len(self.done) > _REMEMBERED:
            self.done.popitem(last=False)

    def must_stop(self, call: str) -> bool:
        return self._unwanted.get(call, False)

    def fresh(self, call: Call) -> bool:
        return call.sent_at > max(time.time() - FRESH_SECONDS, self.listening_since)

    async def claim(self, delivery: Delivery, pool: str, run_id: str, call: Call) -> Claim | None:
        deliveries, seq = delivery.counts()
        return await self._claims.start(pool, run_id, call.id, seq, deliveries, self.holder)

    async def admit(
        self, delivery: Delivery, pool: str, run_id: str, call: Call
    ) -> ClaimResult | Later | Failed:
        if self._bus.js.paused:
            return Later(1)
        # A withdrawn call must not use up a turn.
        rated = call.rate is not None and await self._claims.find(pool, run_id, call.id) is None
        if rated and call.rate and (later := await self._wait_for_turn(pool, call.rate)):
            return later
        unwanted = call.id in self._unwanted
        verdict = ClaimResult.CLAIMED
        if is_idempotent_read(call) and delivery.counts()[0] == 1 and not unwanted:
            fresh = self.fresh(call) and SENT_DIRECTLY_HEADER not in delivery.headers
            if not fresh and (found := await self._claims.find(pool, run_id, call.id)):
                # An offer's claim names no message. Either way, only this one would show its holder's death.
                found.seq = found.seq or delivery.counts()[1]
                return await self._yield_to(found, delivery, call)
            verdict = ClaimResult.UNCLAIMED
        elif unwanted and await self._claims.withdraw(pool, run_id, call.id):
            # The router is about to claim it for the same end, so it does not matter whose claim stands.
            return ClaimResult.DROP
        elif rival := await self.claim(delivery, pool, run_id, call):
            return await self._yield_to(rival, delivery, call)
        # After the claim, so that a call cannot start once its claim might have been cleared away.
        if time.time() > call.not_after:
            message = "the call waited in its queue for longer than the policy's queue_seconds. Add executors"
            if self._bus.connection.clock.skewed:
                message = "the call looks expired to its executor, whose clock is off. See that one's log"
            return failed(call, Code.UNAVAILABLE, message, "no", after=0)
        return verdict

    async def _yield_to(self, rival: Claim, delivery: Delivery, call: Call) -> ClaimResult | Later | Failed:
        deliveries, seq = delivery.counts()
        if self._private:
            # The call may have been claimed from the services' queue, where nobody would notice its loss now.
            rival.seq = seq
        if rival.state == "withdrawn" or rival.seq != seq or call.id in self.done:
            return ClaimResult.DROP
        if rival.delivery > deliveries:
            return ClaimResult.LEAVE
        fate = (
            "gone" if rival.holder == self.holder else await self._bus.claim_probe.ask(rival.holder, call.id)
        )
        if fate == "done":
            return ClaimResult.DROP
        if fate == "held":
            return ClaimResult.LEAVE
        if fate == "too soon":
            return Later(1)
        if fate == "silent":
            return failed(call, Code.LOST, "the executor that has the call has stopped answering", "running")
        return failed(call, Code.LOST, "the executor that had the call died or lost its connection", "maybe")

    async def _wait_for_turn(self, pool: str, rate: float) -> Later | None:
        """The whole pool books its starts, 1/rate seconds apart, in one cell for each rate.

        Only a little way ahead, or waiting calls would hold every slot, and a cancel would waste their turns.
        """
        cell = "rate", pool, repr(rate)
        while True:
            version, last = await self._claims.get(*cell)
            turn = max(now := time.time(), (last or 0.0) + 1 / rate)
            if turn - now > _BOOKING_SECONDS:
                # The pause keeps a long backlog from going round and round at full speed.
                await asyncio.sleep(0.1)
                return Later(turn - now - _BOOKING_SECONDS * random.uniform(0.25, 1))
            if await self._claims.swap(*cell, value=turn, version=version):
                await asyncio.sleep(turn - time.time())
                return Later(0) if self.draining else None

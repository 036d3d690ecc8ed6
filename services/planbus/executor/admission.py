"""Decides whether a delivered call may start now, by its rate, its claim and its deadline."""

import time
from collections import OrderedDict
from enum import Enum
from typing import NamedTuple

from planbus.executor.invocation import failed
from planbus.policy.rates import wait_for_rate
from planbus_bus.bus import Bus
from planbus_bus.messaging.claim_probe import lost
from planbus_bus.transport.consumer import Delivery
from planbus_schemas.codes import Code
from planbus_schemas.messages import Call, Failed
from planbus_schemas.stored import Claim
from planbus_schemas.tools import is_idempotent_read

#: An idempotent read needs no claim until it has waited or run for this long.
FRESH_SECONDS = 0.25
_MAX_REMEMBERED = 20_000


class ClaimResult(Enum):
    CLAIMED = "claimed"
    UNCLAIMED = "a fresh read, which needs no claim"
    DROP = "withdrawn, finished, or a copy of a message that is still queued"
    LEAVE = "another delivery of this very message is being handled"


class Requeue(NamedTuple):
    """The call goes back to its queue, to be delivered again after this delay."""

    seconds: float


Decision = ClaimResult | Requeue | Failed


class Admission:
    def __init__(self, bus: Bus, holder: str, *, private: bool = False) -> None:
        self._private = private
        self._bus = bus
        self._claims = bus.claims
        self.holder = holder
        #: The calls that this executor is handling, each with the stream sequence of its message.
        self.active: dict[str, int] = {}
        #: The latest calls whose results it has stored. Their acknowledgements may yet be lost.
        self.done: OrderedDict[str, None] = OrderedDict()
        # The calls that must not start, each with whether it must also stop if it is running.
        self._withdrawn: OrderedDict[str, bool] = OrderedDict()
        self.listening_since = time.time()
        self.draining = False

    def mark_withdrawn(self, call: str, *, running: bool) -> None:
        self._withdrawn[call] = running
        if len(self._withdrawn) > _MAX_REMEMBERED:
            self._withdrawn.popitem(last=False)

    def finish(self, call: str) -> None:
        self.done[call] = None
        if len(self.done) > _MAX_REMEMBERED:
            self.done.popitem(last=False)

    def must_stop(self, call: str) -> bool:
        return self._withdrawn.get(call, False)

    def fresh(self, call: Call) -> bool:
        return call.sent_at > max(time.time() - FRESH_SECONDS, self.listening_since)

    def may_start_directly(self, call: Call) -> bool:
        is_late = not self.fresh(call) or time.time() > call.not_after
        return not (is_late or self._bus.paused or call.id in self._withdrawn)

    async def claim(self, delivery: Delivery, pool: str, run_id: str, call: Call) -> Claim | None:
        deliveries, seq = delivery.num_delivered, delivery.seq
        return await self._claims.start(pool, run_id, call.id, seq, deliveries, self.holder)

    async def admit(self, delivery: Delivery, pool: str, run_id: str, call: Call) -> Decision:
        if self._bus.paused:
            return Requeue(1)
        # A withdrawn call must not use up one of the starts that the rate allows.
        rated = call.rate is not None and await self._claims.find(pool, run_id, call.id) is None
        if rated and call.rate and (later := await self._wait_for_rate(pool, call.rate)):
            return later
        withdrawn = call.id in self._withdrawn
        decision = ClaimResult.CLAIMED
        if is_idempotent_read(call) and delivery.num_delivered == 1 and not withdrawn:
            if not self.fresh(call) and (found := await self._claims.find(pool, run_id, call.id)):
                return await self._resolve_conflict(found, delivery, call)
            decision = ClaimResult.UNCLAIMED
        elif withdrawn and await self._claims.withdraw(pool, run_id, call.id):
            # The router is about to withdraw it too, so it does not matter which claim wins.
            return ClaimResult.DROP
        elif other := await self.claim(delivery, pool, run_id, call):
            return await self._resolve_conflict(other, delivery, call)
        # Checked after the claim, so that no call starts once its claim may have been purged.
        if time.time() > call.not_after:
            message = "the call waited in its queue for longer than the policy's queue_seconds. Add executors"
            if self._bus.clock_skewed:
                message = (
                    "the call looks expired to its executor, whose clock is off. See that executor's log"
                )
            return failed(call, Code.UNAVAILABLE, message, "no", after=0)
        return decision

    async def _resolve_conflict(self, other: Claim, delivery: Delivery, call: Call) -> Decision:
        deliveries, seq = delivery.num_delivered, delivery.seq
        if self._private:
            # It may have been claimed from the services' queue, where no process would now notice its loss.
            other.seq = seq
        if other.state == "withdrawn" or other.seq != seq or call.id in self.done:
            return ClaimResult.DROP
        if other.delivery > deliveries:
            return ClaimResult.LEAVE
        status = (
            "gone" if other.holder == self.holder else await self._bus.claim_probe.ask(other.holder, call.id)
        )
        if status == "done":
            return ClaimResult.DROP
        if status == "held":
            return ClaimResult.LEAVE
        if status == "too soon":
            return Requeue(1)
        return lost(call.id, silent=status == "silent")

    async def _wait_for_rate(self, pool: str, rate: float) -> Requeue | None:
        if (later := await wait_for_rate(self._claims, pool, rate)) is not None:
            return Requeue(later)
        return Requeue(0) if self.draining else None

"""This executor's share of one tool's pool. It stores each result, and only then acknowledges the call."""

import asyncio
import logging
import math
import time
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from planbus.app.context import CallScope
from planbus.app.registration import Registrar
from planbus.app.tool import Tool
from planbus.common.threads import Runner
from planbus.executor.admission import FRESH_SECONDS, Admission, ClaimResult, Later
from planbus.executor.backend import BusBackend
from planbus.executor.fast_path import Slots
from planbus.executor.invocation import Invocation, failed, refusal
from planbus.executor.isolation import ProcessJob
from planbus.executor.jobs import Job, LoopJob, ThreadJob
from planbus.policy.grant import Grant, grants_on
from planbus.policy.key_acl import KeyAcl
from planbus.telemetry.spans import REQUEST_SPAN, tool_span
from planbus.world.keys import DisputeRule
from planbus_bus.bus import Bus
from planbus_bus.messaging.direct_calls import DirectDelivery, DirectReceiver
from planbus_bus.transport.consumer import Delivery
from planbus_bus.transport.deadlines import Deadlines
from planbus_bus.transport.tasks import Tasks
from planbus_schemas.codes import Code
from planbus_schemas.errors import BadInput
from planbus_schemas.messages import Call, CallResult, Envelope, Failed
from planbus_schemas.outcomes import Work
from planbus_schemas.tools import ToolSpec

log = logging.getLogger("planbus.executor")

# Time for a call that was told to stop to do so, and to say what had happened.
_STOPPING_SECONDS = 0.25
_SPARE_THREADS = 32
# After so many reads in a row that had not queued and took no longer than this, routers make offers.
_STREAK, _QUICK_SECONDS = 8, 0.02
# A router waits for all the offers of a record, so one that runs for longer is let go of.
_OFFER_SECONDS = 0.05


@dataclass
class ExecutorContext:
    """What all of an executor's tools have in common."""

    bus: Bus
    runner: Runner
    gate: Admission
    grant: Grant | None
    deps: Any
    functions: Mapping[str, DisputeRule]
    definitions: Registrar
    running: dict[str, tuple[Job, Call]] = field(default_factory=dict)
    # Calls that timed out and could not be stopped.
    strays: Tasks = field(default_factory=Tasks)


class Pool:
    def __init__(self, shared: ExecutorContext, takers: DirectReceiver, tool: Tool, slots: int) -> None:
        self._takers = takers
        self._shared = shared
        self._bus = shared.bus
        self.tool = tool
        self._size = slots
        self._strays = 0
        self._in_hand = shared.gate.in_hand
        self.tasks = Tasks()
        self._slots = Slots(slots, self.tasks, self._serve)
        self._queue_name = shared.definitions.queue(tool.spec.pool)
        self.queue = shared.bus.calls.queue(self._queue_name, slots, self._slots.take)
        self._offers = False
        self._alarms = Deadlines(_wake)
        # The offers that have turned out slow, and the latest calls in a row that were quick.
        self._kept = self._streak = 0

    async def start(self) -> None:
        await self.queue.start()
        self._offers = is_idempotent_read(self.tool.spec) and self._takers.add(
            self._queue_name, self._slots.take
        )

    async def pause(self) -> None:
        """Take no more."""
        if self._offers:
            self._offers = False
            self._takers.remove(self._queue_name)
        await self.queue.pause()
        self._slots.hand_back(math.inf)

    async def close(self) -> None:
        await self.pause()
        await self.tasks.cancel()
        await self.queue.close()

    async def _serve(self, delivery: Delivery) -> None:
        pool = self.tool.spec.pool
        request = await self._bus.receive(delivery, self._bus.calls.open(delivery, pool, Call))
        if request is None:
            return
        call = request.payload
        assert isinstance(call, Call)
        if isinstance(delivery, DirectDelivery) and not (
            self._offers
            and is_idempotent_read(call)
            and is_idempotent_read(self.tool.spec)
            and self._shared.gate.fresh(call)
        ):
            return await delivery.nak()
        seq = delivery.counts()[1]
        if call.id in self._in_hand:
            # A lease can lapse during an outage. We know that the call is not lost: we have it.
            return await (delivery.release() if self._in_hand[call.id] == seq else delivery.nak(1))
        self._in_hand[call.id] = seq
        try:
            await self._attend(delivery, request, call)
        finally:
            del self._in_hand[call.id]

    async def _attend(self, delivery: Delivery, request: Envelope, call: Call) -> None:
        verdict = await self._shared.gate.admit(delivery, request.to, request.run_id or "", call)
        if verdict is ClaimResult.LEAVE:
            return await delivery.release()
        if isinstance(verdict, Later):
            return await delivery.nak(verdict.seconds)
        if isinstance(verdict, Failed):
            # Under an id of its own, or it would shut out the true result as a duplicate.
            await self._report(request, verdict, verdict.failure.code)
        elif verdict is not ClaimResult.DROP:
            with tool_span(request, call, self.tool.spec.args, delivery.headers):
                if refused := self._refusal(call):
                    await self._report(request, refused, "result")
                else:
                    await self._run(delivery, request, call, claimed=verdict is ClaimResult.CLAIMED)
            if not (isinstance(delivery, DirectDelivery) and delivery.answered):
                self._shared.gate.finish(call.id)
        await delivery.ack()

    def _refusal(self, call: Call) -> Failed | None:
        try:
            grants: list[Grant | None] = [*grants_on(call, self._shared.grant)]
        except BadInput as error:
            return failed(call, Code.NOT_GRANTED, str(error), "no")
        for grant in grants or [None]:
            if refused := refusal(self.tool, call, grant):
                return refused
        return None

    async def _run(self, delivery: Delivery, request: Envelope, call: Call, *, claimed: bool) -> None:
        shared, timeout = self._shared, self.tool.timeout
        host = BusBackend(
            self._bus,
            request,
            call,
            KeyAcl.of([grant.keys for grant in grants_on(call, shared.grant)]),
            shared.functions,
        )
        scope = CallScope(host, call.idempotency_key, call.principal, shared.deps, call.answers)
        invocation = Invocation(self.tool, call, scope)
        job: Job
        began = time.time()
        if self.tool.isolated:
            job = ProcessJob(invocation, shared.runner)
        else:
            job = (LoopJob if invocation.function.is_async else ThreadJob)(invocation, shared.runner)
        shared.running[call.id] = job, call
        offer, kept = delivery if isinstance(delivery, DirectDelivery) else None, False
        brief = _OFFER_SECONDS if offer else FRESH_SECONDS
        prompt = not claimed and shared.gate.fresh(call)
        try:
            if shared.gate.must_stop(call.id):
                interrupt(job, call)
            if not claimed and timeout > brief:
                timeout -= brief
                if not await self._ends_soon(job, brief):
                    self._streak = 0
                    # A slow read claims after all, so that a cancel or a redelivery learns that it began.
                    await shared.gate.claim(delivery, request.to, request.run_id or "", call)
                    if offer:
                        kept = True
                        self._resize(kept=1)
                        await offer.request_queued_copy()
            if await _ends(job, timeout):
                self._streak = self._streak + 1 if prompt and time.time() - began < _QUICK_SECONDS else 0
                await self._report(request, job.result.result(), "result", began, offer)
            else:
                await self._time_out(request, job, invocation, began)
        except asyncio.CancelledError:
            job.stop(force=True)
            raise
        finally:
            shared.running.pop(call.id, None)
            if kept:
                self._resize(kept=-1)
                self.tasks.spawn(self.queue.top_up())

    async def _ends_soon(self, job: Job, seconds: float) -> bool:
        """`_ends` for the wait that most calls end in, at a fraction of its cost."""
        waiter: asyncio.Future[None] = job.result.get_loop().create_future()
        job.result.add_done_callback(lambda _: _wake(waiter))
        self._alarms.set(waiter, seconds)
        await waiter
        self._alarms.clear(waiter)
        return job.result.done()

    async def _time_out(self, request: Envelope, job: Job, invocation: Invocation, began: float) -> None:
        call = invocation.call
        message = f"no result in the tool's timeout of {self.tool.timeout:g} s"
        if job.stop(force=True):
            report = failed(call, Code.TIMEOUT, f"{message}: the call could not even begin", "no")
        elif await _ends(job, _STOPPING_SECONDS):
            report = failed(call, Code.TIMEOUT, message, "maybe")
        else:
            report = failed(call, Code.TIMEOUT, f"{message}, and the call is still running", "running")
        if job.result.done() and isinstance(last := job.result.result(), Failed):
            # However it put it, it failed because it was told to stop.
            report.cost = last.cost
            report.took_effect = "no" if last.took_effect == "no" else "maybe"
        elif job.result.done() and not is_idempotent_read(call):
            return await self._report(request, job.result.result(), "result", began)
        await self._report(request, report if report.cost else invocation.with_cost(report), "timeout", began)
        if report.took_effect == "running":
            self._shared.strays.spawn(self._follow(request, job, call))

    async def _follow(self, request: Envelope, job: Job, call: Call) -> None:
        """A stray gives its slot up, so that retries can run, until there are too many threads."""
        self._resize(strays=1)
        try:
            result = await job.result
        finally:
            self._resize(strays=-1)
        if not is_idempotent_read(call):
            await self._report(request, result, "result")

    def _resize(self, *, strays: int = 0, kept: int = 0) -> None:
        self._strays += strays
        self._kept += kept
        self._slots.size = max(0, min(self._size, self._size + _SPARE_THREADS - self._strays))
        self.queue.slots = max(0, self._slots.size - self._kept)
        if strays and not self._slots.size:
            log.warning(
                "Tool %r has %d calls that never returned, and takes no more.", self.tool.name, self._strays
            )

    async def _report(
        self,
        request: Envelope,
        result: CallResult,
        kind: str,
        began: float = 0,
        offer: DirectDelivery | None = None,
    ) -> None:
        span, seconds = REQUEST_SPAN.get(), time.time() - began if began else 0
        if began:
            traced = bool(span and span.recorded)
            result.work = Work(self._shared.gate.holder, _to_micros(began), _to_micros(seconds), traced)
        if span:
            log.info("Called %s in %.3f s: %s.", self.tool.name, seconds, span.record_outcome(result))
        reply = request.reply(result, kind)
        headers = self._takers.quick_headers if self._offers and self._streak >= _STREAK else None
        if not (offer and await offer.answer(reply, headers)):
            await self._bus.inbox.send(reply, None, headers)


def is_idempotent_read(what: Call | ToolSpec) -> bool:
    return what.effect == "read" and what.idempotent


def interrupt(job: Job, call: Call) -> None:
    # A call with a side effect is only told, so that it can end with a known outcome.
    job.stop(force=is_idempotent_read(call))


async def _ends(job: Job, seconds: float) -> bool:
    if not job.result.done():
        await asyncio.wait([job.result], timeout=seconds)
    return job.result.done()


def _to_micros(seconds: float) -> float:
    # `round(seconds, 6)` goes by way of decimal text.
    return round(seconds * 1e6) / 1e6


def _wake(waiter: asyncio.Future[None]) -> None:
    if not waiter.done():
        waiter.set_result(None)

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
from planbus.executor import fast_path  # SHIM
from planbus.executor.admission import FRESH_SECONDS, Admission, ClaimResult, Later, is_idempotent_read
from planbus.executor.backend import BusBackend
from planbus.executor.fast_path import FastPath, Slots
from planbus.executor.invocation import Invocation, failed, refusal
from planbus.executor.isolation import ProcessJob
from planbus.executor.jobs import Job, LoopJob, ThreadJob
from planbus.policy.grant import Grant, grants_on
from planbus.policy.key_acl import KeyAcl
from planbus.telemetry.spans import REQUEST_SPAN, tool_span
from planbus.world.keys import DisputeRule
from planbus_bus.bus import Bus
from planbus_bus.messaging.direct_calls import DirectReceiver
from planbus_bus.transport.consumer import Delivery
from planbus_bus.transport.deadlines import Deadlines
from planbus_bus.transport.tasks import Tasks
from planbus_schemas.codes import Code
from planbus_schemas.errors import BadInput
from planbus_schemas.messages import Call, CallResult, Envelope, Failed
from planbus_schemas.outcomes import Work

log = logging.getLogger("planbus.executor")

# Time for a call that was told to stop to do so, and to say what had happened.
_STOPPING_SECONDS = 0.25
_SPARE_THREADS = 32
_QUICK_SECONDS, _OFFER_SECONDS = 0.02, 0.05  # SHIM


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
        self._shared = shared
        self._bus = shared.bus
        self.tool = tool
        self._size = slots
        self._strays = 0
        self._in_hand = shared.gate.in_hand
        self.tasks = Tasks()
        name, shared_slots = shared.definitions.queue(tool.spec.pool), Slots(slots, self.tasks, self._serve)
        self.queue = shared.bus.calls.queue(name, slots, shared_slots.take)
        self._fast_path = FastPath(takers, name, self.queue, shared_slots, self.tasks)
        self._deadlines = Deadlines(_wake)

    async def start(self) -> None:
        await self.queue.start()
        self._fast_path.open(self.tool.spec)

    async def pause(self) -> None:
        """Take no more calls."""
        self._fast_path.close()
        await self.queue.pause()
        self._fast_path.slots.hand_back(math.inf)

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
        if self._fast_path.declines(delivery, call, self.tool.spec, self._shared.gate):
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
            if not self._fast_path.has_answered(delivery):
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
        fast_path._QUICK_SECONDS, fast_path._CLAIM_AFTER_SECONDS = _QUICK_SECONDS, _OFFER_SECONDS  # SHIM
        brief = self._fast_path.claim_after(delivery) or FRESH_SECONDS
        prompt = not claimed and shared.gate.fresh(call)
        try:
            if shared.gate.must_stop(call.id):
                interrupt(job, call)
            if not claimed and timeout > brief:
                timeout -= brief
                if not await self._ends_soon(job, brief):
                    self._fast_path.record_duration(math.inf)
                    # A slow read claims after all, so that a cancel or a redelivery learns that it began.
                    await shared.gate.claim(delivery, request.to, request.run_id or "", call)
                    await self._fast_path.hand_over(delivery)
            if await _ends(job, timeout):
                self._fast_path.record_duration(time.time() - began if prompt else math.inf)
                await self._report(request, job.result.result(), "result", began, delivery)
            else:
                await self._time_out(request, job, invocation, began)
        except asyncio.CancelledError:
            job.stop(force=True)
            raise
        finally:
            shared.running.pop(call.id, None)
            self._fast_path.end(delivery)

    async def _ends_soon(self, job: Job, seconds: float) -> bool:
        """`_ends` for the wait that most calls end in, at a fraction of its cost."""
        waiter: asyncio.Future[None] = job.result.get_loop().create_future()
        job.result.add_done_callback(lambda _: _wake(waiter))
        self._deadlines.set(waiter, seconds)
        await waiter
        self._deadlines.clear(waiter)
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
        self._count_abandoned(1)
        try:
            result = await job.result
        finally:
            self._count_abandoned(-1)
        if not is_idempotent_read(call):
            await self._report(request, result, "result")

    def _count_abandoned(self, change: int) -> None:
        self._strays += change
        size = max(0, min(self._size, self._size + _SPARE_THREADS - self._strays))
        self._fast_path.resize(size)
        if not size:
            log.warning(
                "Tool %r has %d calls that never returned, and takes no more.", self.tool.name, self._strays
            )

    async def _report(
        self,
        request: Envelope,
        result: CallResult,
        kind: str,
        began: float = 0,
        delivery: Delivery | None = None,
    ) -> None:
        span, seconds = REQUEST_SPAN.get(), time.time() - began if began else 0
        if began:
            traced = bool(span and span.recorded)
            result.work = Work(self._shared.gate.holder, _to_micros(began), _to_micros(seconds), traced)
        if span:
            log.info("Called %s in %.3f s: %s.", self.tool.name, seconds, span.record_outcome(result))
        reply = request.reply(result, kind)
        if not await self._fast_path.answer(delivery, reply):
            await self._bus.inbox.send(reply, None, self._fast_path.headers())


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

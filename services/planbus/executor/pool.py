"""One tool's calls in this executor. Each result is stored before its call is acknowledged."""

import asyncio
import logging
import math
import secrets
import time
from dataclasses import dataclass, field
from typing import Any

from planbus.app.context import CallScope
from planbus.app.definition import AppDefinition
from planbus.app.registration import Registrar
from planbus.app.tool import Tool
from planbus.common.threads import Runner
from planbus.executor.admission import FRESH_SECONDS, Admission, ClaimResult, Requeue
from planbus.executor.backend import BusBackend
from planbus.executor.fast_path import FastPath, Slots
from planbus.executor.invocation import Invocation, failed, refusal
from planbus.executor.isolation import ProcessJob
from planbus.executor.jobs import Job, start_job
from planbus.policy.grant import Grant, grants_on
from planbus.policy.key_acl import KeyAcl
from planbus.telemetry.spans import REQUEST_SPAN, tool_span
from planbus_bus.bus import Bus
from planbus_bus.messaging.direct_receiver import DirectDelivery, DirectReceiver
from planbus_bus.transport.consumer import Delivery
from planbus_bus.transport.deadlines import Deadlines
from planbus_bus.transport.tasks import Tasks
from planbus_schemas.codes import Code
from planbus_schemas.errors import BadInput
from planbus_schemas.messages import Call, CallResult, Envelope, Failed
from planbus_schemas.outcomes import Work
from planbus_schemas.tools import is_idempotent_read

log = logging.getLogger("planbus.executor")

# How long a call that is asked to stop gets to do so, and to report whether it took effect.
_STOPPING_SECONDS = 0.25
# A router waits for all the direct calls of a record, so one that runs for longer reports through the inbox.
_DIRECT_SECONDS = 0.05
_SPARE_THREADS = 32


@dataclass
class ExecutorContext:
    """What all of an executor's tools have in common."""

    bus: Bus
    app: AppDefinition
    runner: Runner
    registrar: Registrar
    grant: Grant | None
    deps: Any
    running: dict[str, tuple[Job, Call]] = field(default_factory=dict)
    # Calls that timed out and could not be stopped.
    abandoned_calls: Tasks = field(default_factory=Tasks)

    def __post_init__(self) -> None:
        name = f"executor-{secrets.token_hex(6)}"
        self.admission = Admission(self.bus, name, private=self.registrar.private)


class Pool:
    def __init__(self, context: ExecutorContext, receiver: DirectReceiver, tool: Tool, slots: int) -> None:
        self._context = context
        self._bus = context.bus
        self.tool = tool
        self._size = slots
        self._abandoned = 0
        self._admission = context.admission
        self._receiver = receiver
        self.tasks = Tasks()
        name, shared_slots = context.registrar.queue(tool.spec.pool), Slots(slots, self.tasks, self._serve)
        self.queue = context.bus.calls.queue(name, slots, shared_slots.take)
        self._fast_path = FastPath(receiver, tool.spec.pool, self.queue, shared_slots, self.tasks)
        self._deadlines = Deadlines(_wake)

    async def start(self) -> None:
        await self.queue.start()
        self._fast_path.open()

    def refuse_direct_calls(self) -> None:
        self._fast_path.close()

    async def pause(self) -> None:
        """Take no more calls."""
        self.refuse_direct_calls()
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
        if isinstance(delivery, DirectDelivery):
            return await self._serve_directly(delivery, request, call)
        seq, active = delivery.seq, self._admission.active
        if call.id in active:
            # A redelivery after a lease lapsed in an outage. The call is not lost, since it runs here.
            return await (delivery.release() if active[call.id] == seq else delivery.nak(1))
        active[call.id] = seq
        try:
            await self._admit_and_run(delivery, request, call)
        finally:
            del active[call.id]

    async def _serve_directly(self, delivery: DirectDelivery, request: Envelope, call: Call) -> None:
        memory = self._receiver.memory
        if (state := memory.get(call.id, call.sent_at)) in ("started", "lost"):
            # It is a second copy, or too old to tell.
            return
        if state or not (self._fast_path.is_open and self._admission.may_start_directly(call)):
            memory.withdraw(call.id, call.sent_at)
            # A result and not a nak, since the router may have stopped waiting and reported the call lost.
            declined = failed(call, Code.UNAVAILABLE, "its executor declined the direct call", "no", after=0)
            self._fast_path.record_duration(math.inf)
            return await self._report(request, declined, "declined", via=delivery)
        memory.set(call.id, "started", call.sent_at)
        delivery.started = True
        try:
            await self._authorize_and_run(delivery, request, call, claimed=False)
        except BaseException:
            memory.lose(call.id)
            raise
        await delivery.ack()

    async def _admit_and_run(self, delivery: Delivery, request: Envelope, call: Call) -> None:
        decision = await self._admission.admit(delivery, request.to, request.run_id or "", call)
        if decision is ClaimResult.LEAVE:
            return await delivery.release()
        if isinstance(decision, Requeue):
            return await delivery.nak(decision.seconds)
        if isinstance(decision, Failed):
            # Under its own message id, or the server would drop the true result as a duplicate.
            await self._report(request, decision, decision.failure.code)
        elif decision is not ClaimResult.DROP:
            await self._authorize_and_run(delivery, request, call, claimed=decision is ClaimResult.CLAIMED)
            self._admission.finish(call.id)
        await delivery.ack()

    async def _authorize_and_run(
        self, delivery: Delivery, request: Envelope, call: Call, *, claimed: bool
    ) -> None:
        with tool_span(request, call, self.tool.spec.args, delivery.headers):
            if isinstance(keys := self._authorize(call), Failed):
                await self._report(request, keys, "result", via=delivery)
            else:
                await self._run(delivery, request, call, keys, claimed=claimed)

    def _authorize(self, call: Call) -> KeyAcl | Failed:
        """The keys of the world that the call may use, or why it may not start."""
        try:
            grants = grants_on(call, self._context.grant)
        except BadInput as error:
            return failed(call, Code.NOT_GRANTED, str(error), "no")
        for grant in grants or (None,):
            if refused := refusal(self.tool, call, grant):
                return refused
        return KeyAcl.of([grant.keys for grant in grants])

    async def _run(
        self, delivery: Delivery, request: Envelope, call: Call, keys: KeyAcl, *, claimed: bool
    ) -> None:
        context, timeout = self._context, self.tool.timeout
        backend = BusBackend(self._bus, request, call, keys, context.app.rules)
        scope = CallScope(
            backend, call.idempotency_key, call.principal, context.deps, call.answers, call.context
        )
        scope.attempt, scope.cleared = call.attempt, call.cleared
        invocation = Invocation(self.tool, call, scope)
        began = time.time()
        job = (ProcessJob if self.tool.isolated else start_job)(invocation, context.runner)
        context.running[call.id] = job, call
        grace = _DIRECT_SECONDS if isinstance(delivery, DirectDelivery) else FRESH_SECONDS
        queued = not self._admission.fresh(call)
        try:
            if self._admission.must_stop(call.id):
                interrupt(job, call)
            if not claimed and timeout > grace:
                timeout -= grace
                if not await self._ends_soon(job, grace):
                    if invocation.seconds:
                        self._fast_path.record_duration(invocation.seconds)
                    if isinstance(delivery, DirectDelivery):
                        await self._fast_path.hand_over(delivery)
                    else:
                        # A slow read claims late, so that a cancel or a redelivery learns that it began.
                        await self._admission.claim(delivery, request.to, request.run_id or "", call)
            if await _ends(job, timeout):
                seconds = math.inf if self.tool.isolated else invocation.seconds
                self._fast_path.record_duration(seconds, queued=queued)
                await backend.finish_text(job.result.result())
                await self._report(request, job.result.result(), "result", began, delivery)
            else:
                await self._time_out(request, job, invocation, began)
        except asyncio.CancelledError:
            job.stop(force=True)
            raise
        finally:
            backend.discard_text()
            context.running.pop(call.id, None)
            self._fast_path.end(delivery)

    async def _ends_soon(self, job: Job, seconds: float) -> bool:
        """A much cheaper `_ends`, for the wait during which most calls end."""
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
            # Whatever error it gave, it failed because it was asked to stop.
            report.cost = last.cost
            report.took_effect = "no" if last.took_effect == "no" else "maybe"
        elif job.result.done() and not is_idempotent_read(call):
            return await self._report(request, job.result.result(), "result", began)
        await self._report(request, report if report.cost else invocation.with_cost(report), "timeout", began)
        if report.took_effect == "running":
            self._context.abandoned_calls.spawn(self._await_abandoned(request, job, call))

    async def _await_abandoned(self, request: Envelope, job: Job, call: Call) -> None:
        """An abandoned call frees its slot for retries, until there are too many threads."""
        self._count_abandoned(1)
        try:
            result = await job.result
        finally:
            self._count_abandoned(-1)
        if not is_idempotent_read(call):
            await self._report(request, result, "result")

    def _count_abandoned(self, change: int) -> None:
        self._abandoned += change
        size = max(0, min(self._size, self._size + _SPARE_THREADS - self._abandoned))
        self._fast_path.resize(size)
        if not size:
            text = "Tool %r has %d calls that never returned, and takes no more."
            log.warning(text, self.tool.name, self._abandoned)

    async def _report(
        self, request: Envelope, result: CallResult, kind: str, began: float = 0, via: Delivery | None = None
    ) -> None:
        """`kind` goes into the message id. A result is stored, unless it can go back `via` a direct call."""
        span, seconds = REQUEST_SPAN.get(), time.time() - began if began else 0
        if began:
            traced = bool(span and span.recorded)
            result.work = Work(self._admission.holder, _to_micros(began), _to_micros(seconds), traced)
        if span:
            log.info("Called %s in %.3f s: %s.", self.tool.name, seconds, span.record_outcome(result))
        reply, headers = request.reply(result, kind), self._fast_path.headers()
        if isinstance(via, DirectDelivery) and await self._receiver.answer(via, reply, result.call, headers):
            return
        await self._bus.inbox.send(reply, None, headers)


def interrupt(job: Job, call: Call) -> None:
    # A call with a side effect only gets `ctx.cancelled`, so that it can end with a known outcome.
    job.stop(force=is_idempotent_read(call))


async def _ends(job: Job, seconds: float) -> bool:
    if not job.result.done():
        await asyncio.wait([job.result], timeout=seconds)
    return job.result.done()


def _to_micros(seconds: float) -> float:
    # `round(seconds, 6)` is slower, as it converts to decimal text and back.
    return round(seconds * 1e6) / 1e6


def _wake(waiter: asyncio.Future[None]) -> None:
    if not waiter.done():
        waiter.set_result(None)

"""Serves a named agent for `client.serve`. Its function is called in the same way as a tool."""

import asyncio
import logging
import secrets
import time
from collections.abc import AsyncIterator, Callable
from concurrent.futures import Future
from contextlib import AsyncExitStack, asynccontextmanager
from typing import Any

from planbus.app.context import CallScope, ToolError
from planbus.app.tool import DEFAULT_TIMEOUT, BadTool, Tool
from planbus.common.threads import Runner
from planbus.executor.invocation import Invocation, failed, refusal
from planbus.executor.jobs import start_job
from planbus.policy.key_acl import KeyAcl, call_fact_store
from planbus.telemetry import providers
from planbus.telemetry.spans import agent_span
from planbus.world.writer import Author
from planbus_bus.bus import Bus
from planbus_bus.messaging.agents import MAX_REQUEST_SECONDS
from planbus_bus.messaging.presence import AGENT
from planbus_bus.transport.consumer import Delivery
from planbus_bus.transport.tasks import Tasks
from planbus_schemas.codes import Code
from planbus_schemas.errors import BadInput
from planbus_schemas.messages import Call, CallResult, Envelope, Request
from planbus_schemas.outcomes import Work
from planbus_schemas.tools import Presence

log = logging.getLogger("planbus.agent")

_MAX_DELIVERIES = 5


class _RequestBackend:
    """The `CallBackend` of a request, which has no run."""

    def __init__(self, bus: Bus, author: Author) -> None:
        self._bus = bus
        self._loop = asyncio.get_running_loop()
        self.author = author

    def once_begin(self, name: str) -> Future[list[Any]]:
        raise ToolError(
            "ctx.once keeps its value with a run, and a request has none. Use ctx.idempotency_key"
        )

    def once_end(self, name: str, stored: list[Any]) -> Future[None]:
        raise AssertionError("no `once` begins")

    def progress(self, message: str, done: float | None, total: float | None) -> None:
        """A request has no subscribers for progress."""

    def stream(self, text: str) -> None:
        """A request has no readers."""

    def world(self, method: str, args: list[Any]) -> Future[Any]:
        work = call_fact_store(self._bus.facts, KeyAcl(), None, "", method, args)
        return asyncio.run_coroutine_threadsafe(work, self._loop)


class NamedAgent:
    def __init__(
        self, bus: Bus, name: str, fn: Callable[..., Any], slots: int, idempotent: bool, names: dict[str, Any]
    ) -> None:
        if not callable(fn):
            raise BadInput(f"An agent is served by a function, not by {fn!r:.100}.")
        if isinstance(slots, bool) or not isinstance(slots, int) or slots < 1:
            raise BadInput(f"Concurrency is the number of requests at once: 1 or more, not {slots!r}.")
        self._bus = bus
        self._name = name
        self._max_deliveries = _MAX_DELIVERIES if idempotent else 1
        self._tool = Tool(fn=fn, app=AGENT, name=name, local_names=names)
        try:
            _ = self._tool.spec
        except BadTool as error:
            raise BadInput(f"Agent{str(error).removeprefix('tool')}") from None
        self._presence = Presence(id=f"{AGENT}-{secrets.token_hex(6)}", role=AGENT, serves=[name])
        self._runner = Runner(asyncio.get_running_loop())
        self._tasks = Tasks()
        self._queue = bus.agents.queue(
            name, slots, lambda each: self._tasks.spawn(each.nak_on_error(self._serve(each)))
        )
        # A request that was handed back would look like one that had started.
        self._queue.deliver_after_pause = True

    @asynccontextmanager
    async def running(self) -> AsyncIterator[None]:
        """A normal exit finishes the running requests. An exit with an error loses them, as a crash does."""
        providers.start("agent")
        heartbeat = self._bus.heartbeat(self._presence)
        async with AsyncExitStack() as stack:
            stack.push_async_callback(self._bus.flush)
            stack.push_async_callback(self._queue.close)
            stack.push_async_callback(self._tasks.cancel)
            stack.push_async_callback(self._queue.pause)
            await self._queue.start()
            try:
                await heartbeat.start()
                await self._bus.flush()
                yield
            finally:
                await heartbeat.stop()
            await self._queue.pause()
            await self._tasks.wait(DEFAULT_TIMEOUT)

    async def _serve(self, delivery: Delivery) -> None:
        bus = self._bus
        envelope = await bus.receive(delivery, bus.agents.open_request(delivery.subject, delivery.data))
        if envelope is None:
            return
        request, began = envelope.payload, time.time()
        assert isinstance(request, Request)
        seconds = DEFAULT_TIMEOUT if request.not_after is None else request.not_after - began
        if seconds <= 0:
            return await delivery.ack()
        call = Call(
            id=request.id,
            step=self._name,
            tool=self._name,
            args=request.body if isinstance(request.body, dict) else {},
            attempt=delivery.num_delivered,
            idempotency_key=request.id,
            effect="irreversible",
            idempotent=False,
            sent_at=began,
            not_after=began + min(seconds, MAX_REQUEST_SECONDS),
        )
        with agent_span(envelope, call, self._tool.spec.args, delivery.headers) as span:
            if result := self._refusal(request, call):
                await self._respond(envelope, call, result)
            else:
                backend = _RequestBackend(bus, Author(self._name, lambda: span.trace_id))
                scope = CallScope(backend, request.id, {"from": envelope.sender}, None, request.answers)
                result = await self._run(envelope, call, scope)
            outcome = span.record_outcome(result)
            log.info("Agent %r ended a request in %.3f s: %s.", self._name, time.time() - began, outcome)
        await delivery.ack()

    def _refusal(self, request: Request, call: Call) -> CallResult | None:
        if not isinstance(request.body, dict | None):
            return failed(call, Code.INVALID_ARGUMENTS, "the body is no mapping of names to arguments", "no")
        if call.attempt > self._max_deliveries:
            message = "the process that had the request died or went silent, and may have acted on it"
            if self._max_deliveries == 1:
                message += ". If a request may safely be repeated, serve the agent with idempotent=True"
            return failed(call, Code.LOST, message, "maybe")
        return refusal(self._tool, call, None)

    async def _run(self, envelope: Envelope, call: Call, scope: CallScope) -> CallResult:
        job = start_job(Invocation(self._tool, call, scope), self._runner)
        try:
            await asyncio.wait([job.result], timeout=call.not_after - time.time())
        finally:
            if not job.result.done():
                job.stop(force=True)
        if job.result.done():
            await self._respond(envelope, call, job.result.result())
        # Even if the sender has timed out, the slot stays taken until the job ends, or threads pile up.
        return await job.result

    async def _respond(self, envelope: Envelope, call: Call, result: CallResult) -> None:
        result.work = Work(self._presence.id, round(call.sent_at, 6), round(time.time() - call.sent_at, 6))
        try:
            await self._bus.agents.respond(envelope, result)
        except BadInput as error:
            await self._bus.agents.respond(envelope, failed(call, Code.TOO_LARGE, str(error), "yes"))

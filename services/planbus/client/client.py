"""`connect` and `Client`: the public interface to a namespace."""

import asyncio
import contextlib
import secrets
import sys
from collections.abc import AsyncIterator, Callable, Mapping, Sequence
from contextlib import AbstractAsyncContextManager, asynccontextmanager
from typing import Any, overload

import msgspec

from planbus.client.follow_ups import conversation_after, effects_after
from planbus.client.handle import RunHandle, user_name
from planbus.client.histories import Histories
from planbus.client.listing import newest
from planbus.client.names import checked_name
from planbus.client.requests import AgentRequest, Response
from planbus.client.submission import json_mapping, json_value, make_submission
from planbus.client.subscriptions import Event, Notice, Subscription, interest_in
from planbus.common.json_values import digest
from planbus.history.secrets import SecretCollector
from planbus.plans.secrets import Mask
from planbus.telemetry.names import BROADCAST, RUN_ID, SUBMIT
from planbus.telemetry.spans import client_span
from planbus.world.world import World
from planbus.world.writer import Author
from planbus_bus.bus import Bus, open_bus
from planbus_bus.messaging.durables import DurableInfo
from planbus_bus.stores.inbox import CLIENT, ROUTER
from planbus_bus.stores.runlog import UnreadableLog
from planbus_bus.trace import new_trace
from planbus_schemas import messages as m
from planbus_schemas.codes import RunStatus
from planbus_schemas.errors import BadInput, Unreachable
from planbus_schemas.messages import Submit, wrap
from planbus_schemas.names import checked
from planbus_schemas.outcomes import Question, Summary
from planbus_schemas.plans import Plan
from planbus_schemas.tools import ToolSpec

_RETRY_SECONDS = 20
_POLL_SECONDS = 2


@asynccontextmanager
async def connect(
    url: str | None = None, *, namespace: str | None = None, author: str | None = None
) -> AsyncIterator["Client"]:
    """Connect to `url`, else to NATS_URL, else to planbus's own server in PLANBUS_HOME.

    `author` is recorded with each write to the world. It defaults to the user's name.
    """
    async with open_bus(url, namespace, name="planbus client", retry_timeout=_RETRY_SECONDS) as bus:
        yield Client(bus, author)


class Client:
    def __init__(self, bus: Bus, author: str | None = None) -> None:
        self._bus = bus
        self._author = Author(user_name(author), lambda: new_trace()[0])
        self._histories = Histories(bus.log)
        self.world = World(bus.facts, self._author)

    async def submit(
        self,
        goal: str | None = None,
        *,
        plan: Plan | Mapping[str, Any] | None = None,
        input: Mapping[str, Any] | None = None,
        app: str = "default",
        run_id: str | None = None,
        principal: Mapping[str, Any] | None = None,
        limits: Mapping[str, float] | None = None,
        tools: Sequence[str] | None = None,
        plan_only: bool = False,
        follows: str | None = None,
        trace_id: str | None = None,
    ) -> RunHandle:
        """Returns once the submission is stored. The same `run_id` and submission joins that run.

        It waits while too much is queued, and then raises Overloaded. A full store raises StorageFull.
        """
        submission = make_submission(goal, plan, input, app, principal, limits, tools, plan_only=plan_only)
        return await self._submit(submission, run_id, follows=follows, trace_id=trace_id)

    async def _submit(
        self,
        submission: Submit,
        run_id: str | None,
        *,
        follows: str | None = None,
        trace_id: str | None = None,
    ) -> RunHandle:
        if follows is not None:
            earlier = await self.run(follows)._read()
            await (collector := SecretCollector(self._bus.log, self._bus.registry, Mask())).collect(follows)
            conversation = conversation_after(earlier, submission.principal, collector.mask)
            effects = await effects_after(self._bus, earlier, collector)
            submission = msgspec.structs.replace(submission, messages=conversation, effects=effects)
        with client_span(SUBMIT, submission.app, trace_id) as span:
            trace = [span.trace_id, span.traceparent]
            name = secrets.token_hex(8) if run_id is None else checked("run id", run_id)
            span.set({RUN_ID: name})
            if run_id is not None and await self.run(name)._exists():
                # Joining stores nothing, so it needs no free storage.
                trace = await self._reserve(name, submission, None)
                return RunHandle(self._bus, self._author, name, trace[0], self._histories)
            async with self._bus.admission.admitting(len(msgspec.json.encode(submission))):
                if run_id is not None:
                    # The submission is sent even if its id was already reserved: the first submitter may have
                    # died before sending it.
                    trace = await self._reserve(name, submission, trace)
                envelope = wrap(
                    submission,
                    id=secrets.token_hex(12),
                    sender=CLIENT,
                    to=ROUTER,
                    trace_id=trace[0],
                    run_id=name,
                )
                await self._bus.inbox.send(envelope, trace[1])
        return RunHandle(self._bus, self._author, name, trace[0], self._histories)

    async def _reserve(self, run_id: str, submission: Submit, trace: list[str] | None) -> list[str]:
        """Returns the trace of the id's first submitter. Without a `trace`, it can join but not reserve."""
        claims = self._bus.claims
        # A late result can change the `effects` between two submissions of the same follow-up.
        comparable = msgspec.structs.replace(submission, private=None, effects=[])
        reservation = {"digest": digest(msgspec.to_builtins(comparable)), "trace": trace}
        version, first = await claims.get("run", run_id)
        # A run whose id was generated has no reservation, and cannot be joined.
        if first is None and trace:
            if await claims.swap("run", run_id, value=reservation, version=version):
                return trace
            version, first = await claims.get("run", run_id)
        if not isinstance(first, dict) or first.get("digest") != reservation["digest"]:
            raise BadInput(
                f'There is already a run "{run_id}", with another submission. '
                "Choose another id, or submit exactly the same to join it."
            )
        return list(first["trace"])

    def run(self, run_id: str) -> RunHandle:
        return RunHandle(self._bus, self._author, checked("run id", run_id), None, self._histories)

    async def runs(self, *, limit: int = 50, status: RunStatus | str | None = None) -> list[Summary]:
        """The newest runs, including submissions that no router has read yet."""
        if status is not None and status not in list(RunStatus):
            raise BadInput(f"{status!r} is no status. Use one of: {', '.join(RunStatus)}.")
        found: list[Summary] = []
        async with contextlib.aclosing(newest(self._bus, limit)) as entries:
            async for _, summary, _ in entries:
                if summary and status in (None, summary.status):
                    found.append(summary)
                if len(found) >= limit:
                    break
        return found[:limit]

    async def tools(self) -> list[ToolSpec]:
        """Every registered tool, whether or not an executor is serving it now."""
        await self._bus.registry.refresh()
        return [spec for _, spec in sorted(self._bus.registry.tools().items())]

    async def questions(self) -> AsyncIterator[Question]:
        """Yields every open question of every run, and then each new one, indefinitely."""
        stirred = asyncio.Event()
        subscription = await self._bus.signal(self._bus.subjects.under("question"), stirred.set)
        position = 0
        try:
            while True:
                stirred.clear()
                with contextlib.suppress(Unreachable):
                    async for seq, run_id, question_id in self._bus.indexes.questions(position):
                        question = None
                        # One run's damaged log must not hide the questions of the others.
                        with contextlib.suppress(UnreadableLog):
                            question = (await self._histories.read(run_id)).questions.get(question_id)
                        position = seq
                        if question:
                            yield question
                with contextlib.suppress(TimeoutError):
                    async with asyncio.timeout(_POLL_SECONDS):
                        await stirred.wait()
                    # The notification can arrive before the question is stored.
                    await asyncio.sleep(0.01)
        finally:
            await subscription.close()

    @overload
    def subscribe(
        self,
        *,
        run: str | None = None,
        kinds: str | Sequence[str] | None = None,
        durable: str | None = None,
        group: str | None = None,
    ) -> Subscription[Event]: ...

    @overload
    def subscribe(
        self, topic: str, /, *topics: str, durable: str | None = None, group: str | None = None
    ) -> Subscription[Notice]: ...

    def subscribe(
        self,
        *topics: str,
        run: str | None = None,
        kinds: str | Sequence[str] | None = None,
        durable: str | None = None,
        group: str | None = None,
    ) -> Subscription[Any]:
        """Subscribe to topics or, with none named, to run events. It takes no work from other consumers."""
        interest = interest_in(topics, run, kinds)
        return Subscription(
            self._bus, interest, durable, group, None if run is None else self.run(run)._require
        )

    async def subscriptions(self) -> list[DurableInfo]:
        """List the durable subscriptions."""
        return await self._bus.durables.all()

    async def unsubscribe(self, durable: str) -> None:
        """Remove a durable subscription, and the stored broadcasts that no other one is waiting for."""
        await self._bus.durables.remove(checked_name("a subscription's name", durable))

    async def broadcast(self, topic: str, body: Any = None, *, trace_id: str | None = None) -> None:
        """Returns once it is stored for the topic's durable subscriptions."""
        notice = m.Notice(topic=checked_name("a topic", topic), body=json_value("broadcast", body))
        with client_span(BROADCAST, topic, trace_id) as span:
            envelope = wrap(
                notice,
                id=secrets.token_hex(12),
                sender=self._sender,
                to="broadcast",
                trace_id=span.trace_id,
                run_id=None,
            )
            await self._bus.agents.announce(envelope, span.traceparent)

    def serve(
        self, name: str, fn: Callable[..., Any], *, concurrency: int = 32, idempotent: bool = False
    ) -> AbstractAsyncContextManager[None]:
        """Serve requests to `name` for the duration of the block. `fn` is written like a tool."""
        from planbus.executor.named_agent import NamedAgent

        caller = sys._getframe(1)
        names = {} if caller.f_locals is caller.f_globals else dict(caller.f_locals)
        return NamedAgent(
            self._bus, checked_name("an agent's name", name), fn, concurrency, idempotent, names
        ).running()

    async def request(
        self,
        name: str,
        args: Mapping[str, Any] | None = None,
        *,
        timeout: float = 30,
        queue: bool = False,
        trace_id: str | None = None,
    ) -> Response:
        """Raises TimeoutError, or NotServed if no process serves the name and `queue` is false."""
        name, body = checked_name("an agent's name", name), json_mapping("args", args)
        return await AgentRequest(self._bus, self._sender, name, body, timeout, queue, trace_id).send()

    @property
    def _sender(self) -> str:
        return checked_name("an author's name", self._author.name)

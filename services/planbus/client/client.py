"""`connect` and `Client`: the public interface to a namespace."""

import contextlib
import secrets
import sys
from collections.abc import AsyncIterator, Callable, Iterable, Mapping, Sequence
from contextlib import AbstractAsyncContextManager, asynccontextmanager
from typing import Any, Unpack, overload

from planbus.client import bulk, pauses
from planbus.client.approvals import find_approvals, respond_to_all
from planbus.client.erasure import ERASE_SECONDS, Erasure, ErasureIncomplete, erase
from planbus.client.filters import Filters, When, run_filter
from planbus.client.handle import RunHandle
from planbus.client.listing import find_runs
from planbus.client.names import checked_name, user_name
from planbus.client.requests import AgentRequest, Response
from planbus.client.run_client import Histories, Poller, RunClient
from planbus.client.submission import json_mapping, json_value, make_submission
from planbus.client.submit import submit
from planbus.client.subscriptions import Event, Notice, Subscription, subscription_filter
from planbus.client.threads import Thread, ThreadClient, make_post
from planbus.client.usage import read_usage
from planbus.telemetry.names import BROADCAST
from planbus.telemetry.spans import client_span
from planbus.world.world import World
from planbus.world.writer import Author
from planbus_bus.bus import Bus, open_bus
from planbus_bus.messaging.durables import DurableInfo
from planbus_bus.stores.runlog import UnreadableLog
from planbus_bus.trace import new_trace
from planbus_schemas import messages as m
from planbus_schemas.budgets import Usage
from planbus_schemas.errors import Unreachable
from planbus_schemas.messages import wrap
from planbus_schemas.outcomes import BulkResult, Question, Summary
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
    async with open_client_bus(url, namespace) as bus:
        yield Client(bus, author)


def open_client_bus(url: str | None, namespace: str | None) -> AbstractAsyncContextManager[Bus]:
    return open_bus(url, namespace, name="planbus client", retry_timeout=_RETRY_SECONDS)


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
        world: Mapping[str, Sequence[str]] | None = None,
    ) -> RunHandle:
        """Returns once the submission is stored. The same `run_id` and submission joins that run.

        It waits while too much is queued, and then raises Overloaded. A full store raises StorageFull.
        """
        submission = make_submission(
            goal, plan, input, app, principal, limits, tools, plan_only=plan_only, world=world
        )
        run = await submit(
            self._bus, submission, run_id, follows=follows, trace_id=trace_id, histories=self._histories
        )
        return RunHandle(run, self._author)

    def run(self, run_id: str) -> RunHandle:
        return RunHandle(RunClient(self._bus, run_id, None, self._histories), self._author)

    def thread(
        self,
        id: str,
        *,
        app: str = "default",
        principal: Mapping[str, Any] | None = None,
        limits: Mapping[str, float] | None = None,
        tools: Sequence[str] | None = None,
        world: Mapping[str, Sequence[str]] | None = None,
    ) -> Thread:
        """A conversation with an app. Its first message makes it that app's, and that principal's."""
        client = ThreadClient(self._bus, id, make_post(app, principal, limits, tools, world), self._histories)
        return Thread(client, lambda run: RunHandle(run, self._author))

    async def runs(self, *, limit: int = 50, **filters: Unpack[Filters]) -> list[Summary]:
        """The newest runs that match every filter, including submissions that no router has read yet."""
        return await find_runs(self._bus, run_filter(**filters), limit)

    async def retry(
        self, *, again: bool = False, dry_run: bool = False, **filters: Unpack[Filters]
    ) -> BulkResult:
        """Retry each failed run that matches, once. With `again`, also those that are retries themselves."""
        runs = await bulk.select(self._bus, bulk.retryable(run_filter(**filters)))
        return await bulk.retry_runs(self._bus, runs, again=again, dry_run=dry_run)

    async def cancel(
        self, *, by: str | None = None, reason: str = "", dry_run: bool = False, **filters: Unpack[Filters]
    ) -> BulkResult:
        """Cancel the runs that match and have not ended. Returns once the requests are stored."""
        runs = await bulk.select(self._bus, run_filter(**filters))
        return await bulk.cancel_runs(self._bus, runs, by=by, reason=reason, dry_run=dry_run)

    async def delete(
        self, *, by: str | None = None, dry_run: bool = False, **filters: Unpack[Filters]
    ) -> BulkResult:
        """Delete the ended runs that match. Returns once the requests are stored."""
        runs = await bulk.select(self._bus, run_filter(**filters))
        return await bulk.delete_runs(self._bus, runs, by=by, dry_run=dry_run)

    async def approvals(self, **filters: Unpack[Filters]) -> list[Question]:
        """The approvals that are open now in the runs that match. `tool` is the tool that they ask about."""
        return await find_approvals(self._bus, run_filter(**filters))

    async def approve(
        self, questions: Iterable[Question], *, by: str | None = None, reason: str = ""
    ) -> BulkResult:
        """Approve exactly these questions, as `approvals` gave them."""
        return await respond_to_all(self._bus, questions, approved=True, by=by, reason=reason)

    async def deny(
        self, questions: Iterable[Question], *, by: str | None = None, reason: str = ""
    ) -> BulkResult:
        return await respond_to_all(self._bus, questions, approved=False, by=by, reason=reason)

    async def erase(
        self,
        *,
        principal: Mapping[str, Any],
        keys: Sequence[str] = (),
        dry_run: bool = False,
        timeout: float = ERASE_SECONDS,
    ) -> Erasure:
        """Remove a principal's runs and threads, and the shared keys that start with any of `keys`.

        Raises TimeoutError if a run has not stopped by then. Routers go on with the erasure.
        """
        erasure = await erase(self._bus, principal, keys, dry_run=dry_run, timeout=timeout)
        if erasure.left:
            raise ErasureIncomplete(erasure)
        return erasure

    async def usage(
        self,
        *,
        tenant: str | int | None = None,
        app: str | None = None,
        since: When | None = None,
        until: When | None = None,
    ) -> Usage:
        """Spending by tenant, app and model, this month unless `since` is given, and each budget's use."""
        return await read_usage(self._bus, tenant=tenant, app=app, since=since, until=until)

    async def tools(self) -> list[ToolSpec]:
        """Every registered tool, whether or not an executor is serving it now."""
        await self._bus.registry.refresh()
        return [spec for _, spec in sorted(self._bus.registry.tools().items())]

    async def pause(self, name: str, *, by: str | None = None, reason: str = "") -> None:
        """Start no more calls of a tool or an app. Running calls finish, and runs wait for `resume`.

        `name` is `APP:TOOL` or `APP:*`, or the tool's or app's name alone if that is not ambiguous.
        """
        await pauses.pause(self._bus, name, by=user_name(by), reason=reason)

    async def resume(self, name: str) -> bool:
        """End a pause. False if there was none."""
        return await pauses.resume(self._bus, name) is not None

    async def questions(self) -> AsyncIterator[Question]:
        """Yields every open question of every run, and then each new one, indefinitely."""
        position = 0
        async with Poller(self._bus.notifications.on_question) as poller:
            while True:
                with contextlib.suppress(Unreachable):
                    async for seq, run_id, question_id in self._bus.indexes.questions(position):
                        question = None
                        # One run's damaged log must not hide the questions of the others.
                        with contextlib.suppress(UnreadableLog):
                            question = (await self._histories.read(run_id)).questions.get(question_id)
                        position = seq
                        if question:
                            yield question
                await poller.wait(_POLL_SECONDS, delay=0.01)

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
        return Subscription(self._bus, subscription_filter(topics, run, kinds), durable, group)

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
            await self._bus.agents.broadcast(envelope, span.traceparent)

    def serve(
        self, name: str, fn: Callable[..., Any], *, concurrency: int = 32, idempotent: bool = False
    ) -> AbstractAsyncContextManager[None]:
        """Serve requests to `name` for the duration of the block. `fn` is written like a tool."""
        from planbus.executor.named_agent import NamedAgent

        caller = sys._getframe(1)
        names = {} if caller.f_locals is caller.f_globals else dict(caller.f_locals)
        name = checked_name("an agent's name", name)
        return NamedAgent(self._bus, name, fn, concurrency, idempotent, names).running()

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

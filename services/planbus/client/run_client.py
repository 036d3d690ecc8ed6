"""Reads and steers one run. The command line and the console use this, and `RunHandle` wraps it."""

import asyncio
import contextlib
import secrets
import time
from collections.abc import AsyncGenerator, Awaitable, Callable, Mapping
from functools import cached_property, partial
from typing import Any, Self

import msgspec

from planbus.client.forks import make_fork
from planbus.client.names import user_name
from planbus.client.submission import json_mapping, json_value
from planbus.common.json_values import same
from planbus.history.cache import RunCache
from planbus.history.reader import History
from planbus.history.related_forks import other_forks
from planbus.history.threads import earlier_entries, starts_next
from planbus.policy.store import submission_refusal
from planbus.runs.private import visible_pools
from planbus.runs.questions import OpenQuestion, response_error
from planbus.runs.state import Run
from planbus.runs.transitions import Phase
from planbus.runs.verdicts import Approvers, correction_error
from planbus.runs.views import messages_of, outcome_of, report_of
from planbus_bus.bus import Bus
from planbus_bus.encoding.codec import peek_fields
from planbus_bus.stores.inbox import CLIENT, ROUTER
from planbus_bus.stores.runlog import RunLog
from planbus_bus.transport.listeners import Listener
from planbus_bus.transport.tasks import wait_for_event
from planbus_schemas import messages as m
from planbus_schemas.codes import QuestionKind, RunStatus
from planbus_schemas.errors import BadInput, StorageFull
from planbus_schemas.events import QuestionClosed, Record, RunStarted
from planbus_schemas.names import checked
from planbus_schemas.outcomes import ForkPreview, Outcome, Question, Report
from planbus_schemas.plans import Plan
from planbus_schemas.tools import pool_of

# Notifications can be lost, so the log is also polled.
_POLL_SECONDS = 1.0
_MAX_POLL_SECONDS = 30.0
_CONFIRM_SECONDS = 5.0
# A notification can arrive before its record is stored, so the next poll follows this soon.
_STORING_SECONDS = 0.005
_MAX_CACHED_RUNS = 64


class Poller:
    """Paces a polling loop, and wakes it early when a notification arrives."""

    def __init__(self, subscribe: Callable[[Callable[[], object]], Awaitable[Listener]]) -> None:
        self._subscribe = subscribe
        self._notified = asyncio.Event()

    async def __aenter__(self) -> Self:
        self._listener = await self._subscribe(self._notified.set)
        return self

    async def __aexit__(self, *_: object) -> None:
        await self._listener.close()

    async def wait(self, timeout: float, *, delay: float = 0) -> bool:
        """Returns whether it was notified. `delay` then gives the sender time to store what it announced."""
        if not await wait_for_event(self._notified, timeout):
            return False
        if delay:
            await asyncio.sleep(delay)
        self._notified.clear()
        return True


class Histories:
    """The runs whose questions were recently read or answered, so that each answer needs no replay."""

    def __init__(self, log: RunLog) -> None:
        self._log = log
        self._cache = RunCache[tuple[History, asyncio.Lock]](_MAX_CACHED_RUNS)

    async def read(self, run_id: str) -> Run:
        """The run's current state. It is shared: do not modify it, and expect changes at any `await`."""
        entry = history, lock = self._cache.get(run_id) or (History(self._log, run_id), asyncio.Lock())
        # Cached before the read too, so that concurrent callers share one replay.
        self._cache.put(run_id, entry, history.run, history.shared.memory)
        async with lock:
            await history.catch_up()
        self._cache.put(run_id, entry, history.run, history.shared.memory)
        return history.run


class RunClient:
    def __init__(
        self, bus: Bus, run_id: str, trace_id: str | None = None, histories: Histories | None = None
    ) -> None:
        self.bus = bus
        self.id = checked("run id", run_id)
        #: Known once the run has been submitted or read through this object.
        self.trace_id = trace_id
        #: By the monotonic clock, a time at which the run had not yet been submitted.
        self.submitted_after: float | None = None
        # Responses use the shared cache, since a caller often makes a new client for each question.
        self._histories = histories or Histories(bus.log)
        self._lock = asyncio.Lock()
        self._world_revision = 0

    @cached_property
    def _history(self) -> History:
        """`read` has its own history, so that polling many runs never replays one."""
        return History(self.bus.log, self.id)

    @property
    def last_read(self) -> Run:
        return self._history.run

    async def exists(self) -> bool:
        if (await self.bus.log.head(self.id))[0]:
            return True
        if waiting := await anext(self.bus.inbox.pending("submit", self.id), None):
            self.trace_id = peek_fields(waiting.data).get("trace_id")
            return True
        if message := await starts_next(self.bus, self.id):
            self.trace_id = message.trace_id
            return True
        # A router may have moved it to the log between those reads.
        return bool((await self.bus.log.head(self.id))[0])

    async def require(self) -> None:
        if self.trace_id is None and not await self.exists():
            embedded = self.bus.embedded
            elsewhere = " Each folder has its own embedded server, unless PLANBUS_HOME names one for all."
            raise BadInput(
                f'There is no run "{self.id}" in namespace "{self.bus.namespace}" of '
                f"{'the embedded server' if embedded else self.bus.address}. "
                f"`planbus runs` lists the ones there are.{elsewhere if embedded else ''}"
            )

    async def read(self) -> Run:
        await self.require()
        async with self._lock:
            advanced = await self._history.catch_up()
        run = self._history.run
        if not (advanced or run.end):
            await self._raise_if_purged()
        self.raise_if_deleted(run)
        self.trace_id = run.trace_id = run.trace_id or self.trace_id or ""
        return run

    async def read_with_submission(self) -> tuple[Run, m.Submit]:
        """The run, and its submission even if no router has read that yet."""
        # The inbox first: a submission leaves it only once it is in the log.
        waiting = await anext(self.bus.inbox.pending("submit", self.id), None)
        run = await self.read()
        if run.phase is Phase.NEW and waiting:
            payload = (await self.bus.codec.decode(waiting.data, m.Envelope)).payload
            if isinstance(payload, m.Submit):
                return run, payload
        return run, run.submission

    def raise_if_deleted(self, run: Run) -> None:
        if run.deleted_by is not None:
            raise BadInput(f'Run "{self.id}" was deleted by {run.deleted_by}, and its id is still taken.')

    async def _raise_if_purged(self) -> None:
        """Without this check, a run that retention has removed would look as if it had not started."""
        if not await self.exists():
            raise BadInput(f'Run "{self.id}" is gone: it was deleted, or its retention period has passed.')

    async def status(self) -> Report:
        report = report_of(await self.read())
        if report.status is RunStatus.WAITING and not report.stopping:
            report.stopping = await self.has_queued_cancel()
        elif report.error:
            report.retried_as = (await self.bus.indexes.retries_of([self.id])).get(self.id)
        return report

    async def result(self, timeout: float | None = None) -> Outcome:
        await self.require()
        ended: asyncio.Future[Outcome] = asyncio.get_running_loop().create_future()

        def on_ended(envelope: m.Envelope) -> None:
            if isinstance(envelope.payload, m.Ended) and not ended.done():
                ended.set_result(envelope.payload.outcome)

        # The notification is missed only in an outage, so polls can be rare: thousands may be waiting.
        pause = _POLL_SECONDS
        subscription = await self.bus.notifications.on_outcome(self.id, on_ended)
        # A run that cannot have ended unnoticed needs no first poll.
        polls = self.submitted_after is None or not subscription.silent_since(self.submitted_after)
        deadline = asyncio.timeout(timeout)
        try:
            async with deadline:
                while not ended.done():
                    if polls:
                        with self.bus.ignoring_outages():
                            seq, status = await self.bus.log.head(self.id)
                            has_ended = seq and (status is None or status.ended)
                            if has_ended and not ended.done() and (run := await self.read()).end:
                                return outcome_of(run)
                            if not seq and pause > _POLL_SECONDS and not ended.done():
                                await self._raise_if_purged()
                    polls = True
                    reconnected: asyncio.Future[Any] = self.bus.next_reconnect()
                    await asyncio.wait(
                        [ended, reconnected], timeout=pause, return_when=asyncio.FIRST_COMPLETED
                    )
                    pause = _POLL_SECONDS if reconnected.done() else min(pause * 4, _MAX_POLL_SECONDS)
            return ended.result()
        except TimeoutError:
            if not deadline.expired():
                raise
            raise TimeoutError(
                f'Run "{self.id}" has not ended within {timeout:g} s, and is left as it is. '
                "`planbus explain` says what it waits for, and `planbus agents` who is alive."
            ) from None
        finally:
            await subscription.close()

    async def follow(self) -> AsyncGenerator[tuple[Run, Record | None], None]:
        """Yields (run, record) for every record, and (run, None) whenever it has caught up. Never ends."""
        await self.require()
        history = History(self.bus.log, self.id)
        history.run.trace_id = self.trace_id or ""
        async with Poller(partial(self.bus.notifications.on_record, self.id)) as poller:
            while True:
                with self.bus.ignoring_outages():
                    async for record in history.read_new():
                        self.raise_if_deleted(history.run)
                        yield history.run, record
                    yield history.run, None
                await poller.wait(_POLL_SECONDS)

    async def waits_for_person(self) -> bool:
        """Whether only a person can advance the run: it is waiting, and no message for it is in transit."""
        run = await self.read()
        # Children first: a child's report reaches this run's inbox before the child's own inbox is empty.
        for child in list(run.awaited):
            with contextlib.suppress(BadInput):
                if not await RunClient(self.bus, child).waits_for_person():
                    return False
        if run.watched:
            # A change of the world that no router has seen yet may wake it.
            self._world_revision = self._world_revision or (await self.bus.facts.moment(None)).revision
            if not await self.bus.watches.forwarded_through(self._world_revision):
                return False
        if await anext(self.bus.inbox.pending(None, self.id), None):
            return False
        run = await self.read()
        overdue = run.waits.due(OpenQuestion, time.time()) is not None
        return run.status is RunStatus.WAITING and not overdue

    async def approve_or_deny(
        self,
        question: Question | str | None,
        *,
        approved: bool,
        by: str | None = None,
        reason: str = "",
        args: Mapping[str, Any] | None = None,
    ) -> str:
        """Returns the id of the question."""
        picked = await self._question_id(question)
        verdict = m.Verdict(question=picked, approved=approved, by=user_name(by), reason=str(reason))
        verdict.args = json_mapping("args", args) or None
        await self._respond(verdict)
        return picked

    async def answer(self, question: Question | str, value: Any, *, by: str | None = None) -> None:
        await self._respond(
            m.Reply(
                question=await self._question_id(question),
                value=json_value("answer", value),
                by=user_name(by),
            )
        )

    async def cancel(self, *, by: str | None = None, reason: str = "") -> None:
        await self.require()
        await self.send(m.Cancel(by=user_name(by), reason=str(reason)))

    async def delete(self, *, by: str | None = None) -> None:
        run = await self.read()
        if not run.end or run.calls.in_flight:
            raise BadInput(f'Run "{self.id}" is still active. Cancel it and let its calls end first.')
        try:
            await self.send(m.Delete(by=user_name(by)))
        except StorageFull:
            # No message can reach a router, so free the storage from here. The children go first, since the
            # truncated log no longer names them.
            for child in run.children:
                with contextlib.suppress(BadInput, StorageFull):
                    await RunClient(self.bus, child).delete(by=by)
            if not await self.bus.purger.truncate(self.id):
                raise StorageFull(
                    f'Storage is full, and run "{self.id}" is one record, which needs free storage '
                    "to delete. Delete a longer run first."
                ) from None
            with contextlib.suppress(StorageFull):
                await self.send(m.Delete(by=user_name(by)))

    async def prepare_fork(
        self,
        fork: m.Fork,
        plan: Plan | Mapping[str, Any] | None,
        input: Mapping[str, Any] | None,
        limits: Mapping[str, float] | None,
    ) -> tuple[m.Submit, ForkPreview]:
        await self.require()
        records = [record async for _, record in self.bus.log.read(self.id) if record]
        others = await other_forks(self.bus, records)
        submission, preview = make_fork(records, fork, plan, input, limits, others.effects)
        if isinstance(started := records[0].events[0], RunStarted) and started.submission.thread:
            submission.messages = messages_of(await earlier_entries(self.bus, started.submission.thread))
        await self.bus.registry.refresh()
        if submission_refusal(self.bus, submission):
            # The source's own policy is not allowed any more, so the stored one applies.
            submission.policy = None
        return submission, preview

    async def _question_id(self, question: Question | str | None) -> str:
        if isinstance(question, Question):
            if question.run_id != self.id:
                raise BadInput(f'That question belongs to run "{question.run_id}", not to "{self.id}".')
            return question.id
        if question is not None:
            return str(question)
        run = await self.read()
        pending = [q for q in run.questions.values() if q.kind is QuestionKind.APPROVAL] or list(
            run.questions.values()
        )
        if len(pending) == 1:
            return pending[0].id
        if not pending:
            raise BadInput(f'Run "{self.id}" has no open question. It is {run.status}.')
        raise BadInput(
            f'Run "{self.id}" has {len(pending)} open questions. Name one: {_open_questions(run)}.'
        )

    async def _respond(self, response: m.Verdict | m.Reply) -> None:
        """The first response to a question counts. Repeating it is harmless, and a different one raises."""
        if not await self.exists():
            await self.require()
            await self._raise_if_purged()
        self.raise_if_deleted(run := await self._histories.read(self.id))
        self.trace_id = run.trace_id or self.trace_id
        if question := run.questions.get(response.question):
            if why := response_error(question, response):
                raise BadInput(why)
            if isinstance(response, m.Verdict) and response.approved:
                await self._check_approval(run, question, response)
            if question.expires_at is not None and question.expires_at <= time.time():
                raise BadInput(f'Question "{question.id}" has expired.')
            if not run.stop and await self.has_queued_cancel():
                raise BadInput(f'Run "{self.id}" has been cancelled, though no router has acted on that yet.')
            await self._check_queued_responses(response)
            await self.send(response)
            if not await self.bus.has_router():
                return
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(_CONFIRM_SECONDS):
                    _raise_if_different(await self._wait_until_closed(response.question), response)
        elif closed := run.questions.closed.get(response.question):
            _raise_if_different(closed, response)
        else:
            raise BadInput(
                f'Run "{self.id}" has no question "{response.question}". Open: {_open_questions(run)}.'
            )

    async def _check_approval(self, run: Run, question: Question, verdict: m.Verdict) -> None:
        """The router checks all this too, but can only refuse by asking anew, under another id."""
        registry, asked_at = self.bus.registry, run.waits.of(OpenQuestion)[question.id].asked_at
        why = Approvers(question.approvers, question.requester).refusal(verdict.by)
        if why or verdict.args:
            await registry.refresh()
        if why and any((each.at or 0) > asked_at for each in registry.policies.values()):
            # A policy has changed since, so only the router can tell.
            why = None
        if not why and verdict.args and question.tool:
            pools = visible_pools(run.submission.private, registry.pools)
            if spec := pools.get(pool_of(run.app, question.tool)):
                why = correction_error(spec, (question.args or {}) | verdict.args)
        if why:
            raise BadInput(f'Question "{question.id}" is not approved: {why}.')

    async def _wait_until_closed(self, question: str) -> QuestionClosed:
        pause = _POLL_SECONDS
        async with Poller(partial(self.bus.notifications.on_record, self.id)) as poller:
            while True:
                with self.bus.ignoring_outages():
                    self.raise_if_deleted(run := await self._histories.read(self.id))
                    if closed := run.questions.closed.get(question):
                        return closed
                if await poller.wait(pause := min(pause * 2, _POLL_SECONDS)):
                    pause = _STORING_SECONDS

    async def has_queued_cancel(self) -> bool:
        return await anext(self.bus.inbox.pending("cancel", self.id), None) is not None

    async def _check_queued_responses(self, response: m.Verdict | m.Reply) -> None:
        """While no router is running, an earlier response is still in the inbox."""
        verdict = isinstance(response, m.Verdict)
        async for stored in self.bus.inbox.pending("approval" if verdict else "answer", self.id):
            earlier = peek_fields(stored.data).get("payload") or {}
            if earlier.get("question") == response.question:
                how = ("approved" if earlier.get("approved") else "denied") if verdict else "answered"
                _raise_if_different(msgspec.convert({**earlier, "how": how}, QuestionClosed), response)

    async def send(self, payload: m.Payload, traceparent: str | None = None) -> None:
        envelope = m.wrap(
            payload,
            id=secrets.token_hex(12),
            sender=CLIENT,
            to=ROUTER,
            trace_id=self.trace_id or "",
            run_id=self.id,
        )
        await self.bus.inbox.send(envelope, traceparent)


def _raise_if_different(closed: QuestionClosed, response: m.Verdict | m.Reply) -> None:
    if isinstance(response, m.Verdict):
        if closed.how == "void" and closed.by == response.by:
            raise BadInput(
                f'Question "{closed.question}" is not approved: {closed.reason}. It is asked anew.'
            )
        # The log has only the arguments that differed from the call's.
        given = response.args or {}
        corrects = (closed.args is None) == (not given) and all(
            name in given and same(given[name], value) for name, value in (closed.args or {}).items()
        )
        agrees = corrects and closed.how == ("approved" if response.approved else "denied")
    else:
        agrees = closed.how == "answered" and same(closed.value, response.value)
    if not agrees:
        fate = {"expired": "has expired", "void": "is no longer asked"}.get(closed.how)
        other = ", with other arguments" * (closed.how == "approved" and getattr(response, "approved", False))
        raise BadInput(
            f'Question "{response.question}" {fate or f"was already {closed.how} by {closed.by}{other}"}.'
        )


def _open_questions(run: Run) -> str:
    shown = [f"{q.id} ({q.step or q.kind})" for q in list(run.questions.values())[:10]]
    return ", ".join(shown) + (", …" if len(run.questions) > 10 else "") or "none"

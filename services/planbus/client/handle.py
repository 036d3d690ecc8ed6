"""One run, as a client sees and steers it."""

import asyncio
import contextlib
import getpass
import secrets
import time
from collections.abc import AsyncGenerator, Mapping
from typing import Any

import msgspec

from planbus.client.forks import make_fork
from planbus.client.histories import Histories
from planbus.client.submission import json_value
from planbus.common.json_values import same
from planbus.history.reader import History
from planbus.history.related_forks import other_forks
from planbus.policy.store import submission_refusal
from planbus.runs.questions import response_error
from planbus.runs.state import Run
from planbus.runs.views import outcome_of, report_of
from planbus.world.world import World
from planbus.world.writer import Author
from planbus_bus.bus import Bus
from planbus_bus.encoding.codec import peek_fields
from planbus_bus.stores.inbox import CLIENT, ROUTER
from planbus_schemas import messages as m
from planbus_schemas.codes import QuestionKind, RunStatus
from planbus_schemas.errors import BadInput, StorageFull, Unreachable
from planbus_schemas.events import QuestionClosed, Record
from planbus_schemas.outcomes import ForkPreview, Outcome, Question, Report
from planbus_schemas.plans import Plan

# Broadcasts can be lost, so the log is also looked at this often.
_POLL_SECONDS = 1.0
_LONGEST_POLL_SECONDS = 30.0
_CONFIRM_SECONDS = 5.0
# The word of a record can overtake its storing.
_STORING_SECONDS = 0.005


class RunHandle:
    def __init__(
        self,
        bus: Bus,
        author: Author,
        run_id: str,
        trace_id: str | None = None,
        histories: Histories | None = None,
    ) -> None:
        self._bus = bus
        self._author = author
        self.id = run_id
        #: The keys that belong to this run alone.
        self.world = World(bus.facts, author, run_id)
        #: Known once the run has been submitted or read through this handle.
        self.trace_id = trace_id
        self._history = History(bus.log, run_id)
        self._histories = histories or Histories(bus.log)
        self._lock = asyncio.Lock()
        self._revision = 0

    def __repr__(self) -> str:
        return f"<run {self.id}>"

    async def _exists(self) -> bool:
        if (await self._bus.log.head(self.id))[0]:
            return True
        if waiting := await anext(self._bus.inbox.pending("submit", self.id), None):
            self.trace_id = peek_fields(waiting.data).get("trace_id")
            return True
        # A router may have moved it from the inbox to the log between those two looks.
        return bool((await self._bus.log.head(self.id))[0])

    async def _require(self) -> None:
        if self.trace_id is None and not await self._exists():
            own = self._bus.embedded
            elsewhere = " Each folder has its own embedded server, unless PLANBUS_HOME names one for all."
            raise BadInput(
                f'There is no run "{self.id}" in namespace "{self._bus.subjects.namespace}" of '
                f"{'the embedded server' if own else self._bus.connection.address}. "
                f"`planbus runs` lists the ones there are.{elsewhere if own else ''}"
            )

    async def _read(self) -> Run:
        await self._require()
        async with self._lock:
            moved = await self._history.catch_up()
        run = self._history.run
        if not (moved or run.end):
            await self._refuse_forgotten()
        self._refuse_deleted(run)
        self.trace_id = run.trace_id = run.trace_id or self.trace_id or ""
        return run

    def _refuse_deleted(self, run: Run) -> None:
        if run.deleted_by is not None:
            raise BadInput(f'Run "{self.id}" was deleted by {run.deleted_by}, and its id is still taken.')

    async def _refuse_forgotten(self) -> None:
        """Without this, a run that retention has removed would look as if it had not begun."""
        if not await self._exists():
            raise BadInput(f'Run "{self.id}" is gone: it was deleted, or the policy\'s retention was up.')

    async def status(self) -> Report:
        report = report_of(await self._read())
        if report.status is RunStatus.WAITING and not report.stopping:
            report.stopping = await self._cancelling()
        return report

    async def result(self, timeout: float | None = None) -> Outcome:
        """Wait for the run to end, through questions and restarts. Raises TimeoutError after `timeout`."""
        await self._require()
        ended: asyncio.Future[Outcome] = asyncio.get_running_loop().create_future()

        def hear(envelope: m.Envelope) -> None:
            if isinstance(envelope.payload, m.Ended) and not ended.done():
                ended.set_result(envelope.payload.outcome)

        # The broadcast is missed only in an outage, so polls can be rare: thousands may be waiting.
        pause = _POLL_SECONDS
        subscription = await self._bus.listen(self._bus.subjects.of("outcome", self.id), hear)
        deadline = asyncio.timeout(timeout)
        try:
            async with deadline:
                while not ended.done():
                    with self._through_outages():
                        seq, status = await self._bus.log.head(self.id)
                        over = seq and (status is None or status.ended)
                        if over and not ended.done() and (run := await self._read()).end:
                            return outcome_of(run)
                        if not seq and pause > _POLL_SECONDS and not ended.done():
                            await self._refuse_forgotten()
                    back: asyncio.Future[Any] = self._bus.connection.next_reconnect()
                    await asyncio.wait([ended, back], timeout=pause, return_when=asyncio.FIRST_COMPLETED)
                    pause = _POLL_SECONDS if back.done() else min(pause * 4, _LONGEST_POLL_SECONDS)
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

    def _through_outages(self) -> contextlib.suppress:
        return contextlib.suppress(*([] if self._bus.connection.closed else [Unreachable]))

    async def _follow(self) -> AsyncGenerator[tuple[Run, Record | None], None]:
        """The run after each record from its first on, for ever, and with None each time it is up to date."""
        await self._require()
        history, stirred = History(self._bus.log, self.id), asyncio.Event()
        history.run.trace_id = self.trace_id or ""
        subscription = await self._bus.signal(self._bus.subjects.of("events", self.id), stirred.set)
        try:
            while True:
                stirred.clear()
                with self._through_outages():
                    async for record in history.read_new():
                        self._refuse_deleted(history.run)
                        yield history.run, record
                    yield history.run, None
                with contextlib.suppress(TimeoutError):
                    async with asyncio.timeout(_POLL_SECONDS):
                        await stirred.wait()
        finally:
            await subscription.close()

    async def _parked(self) -> bool:
        """Whether nothing can go on without a person: the run waits, and no word for it is on its way."""
        run = await self._read()
        # Children first: what one has to say is in this run's inbox before its own is empty.
        for child in list(run.awaited):
            with contextlib.suppress(BadInput):
                if not await RunHandle(self._bus, self._author, child)._parked():
                    return False
        if run.watchers:
            # A change of the world that no router has seen yet may wake it.
            self._revision = self._revision or await self.world.revision()
            if not await self._bus.watches.forwarded_through(self._revision):
                return False
        if await anext(self._bus.inbox.pending(None, self.id), None):
            return False
        run = await self._read()
        overdue = bool(run.expiries) and run.expiries[0][0] <= time.time()
        return run.status is RunStatus.WAITING and not overdue

    async def approve(
        self, question: Question | str | None = None, *, by: str | None = None, reason: str = ""
    ) -> None:
        """`question` may be left out where one approval is pending. `by` defaults to the user's name."""
        await self._settle(
            m.Verdict(
                question=await self._pick(question), approved=True, by=user_name(by), reason=str(reason)
            )
        )

    async def deny(
        self, question: Question | str | None = None, *, by: str | None = None, reason: str = ""
    ) -> None:
        await self._settle(
            m.Verdict(
                question=await self._pick(question), approved=False, by=user_name(by), reason=str(reason)
            )
        )

    async def answer(self, question: Question | str, value: Any, *, by: str | None = None) -> None:
        await self._settle(
            m.Reply(question=await self._pick(question), value=json_value("answer", value), by=user_name(by))
        )

    async def cancel(self, *, by: str | None = None, reason: str = "") -> None:
        """Returns once the request is stored. A run that has ended stays as it is."""
        await self._require()
        await self._send(m.Cancel(by=user_name(by), reason=str(reason)))

    async def delete(self, *, by: str | None = None) -> None:
        """Have a router remove an ended run, its children and their own keys. Returns once that is stored."""
        run = await self._read()
        if not run.end or run.flights:
            raise BadInput(f'Run "{self.id}" is still at work. Cancel it, and let its calls end, first.')
        try:
            await self._send(m.Delete(by=user_name(by)))
        except StorageFull:
            # No router could be told, so the room is made from here. Nothing names the children afterwards.
            for child in run.children:
                with contextlib.suppress(BadInput, StorageFull):
                    await RunHandle(self._bus, self._author, child).delete(by=by)
            if not await self._bus.purger.truncate(self.id):
                raise StorageFull(
                    f'Storage is full, and run "{self.id}" is one record, which takes room to delete. '
                    "Delete a longer run first."
                ) from None
            with contextlib.suppress(StorageFull):
                await self._send(m.Delete(by=user_name(by)))

    async def fork(
        self,
        *,
        before: str | None = None,
        version: int | None = None,
        plan: Plan | Mapping[str, Any] | None = None,
        input: Mapping[str, Any] | None = None,
        limits: Mapping[str, float] | None = None,
        run_id: str | None = None,
    ) -> "RunHandle":
        """Start a new run that reuses this one's results. A side effect that it repeats needs an approval.

        The step `before`, and all that depends on it, runs again. With `version`, the fork starts from where
        this run took that version of its plan. `input` and `limits` replace this run's, name by name.
        """
        from planbus.client.client import Client

        submission, _ = await self._forked(m.Fork(self.id, before, version), plan, input, limits)
        return await Client(self._bus, self._author.name)._submit(submission, run_id)

    async def preview_fork(
        self,
        *,
        before: str | None = None,
        version: int | None = None,
        plan: Plan | Mapping[str, Any] | None = None,
        input: Mapping[str, Any] | None = None,
    ) -> ForkPreview:
        """What `fork` would reuse, run and repeat. Nothing starts."""
        return (await self._forked(m.Fork(self.id, before, version), plan, input, None))[1]

    async def _forked(
        self,
        fork: m.Fork,
        plan: Plan | Mapping[str, Any] | None,
        input: Mapping[str, Any] | None,
        limits: Mapping[str, float] | None,
    ) -> tuple[m.Submit, ForkPreview]:
        await self._require()
        records = [record async for _, record in self._bus.log.read(self.id) if record]
        others = await other_forks(self._bus, records)
        submission, preview = make_fork(records, fork, plan, input, limits, others.effects)
        await self._bus.registry.refresh()
        if submission_refusal(self._bus, submission):
            # The policy that is in force applies.
            submission.policy = None
        return submission, preview

    async def _pick(self, question: Question | str | None) -> str:
        if isinstance(question, Question):
            if question.run_id != self.id:
                raise BadInput(f'That question belongs to run "{question.run_id}", not to "{self.id}".')
            return question.id
        if question is not None:
            return str(question)
        run = await self._read()
        pending = [q for q in run.questions.values() if q.kind is QuestionKind.APPROVAL] or list(
            run.questions.values()
        )
        if len(pending) == 1:
            return pending[0].id
        if not pending:
            raise BadInput(f'Run "{self.id}" has no open question. It is {run.status}.')
        raise BadInput(f'Run "{self.id}" has {len(pending)} open questions. Name one: {_listing(run)}.')

    async def _settle(self, word: m.Verdict | m.Reply) -> None:
        """The first word on a question stands. Saying the same again is harmless, and else an error."""
        if not await self._exists():
            await self._require()
            await self._refuse_forgotten()
        self._refuse_deleted(run := await self._histories.read(self.id))
        self.trace_id = run.trace_id or self.trace_id
        if question := run.questions.get(word.question):
            if why := response_error(question, word):
                raise BadInput(why)
            if question.expires_at is not None and question.expires_at <= time.time():
                raise BadInput(f'Question "{question.id}" has expired.')
            if not run.stop and await self._cancelling():
                raise BadInput(f'Run "{self.id}" has been cancelled, though no router has acted on that yet.')
            await self._refuse_rival(word)
            await self._send(word)
            if not await self._bus.has_router():
                return
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(_CONFIRM_SECONDS):
                    _confirm(await self._closing(word.question), word)
        elif closed := run.closed.get(word.question):
            _confirm(closed, word)
        else:
            raise BadInput(f'Run "{self.id}" has no question "{word.question}". Open: {_listing(run)}.')

    async def _closing(self, question: str) -> QuestionClosed:
        stirred, pause = asyncio.Event(), _POLL_SECONDS
        subscription = await self._bus.signal(self._bus.subjects.of("events", self.id), stirred.set)
        try:
            while True:
                stirred.clear()
                with self._through_outages():
                    self._refuse_deleted(run := await self._histories.read(self.id))
                    if closed := run.closed.get(question):
                        return closed
                with contextlib.suppress(TimeoutError):
                    async with asyncio.timeout(pause := min(pause * 2, _POLL_SECONDS)):
                        await stirred.wait()
                        pause = _STORING_SECONDS
        finally:
            await subscription.close()

    async def _cancelling(self) -> bool:
        return await anext(self._bus.inbox.pending("cancel", self.id), None) is not None

    async def _refuse_rival(self, word: m.Verdict | m.Reply) -> None:
        """While no router is running, an earlier word is still in the inbox."""
        verdict = isinstance(word, m.Verdict)
        async for stored in self._bus.inbox.pending("approval" if verdict else "answer", self.id):
            rival = peek_fields(stored.data).get("payload") or {}
            if rival.get("question") == word.question:
                how = ("approved" if rival.get("approved") else "denied") if verdict else "answered"
                _confirm(msgspec.convert({**rival, "how": how}, QuestionClosed), word)

    async def _send(self, payload: m.Payload) -> None:
        envelope = m.wrap(
            payload,
            id=secrets.token_hex(12),
            sender=CLIENT,
            to=ROUTER,
            trace_id=self.trace_id or "",
            run_id=self.id,
        )
        await self._bus.inbox.send(envelope)


def _confirm(closed: QuestionClosed, word: m.Verdict | m.Reply) -> None:
    if isinstance(word, m.Verdict):
        agrees = closed.how == ("approved" if word.approved else "denied")
    else:
        agrees = closed.how == "answered" and same(closed.value, word.value)
    if not agrees:
        fate = {"expired": "has expired", "void": "is no longer asked"}.get(closed.how)
        raise BadInput(f'Question "{word.question}" {fate or f"was already {closed.how} by {closed.by}"}.')


def _listing(run: Run) -> str:
    shown = [f"{q.id} ({q.step or q.kind})" for q in list(run.questions.values())[:10]]
    return ", ".join(shown) + (", …" if len(run.questions) > 10 else "") or "none"


def user_name(by: str | None) -> str:
    try:
        return str(by or getpass.getuser())
    except (KeyError, OSError):
        return "unknown"

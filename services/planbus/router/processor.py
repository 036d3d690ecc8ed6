"""The shell's work on one run: decide, append, send, and only then acknowledge."""

import logging
import secrets
import time
from collections.abc import Callable
from itertools import chain
from typing import NamedTuple

import msgspec

from planbus.history.reader import History
from planbus.history.related_forks import other_forks
from planbus.policy.policy import Policy
from planbus.router.addressing import misaddressed
from planbus.router.cluster_view import ClusterView
from planbus.router.core.commands import SetTimer, commands
from planbus.router.core.decide import Arrival, Decision, abort, decide
from planbus.router.outbox import execute_commands
from planbus.runs.private import hosted, queue_of
from planbus.runs.state import Run
from planbus.runs.transitions import Phase
from planbus.telemetry.decisions import line_for
from planbus.telemetry.logs import LogContext, log_context, log_exception
from planbus.world.reader import last_versions
from planbus_bus.bus import Bus
from planbus_bus.encoding.sharing import SharedValues
from planbus_bus.messaging.direct_calls import DirectCaller
from planbus_bus.stores.inbox import ROUTER
from planbus_bus.stores.runlog import UnreadableLog
from planbus_bus.transport.consumer import Delivery
from planbus_schemas import messages as m
from planbus_schemas.codes import Code, Layer, RunStatus
from planbus_schemas.errors import BadInput
from planbus_schemas.events import (
    FORMAT,
    QuestionClosed,
    Record,
    RunStarted,
    RunStopping,
    TimerSet,
    Withdrawing,
)
from planbus_schemas.names import checked
from planbus_schemas.outcomes import RunError
from planbus_schemas.plans import Limits

log = logging.getLogger("planbus.router")

# Their commands list the run and call its work back, and no later event would repeat them.
_OUTLASTING_THE_END = RunStarted, RunStopping, Withdrawing, QuestionClosed

#: Gives None when calls are to be queued, so that the letters in hand can be acknowledged.
Offering = Callable[[], DirectCaller | None]


class InboxMessage(NamedTuple):
    delivery: Delivery
    arrival: Arrival


def _carrying(arrival: Arrival, payload: m.Payload) -> Arrival:
    return arrival._replace(envelope=msgspec.structs.replace(arrival.envelope, payload=payload))


class RunProcessor:
    """Holds a cached run. The cache may be stale at any moment: only the log's sequence check says."""

    def __init__(
        self,
        bus: Bus,
        deployment: ClusterView,
        run_id: str,
        router: str | None = None,
        shared: SharedValues | None = None,
    ) -> None:
        self._bus = bus
        self._deployment = deployment
        self._run_id = run_id
        self._router = router
        self._history: History | None = None
        #: Its messages are decoded with these too, so that a result that is in the log is read once.
        self.shared = SharedValues() if shared is None else shared

    @property
    def run(self) -> Run | None:
        return self._history.run if self._history else None

    @property
    def worth_keeping(self) -> bool:
        run = self._history.run if self._history else None
        return run is not None and run.phase is not Phase.NEW and (run.end is None or bool(run.flights))

    @property
    def parked(self) -> bool:
        return self._history is not None and self._history.run.status is RunStatus.WAITING

    def queue_of(self, pool: str) -> str:
        return queue_of(self._history.run.submission.private if self._history else None, pool)

    async def handle(self, letters: list[InboxMessage], offering: Offering = lambda: None) -> None:
        arrivals = [letter.arrival for letter in letters]
        kinds = {type(arrival.envelope.payload) for arrival in arrivals}
        if self._history is None and kinds == {m.Tick} and await self._long_over():
            return await self._ack(letters)
        if self._history is None and m.Submit in kinds:
            letters = [letter for letter in letters if not await self._drop_if_spent(letter)]
            if not letters:
                return
            arrivals = [letter.arrival for letter in letters]
        # What a tool is now matters most to a plan and to a call that has waited.
        if kinds != {m.Returned}:
            await self._bus.registry.refresh()
        if self._history is None and isinstance(arrivals[0].envelope.payload, m.Submit):
            # Most likely a new run. If not, the append or the check below says so.
            self._history = History(self._bus.log, self._run_id, self.shared)
        await self._settle(arrivals, min(letter.delivery.stored_at for letter in letters), offering)
        if self._history and self._history.run.phase is Phase.NEW:
            return await self._turn_away(letters)
        if m.Look in kinds and self._history and self._history.run.end:
            # A thawed router may have stored a watch after the end, and each write would cost a replay.
            await self._bus.watches.end(self._run_id)
        for letter in letters:
            if self._history and (why := misaddressed(self._history.run, letter.arrival.envelope)):
                await self._bus.dead_letter(letter.delivery, why)
            else:
                await letter.delivery.ack()

    async def fail(self, error: RunError, submit: m.Envelope | None) -> bool:
        """End the run without reading its messages. False if there was none to end.

        The last record's calls and questions are not sent again: they may be what kills, and the end takes
        them back.
        """
        while True:
            history = History(self._bus.log, self._run_id, self.shared)
            await history.catch_up()
            if history.run.end or not (history.last or submit):
                return False
            if (stop := history.run.stop) and stop.error.code is Code.CANCELLED is not error.code:
                error = RunError(
                    Code.CANCELLED, Layer.ROUTER, f"{stop.error.message.rstrip('.')}. {error.message}"
                )
            policy = self._policy(history, [])
            if last := history.last:
                owed = [event for event in last.events if isinstance(event, _OUTLASTING_THE_END)]
                todo = commands(history.run, owed, Limits())
                # Messages are numbered within a commit, and these are only some of that commit's.
                await execute_commands(self._bus, history.run, f"{last.commit}-owed", todo)
            first = submit or m.wrap(m.Submit(), id="", sender=ROUTER, to=ROUTER, trace_id="", run_id=None)
            decision = abort(history.run, Arrival(first), time.time(), policy, self._deployment, error)
            if await self._commit(history, decision, None):
                await self._send(history, policy, timer_owed=True)
                return True

    async def _long_over(self) -> bool:
        """A succeeded run has nothing in flight, so its leftover timer needs no replay."""
        return (await self._bus.log.head(self._run_id))[1] is RunStatus.SUCCEEDED

    async def _drop_if_spent(self, letter: InboxMessage) -> bool:
        """Retention leaves no trace in the end, so a thawed router could start a run a second time."""
        bus, submission = self._bus, letter.arrival.envelope.payload
        if not isinstance(submission, m.Submit):
            return False
        if submission.parent and letter.arrival.envelope.sender == ROUTER:
            head = (await bus.log.heads([submission.parent.run_id])).get(submission.parent.run_id)
            spent = head is None or head.deleted
        else:
            old = letter.delivery.stored_at < time.time() - self._deployment.grace()
            spent = old and await anext(bus.inbox.pending("submit", self._run_id), None) is None
        if spent:
            await letter.delivery.ack()
        return spent

    async def _settle(self, arrivals: list[Arrival], stored_at: float | None, offering: Offering) -> None:
        """Goes on with the results of offered calls, since only the letters in hand stand for those."""
        crashes, owed, offered = 0, False, False
        while True:
            history = self._history or await self._load()
            # Until the record is stored, the run in memory is ahead of its log.
            self._history = None
            if not offered:
                arrivals = self._with_hosts(history.run, arrivals)
            policy = self._policy(history, arrivals)
            if not offered:
                arrivals = await self._with_facts(history.run, arrivals)
            if history.run.phase is Phase.NEW:
                arrivals = [await self._with_source(arrival) for arrival in arrivals]
            try:
                decision = decide(
                    history.run,
                    arrivals,
                    time.time(),
                    policy,
                    self._deployment,
                    history.question_bytes,
                    in_parts=not offered,
                )
            except MemoryError:
                # Another run may have taken the memory, which only the quarantine can tell.
                raise
            except Exception as error:
                crashes += 1
                log_exception(
                    log, error, "The router's core crashed on run %r.", self._run_id, level=logging.ERROR
                )
                if crashes < 2:
                    continue
                history, cause = await self._load(), f"{type(error).__name__}: {error}"
                why = f"The router could not handle a message of this run: {cause}. This is a bug in planbus."
                fault = RunError(Code.INTERNAL, Layer.ROUTER, why)
                decision = abort(history.run, arrivals[0], time.time(), policy, self._deployment, fault)
            if not await self._commit(history, decision, stored_at):
                # The run may have been deleted since, with its blobs, and its id used again.
                self.shared.clear()
                continue
            offers = None if decision.unread else offering()
            results = await self._send(history, policy, offers, timer_owed=owed) if decision.events else []
            self._history = history
            if decision.unread:
                arrivals, crashes = list(decision.unread), 0
                continue
            if not results:
                return
            owed = owed or any(isinstance(event, TimerSet) for event in decision.events)
            arrivals, stored_at, crashes, offered = list(map(Arrival, results)), None, 0, True

    async def _with_facts(self, run: Run, arrivals: list[Arrival]) -> list[Arrival]:
        """One read serves every look of the turn, and rides on its first message."""
        looks = [each.envelope.payload for each in arrivals if isinstance(each.envelope.payload, m.Look)]
        keys = [key for look in looks for key in look.keys if run.cares_about(key)]
        if not (keys or arrivals[0].facts):
            return arrivals
        facts = await last_versions(self._bus.facts, run.fact_scope, keys) if keys else {}
        return [arrivals[0]._replace(facts=facts), *arrivals[1:]]

    async def _with_source(self, arrival: Arrival) -> Arrival:
        submission = arrival.envelope.payload
        if not (isinstance(submission, m.Submit) and submission.fork):
            return arrival
        theirs = SharedValues()
        theirs.reserve = self.shared.reserve
        try:
            records = self._bus.log.read(checked("run id", submission.fork.run_id), 0, theirs)
            source = [record async for _, record in records if record]
            others = await other_forks(self._bus, source, joining=self._run_id)
            return arrival._replace(source=source, others=others.effects, others_live=others.live)
        except (BadInput, UnreadableLog) as error:
            # With no source the core refuses the fork, which would otherwise be delivered for ever.
            log.warning("The source of fork %r cannot be read: %s", self._run_id, error)
            return arrival

    def _with_hosts(self, run: Run, arrivals: list[Arrival]) -> list[Arrival]:
        """Drops a command's policy where it is refused, and has a new run begin as the command hosts it."""
        if not any(isinstance(arrival.envelope.payload, m.Host) for arrival in arrivals):
            return arrivals
        arrivals = list(arrivals)
        payloads = (arrival.envelope.payload for arrival in arrivals if run.phase is Phase.NEW)
        given = next((each for each in payloads if isinstance(each, m.Submit)), run.submission)
        for index, arrival in enumerate(arrivals):
            host = arrival.envelope.payload
            if (
                isinstance(host, m.Host)
                and host.policy is not None
                and not self._takes_policy(given, arrival)
            ):
                arrivals[index] = _carrying(arrival, m.Host(private=host.private))
        for index, arrival in enumerate(arrivals) if run.phase is Phase.NEW else ():
            if isinstance(submission := arrival.envelope.payload, m.Submit):
                arrivals[index] = _carrying(arrival, self._hosted(submission, arrivals))
        return arrivals

    def _takes_policy(self, given: m.Submit, arrival: Arrival) -> bool:
        submission = self._hosted(given, [arrival])
        try:
            Policy.parse(submission.policy)
        except BadInput:
            return False
        return not self._deployment.policy_refusal(submission)

    def _hosted(self, submission: m.Submit, arrivals: list[Arrival]) -> m.Submit:
        for envelope in (arrival.envelope for arrival in arrivals):
            if isinstance(envelope.payload, m.Host):
                submission = hosted(
                    submission, self._run_id, envelope.payload, inherited=envelope.sender == ROUTER
                )
        return submission

    def _policy(self, history: History, arrivals: list[Arrival]) -> Policy:
        if history.run.phase is not Phase.NEW:
            return self._deployment.policy_for(self._hosted(history.run.submission, arrivals), accepted=True)
        payloads = (arrival.envelope.payload for arrival in arrivals)
        submission = next((each for each in payloads if isinstance(each, m.Submit)), m.Submit())
        return self._deployment.policy_for(submission, accepted=False)

    async def _commit(self, history: History, decision: Decision, stored_at: float | None) -> bool:
        run = history.run
        if not decision.events:
            # A thawed router would otherwise drop a result whose call it has never heard of.
            return (await self._bus.log.head(run.id))[0] == history.seq
        record = Record(
            v=FORMAT,
            commit=secrets.token_hex(8),
            run_id=run.id,
            trace_id=run.trace_id,
            at=decision.at,
            status=run.status,
            events=decision.events,
            router=self._router,
            stored_at=stored_at and round(stored_at, 6),
        )
        if (seq := await self._bus.log.append(record, history.seq, history.shared)) is None:
            return False
        history.appended(seq, record)
        if log.isEnabledFor(logging.INFO):
            with log_context(LogContext("router", run.id, run.trace_id)):
                for line in filter(None, (line_for(run, event) for event in record.events)):
                    log.info("%s", line)
        return True

    async def _load(self) -> History:
        history = History(self._bus.log, self._run_id, self.shared)
        await history.catch_up()
        # Acks are not fenced, so the last writer may have died before it sent anything. No router appends
        # until the last record's commands are stored or answered, so only those can be missing.
        if history.last:
            # Only a record that no stored message led to can have left an earlier one's timer unsent.
            await self._send(history, self._policy(history, []), timer_owed=history.last.stored_at is None)
        return history

    async def _send(
        self, history: History, policy: Policy, offers: DirectCaller | None = None, *, timer_owed: bool
    ) -> list[m.Envelope]:
        run, record = history.run, history.last
        assert record
        limits = policy.limits_for(run.submission.principal, run.submission.limits)
        todo = commands(run, record.events, limits)
        if timer_owed and run.timer_at is not None and (run.flights or not run.end):
            todo = chain(todo, [SetTimer(run.timer_at)])
        return await execute_commands(self._bus, run, record.commit, todo, offers, history.shared)

    async def _ack(self, letters: list[InboxMessage]) -> None:
        for letter in letters:
            await letter.delivery.ack()

    async def _turn_away(self, letters: list[InboxMessage]) -> None:
        """There is no such run, unless its submission has been overtaken or was stored just now."""
        pending = await anext(self._bus.inbox.pending("submit", self._run_id), None)
        early = pending is not None or (await self._bus.log.head(self._run_id))[1] is not None
        for letter in letters:
            if early:
                await letter.delivery.nak(0.2)
            else:
                await self._bus.dead_letter(letter.delivery, f'there is no run "{self._run_id}"')

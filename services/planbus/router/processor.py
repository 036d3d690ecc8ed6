"""Processes one run's inbox messages: decide, append, send, and only then acknowledge."""

import logging
import secrets
import time
from itertools import chain
from typing import NamedTuple

import msgspec

from planbus.history.reader import History
from planbus.history.related_forks import other_forks
from planbus.history.threads import starts_next
from planbus.policy.budgets import NO_BALANCES
from planbus.policy.policy import Policy
from planbus.router import threads
from planbus.router.accounting import LedgerAccount, LedgerView
from planbus.router.addressing import misaddressed
from planbus.router.cluster_view import ClusterView
from planbus.router.core.commands import commands, current_timer
from planbus.router.core.decide import Arrival, Decision, abort, decide
from planbus.router.fact_reads import with_facts
from planbus.router.fast_path import FastPath
from planbus.router.outbox import execute_commands
from planbus.runs.private import hosted, queue_of
from planbus.runs.state import Run
from planbus.runs.transitions import Phase
from planbus.telemetry.decisions import line_for
from planbus.telemetry.logs import LogContext, log_context, log_exception
from planbus_bus.bus import Bus
from planbus_bus.encoding.sharing import SharedValues
from planbus_bus.stores.inbox import ROUTER
from planbus_bus.stores.runlog import UnreadableLog
from planbus_bus.transport.consumer import Delivery
from planbus_schemas import events as e
from planbus_schemas import messages as m
from planbus_schemas.codes import Code, Layer, RunStatus
from planbus_schemas.errors import BadInput
from planbus_schemas.names import checked, thread_of
from planbus_schemas.outcomes import RunError
from planbus_schemas.plans import Limits

log = logging.getLogger("planbus.router")

# The commands of these events index the run and withdraw its work. No later event would repeat them.
_RESENT_ON_FAILURE = e.RunStarted, e.RunStopping, e.Withdrawing, e.QuestionClosed


class InboxMessage(NamedTuple):
    delivery: Delivery
    arrival: Arrival


def _with_payload(arrival: Arrival, payload: m.Payload) -> Arrival:
    return arrival._replace(envelope=msgspec.structs.replace(arrival.envelope, payload=payload))


def _submission_in(arrivals: list[Arrival]) -> m.Submit | None:
    payloads = (arrival.envelope.payload for arrival in arrivals)
    return next((each for each in payloads if isinstance(each, m.Submit)), None)


class RunProcessor:
    """Caches one run. The cache may be stale at any moment: only the log's sequence check can tell."""

    def __init__(
        self,
        bus: Bus,
        cluster: ClusterView,
        run_id: str,
        router: str | None = None,
        shared: SharedValues | None = None,
        ledger: LedgerView | None = None,
    ) -> None:
        self._bus = bus
        self._cluster = cluster
        self._run_id = run_id
        self._router = router
        self._history: History | None = None
        self._ledger = ledger or LedgerView(bus)
        self._account = LedgerAccount(bus, self._ledger)
        #: Also used to decode the run's inbox messages, so that a result that is in the log is read once.
        self.shared = SharedValues() if shared is None else shared

    @property
    def run(self) -> Run | None:
        return self._history.run if self._history else None

    @property
    def worth_keeping(self) -> bool:
        run = self.run
        return bool(run and run.phase is not Phase.NEW and (run.end is None or run.calls.in_flight))

    def queue_of(self, pool: str) -> str:
        return queue_of(self._history.run.submission.private if self._history else None, pool)

    async def handle(self, messages: list[InboxMessage], fast_path: FastPath | None = None) -> None:
        kinds = {type(message.arrival.envelope.payload) for message in messages}
        if self._history is None and kinds == {m.Tick} and await self._already_succeeded():
            return await self._ack(messages)
        if self._history is None and m.Submit in kinds:
            messages = [message for message in messages if not await self._drop_if_expired(message)]
            if not messages:
                return
        arrivals = [message.arrival for message in messages]
        # Current tool definitions matter most to a new plan and to a call that has waited, not to a result.
        if kinds != {m.Returned}:
            await self._bus.registry.refresh()
        first = arrivals[0].envelope.payload
        if self._history is None and isinstance(first, m.Submit) and not self._has_budgets(first):
            # Most likely a new run, so skip the load. If it is not, `_commit` fails its sequence check.
            self._history = History(self._bus.log, self._run_id, self.shared)
        stored_at = min(message.delivery.stored_at for message in messages)
        history = await self._decide_and_commit(arrivals, stored_at, fast_path)
        # These results are not stored yet, so the inbox messages stay unacknowledged until they are.
        while fast_path and (results := await fast_path.outcomes(history.run)):
            history = await self._decide_and_commit(list(map(Arrival, results)), None, fast_path)
        if fast_path and history.last:
            await fast_path.finish(history.run, history.last.commit)
        if history.run.phase is Phase.NEW:
            return await self._reject_unknown_run(messages)
        if m.Look in kinds and history.run.end:
            # A router that was paused may have stored a watch after the end. Each write would cost a replay.
            await self._bus.watches.end(self._run_id)
        for message in messages:
            if why := misaddressed(history.run, message.arrival.envelope):
                await self._bus.dead_letters.reject(message.delivery, why)
            else:
                await message.delivery.ack()

    def _has_budgets(self, submission: m.Submit) -> bool:
        """A repeated submission must not reserve for a second run."""
        return bool(self._cluster.policy_for(submission, accepted=False).budgets)

    async def fail(self, error: RunError, submit: m.Envelope | None) -> bool:
        """Ends the run without reading its messages. Returns False if there was no run to end.

        The last record's calls and questions are not sent again: they may be what kills routers, and the end
        withdraws them.
        """
        while True:
            history = await History.load(self._bus.log, self._run_id, self.shared)
            if history.run.end or not (history.last or submit):
                return False
            if (stop := history.run.stop) and stop.error.code is Code.CANCELLED is not error.code:
                message = f"{stop.error.message.rstrip('.')}. {error.message}"
                error = RunError(Code.CANCELLED, Layer.ROUTER, message)
            policy = self._policy(history, [])
            if last := history.last:
                unsent = [event for event in last.events if isinstance(event, _RESENT_ON_FAILURE)]
                todo = commands(history.run, unsent, Limits())
                # Message ids are numbered within a commit. A subset of its commands needs its own prefix, or
                # the server would drop some as duplicates.
                await execute_commands(self._bus, history.run, f"{last.commit}-owed", todo)
            first = submit or m.wrap(m.Submit(), id="", sender=ROUTER, to=ROUTER, trace_id="", run_id=None)
            decision = abort(history.run, Arrival(first), time.time(), policy, self._cluster, error)
            if await self._commit(history, decision, None):
                await self._send(history, policy, timer_owed=True)
                return True

    async def _already_succeeded(self) -> bool:
        """A succeeded run has nothing in flight, so its leftover timer needs no replay."""
        if thread_of(self._run_id):
            # Its next run may yet have to be started.
            return False
        return (await self._bus.log.head(self._run_id))[1] is RunStatus.SUCCEEDED

    async def _drop_if_expired(self, message: InboxMessage) -> bool:
        """Retention leaves no trace of a run, so a router that was paused could start it again."""
        bus, submission = self._bus, message.arrival.envelope.payload
        if not isinstance(submission, m.Submit):
            return False
        if submission.parent and message.arrival.envelope.sender == ROUTER:
            head = (await bus.log.heads([submission.parent.run_id])).get(submission.parent.run_id)
            expired = head is None or head.deleted
        elif submission.thread and message.arrival.envelope.sender == ROUTER:
            expired = await threads.is_outdated(bus, self._run_id, submission.thread)
        else:
            old = message.delivery.stored_at < time.time() - self._cluster.grace()
            expired = old and not await bus.inbox.has_submission(self._run_id)
        if expired:
            await message.delivery.ack()
        return expired

    async def _decide_and_commit(
        self, arrivals: list[Arrival], stored_at: float | None, fast_path: FastPath | None
    ) -> History:
        """`stored_at` is when the oldest arrival reached the inbox, or None if they did not come from it."""
        crashes, from_inbox = 0, stored_at is not None
        while True:
            if fast_path:
                fast_path.release()
            history = self._history or await self._load()
            # Until the record is stored, the run in memory is ahead of its log.
            self._history = None
            if from_inbox:
                arrivals = self._with_hosts(history.run, arrivals)
            policy = self._policy(history, arrivals)
            if from_inbox:
                arrivals = await self._with_facts(history.run, arrivals)
            if history.run.phase is Phase.NEW:
                arrivals = [await self._with_source(arrival) for arrival in arrivals]
            run, size = history.run, history.question_bytes
            submission = (run.phase is Phase.NEW and _submission_in(arrivals)) or run.submission
            link, requests = submission.thread, len(run.usage.requests)
            waiting = await threads.waiting_messages(self._bus, run, link) if link else ()
            balances = (
                await self._account.balances(run, submission, policy) if policy.budgets else NO_BALANCES
            )
            try:
                decision = decide(
                    run,
                    arrivals,
                    time.time(),
                    policy,
                    self._cluster,
                    size,
                    in_parts=True,
                    waiting=waiting,
                    balances=balances,
                    slots=fast_path,
                )
            except MemoryError:
                # Another run may have taken the memory. Only the quarantine can find out.
                raise
            except Exception as error:
                crashes += 1
                message = "The router's core crashed on run %r."
                log_exception(log, error, message, self._run_id, level=logging.ERROR)
                if crashes < 2:
                    continue
                history, cause = await self._load(), f"{type(error).__name__}: {error}"
                why = f"The router could not handle a message of this run: {cause}. This is a bug in planbus."
                fault = RunError(Code.INTERNAL, Layer.ROUTER, why)
                decision = abort(history.run, arrivals[0], time.time(), policy, self._cluster, fault)
            reserves = balances.each and len(history.run.usage.requests) > requests
            if reserves and not await self._account.reserve(history.run, history.records + 1, balances):
                continue
            if not await self._commit(history, decision, stored_at):
                # The run may have been deleted since, with its blobs, and its id used again.
                self.shared.clear()
                continue
            if decision.events:
                await self._send(history, policy, fast_path)
            self._history = history
            if not decision.unread:
                return history
            arrivals, crashes = list(decision.unread), 0

    async def _with_facts(self, run: Run, arrivals: list[Arrival]) -> list[Arrival]:
        """Does all fact reads of the turn at once, and attaches the facts to its first message."""
        reads = [each.envelope.payload for each in arrivals if isinstance(each.envelope.payload, m.Look)]
        keys = [key for read in reads for key in read.keys if run.cares_about(key)]
        if not (keys or arrivals[0].facts):
            return arrivals
        return [await with_facts(arrivals[0], self._bus.facts, run, keys), *arrivals[1:]]

    async def _with_source(self, arrival: Arrival) -> Arrival:
        submission = arrival.envelope.payload
        if not (isinstance(submission, m.Submit) and submission.fork):
            return arrival
        source_values = SharedValues()
        source_values.reserve = self.shared.reserve
        try:
            records = self._bus.log.read(checked("run id", submission.fork.run_id), 0, source_values)
            source = [record async for _, record in records if record]
            others = await other_forks(self._bus, source, joining=self._run_id)
            return arrival._replace(source=source, others=others.effects, others_live=others.live)
        except (BadInput, UnreadableLog) as error:
            # With no source the core refuses the fork, which would otherwise be delivered for ever.
            log.warning("The source of fork %r cannot be read: %s", self._run_id, error)
            return arrival

    def _with_hosts(self, run: Run, arrivals: list[Arrival]) -> list[Arrival]:
        """Strips refused policies from `Host` messages, and applies the messages to a new submission."""
        if not any(isinstance(arrival.envelope.payload, m.Host) for arrival in arrivals):
            return arrivals
        arrivals = list(arrivals)
        first = (run.phase is Phase.NEW and _submission_in(arrivals)) or run.submission
        for index, arrival in enumerate(arrivals):
            host = arrival.envelope.payload
            if isinstance(host, m.Host) and host.policy is not None and self._refuses_policy(first, arrival):
                arrivals[index] = _with_payload(arrival, m.Host(private=host.private))
        for index, arrival in enumerate(arrivals) if run.phase is Phase.NEW else ():
            if isinstance(submission := arrival.envelope.payload, m.Submit):
                arrivals[index] = _with_payload(arrival, self._hosted(submission, arrivals))
        return arrivals

    def _refuses_policy(self, submission: m.Submit, host: Arrival) -> bool:
        submission = self._hosted(submission, [host])
        try:
            Policy.parse(submission.policy)
        except BadInput:
            return True
        return bool(self._cluster.policy_refusal(submission))

    def _hosted(self, submission: m.Submit, arrivals: list[Arrival]) -> m.Submit:
        for envelope in (arrival.envelope for arrival in arrivals):
            if isinstance(envelope.payload, m.Host):
                inherited = envelope.sender == ROUTER
                submission = hosted(submission, self._run_id, envelope.payload, inherited=inherited)
        return submission

    def _policy(self, history: History, arrivals: list[Arrival]) -> Policy:
        if history.run.phase is not Phase.NEW:
            return self._cluster.policy_for(self._hosted(history.run.submission, arrivals), accepted=True)
        return self._cluster.policy_for(_submission_in(arrivals) or m.Submit(), accepted=False)

    async def _commit(self, history: History, decision: Decision, stored_at: float | None) -> bool:
        run = history.run
        if not decision.events:
            # A router with a stale cache would otherwise drop the result of a call that it does not know.
            return (await self._bus.log.head(run.id))[0] == history.seq
        record = e.Record(
            v=e.FORMAT,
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
        history = await History.load(self._bus.log, self._run_id, self.shared)
        self._account = LedgerAccount(self._bus, self._ledger)
        # Acks are not fenced, so the last writer may have died before it sent anything. No router appends
        # until the last record's commands are stored or answered, so only those can be missing.
        if history.last:
            # A record with no `stored_at` came from the fast path, which may not have stored the run's timer.
            await self._send(history, self._policy(history, []), timer_owed=history.last.stored_at is None)
        return history

    async def _send(
        self, history: History, policy: Policy, fast_path: FastPath | None = None, *, timer_owed: bool = False
    ) -> None:
        """Executes the last record's commands."""
        run, record = history.run, history.last
        assert record
        limits = policy.limits_for(run.submission.principal, run.submission.limits)
        todo = commands(run, record.events, limits)
        if timer_owed:
            todo = chain(todo, current_timer(run))
        execute = fast_path.execute_commands if fast_path else execute_commands
        await execute(self._bus, run, record.commit, todo, history.shared)
        if policy.budgets or run.usage.own_prices:
            await self._account.settle(history, policy)

    async def _ack(self, messages: list[InboxMessage]) -> None:
        for message in messages:
            await message.delivery.ack()

    async def _reject_unknown_run(self, messages: list[InboxMessage]) -> None:
        """There is no such run, unless its submission has been overtaken or was stored just now."""
        bus = self._bus
        queued = await starts_next(bus, self._run_id) or await bus.inbox.has_submission(self._run_id)
        early = queued or (await bus.log.head(self._run_id))[1]
        for message in messages:
            if early:
                await message.delivery.nak(0.2)
            else:
                await bus.dead_letters.reject(message.delivery, f'there is no run "{self._run_id}"')

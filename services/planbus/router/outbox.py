"""Executes the commands that follow from a record.

Every message has an id, so executing the same commands again stores nothing new.
"""

import asyncio
import logging
from collections.abc import Iterable
from itertools import islice
from typing import assert_never

import msgspec

from planbus.history.reader import History
from planbus.history.threads import earlier_entries
from planbus.policy.key_acl import visible_facts
from planbus.router import threads
from planbus.router.core import commands as c
from planbus.router.core import parent_link
from planbus.router.core.disputes import is_open_to
from planbus.router.withdrawals import probe, tenant_of, withdraw
from planbus.runs.private import queue_of
from planbus.runs.state import Run
from planbus.runs.views import state_of
from planbus.telemetry.spans import traceparent_of
from planbus.world.forks import copy_own_keys
from planbus.world.reader import read_facts
from planbus.world.world import World
from planbus.world.writer import Author
from planbus_bus.bus import Bus
from planbus_bus.encoding.sharing import SharedValues
from planbus_bus.stores.inbox import CLIENT, ROUTER
from planbus_bus.stores.placement import Request
from planbus_bus.stores.watches import Watch
from planbus_bus.transport.jetstream import Outgoing
from planbus_schemas import messages as m
from planbus_schemas.errors import BadInput, StaleWrite
from planbus_schemas.facts import MAX_KEY_LENGTH
from planbus_schemas.outcomes import Outcome, Question, Summary

log = logging.getLogger("planbus.router")

_BYTES_AT_ONCE = 8 << 20
_RUNS_AT_ONCE = 32


async def execute_commands(
    bus: Bus, run: Run, commit: str, commands: Iterable[c.Command], shared: SharedValues | None = None
) -> None:
    """Returns once every message is stored."""
    outbox = Outbox(bus, run, commit, SharedValues() if shared is None else shared)
    await outbox.collect(commands)
    await outbox.flush()


def from_router(payload: m.Payload, id: str, trace_id: str, run_id: str, to: str = ROUTER) -> m.Envelope:
    return m.wrap(payload, id=id, sender=ROUTER, to=to, trace_id=trace_id, run_id=run_id)


class Outbox:
    """The messages of one record, collected so that most of them are stored in one batch."""

    def __init__(self, bus: Bus, run: Run, commit: str, shared: SharedValues) -> None:
        self.bus, self.run = bus, run
        self._commit, self._shared = commit, shared
        self.timer: c.SetTimer | None = None
        self._batch: list[Outgoing] = []
        self._requests: list[Request] = []
        self._batch_bytes = 0
        self._to_runs: dict[str, list[c.SendToRun]] = {}
        self._to_poll: list[str] = []
        self._to_unindex: list[str] = []
        self._ended: m.Envelope | None = None
        self._syncs_thread = self._advances_thread = False

    async def collect(self, commands: Iterable[c.Command]) -> None:
        """Executes at once the commands that must precede the batch, and keeps the rest for `flush`."""
        bus, run = self.bus, self.run
        for number, command in enumerate(commands):
            if self._batch_bytes > _BYTES_AT_ONCE:
                await self._store_batch()
            match command:
                case c.Send():
                    await self._add_request(command)
                case c.SendDirectly():
                    self.send_directly(command)
                case c.Probe():
                    for report in await probe(bus, run, command):
                        self._batch.append(await bus.inbox.message(report))
                case c.SetTimer():
                    self.timer = command
                case c.SendToRun():
                    self._to_runs.setdefault(command.run_id, []).append(command)
                case c.PollChild():
                    self._to_poll.append(command.child)
                case c.SyncThread():
                    self._syncs_thread = True
                case c.AdvanceThread():
                    self._advances_thread = True
                case c.Withdraw():
                    await self._add_to_inbox(await withdraw(bus, run, command), number)
                case m.Interrupt():
                    interrupt = self.wrap(command, f"{self._commit}-{number}", "broadcast")
                    await bus.notifications.publish(interrupt)
                case c.Watch():
                    await self._store_watches(command.keys)
                    await self._add_to_inbox(m.Look(keys=command.keys), number)
                case c.Unwatch(keys=None):
                    await bus.watches.end(run.id)
                case c.Unwatch():
                    await bus.watches.remove(run.id, command.keys or [], run.fact_waits.generation)
                case c.CopyKeys():
                    await copy_own_keys(bus.facts, command.source, run.id, command.reused)
                case c.ResolveDispute():
                    await _resolve_dispute(bus, run, command)
                case c.Purge():
                    await self._send_to_runs()
                    await bus.purger.purge(run.id)
                case Summary():
                    self._batch.append(bus.indexes.run_message(command))
                case Question():
                    asked = self.wrap(m.Asked(question=command), f"{run.nonce}-{command.id}", CLIENT)
                    self._add(await bus.indexes.question_message(asked, self._shared))
                case c.UnindexQuestion():
                    self._to_unindex.append(command.question)
                case Outcome():
                    self._ended = self.wrap(m.Ended(outcome=command), f"{run.nonce}-ended", CLIENT)
                case _:
                    assert_never(command)

    async def flush(self) -> None:
        bus, run = self.bus, self.run
        if self.timer:
            self._batch.append(await self._timer_message(self.timer))
        if self._batch or self._requests:
            await self._store_batch()
        if self._to_runs:
            await self._send_to_runs()
        for child in self._to_poll:
            if report := await _poll_child(bus, run.id, child):
                await bus.inbox.send(self.wrap(report, f"{self._commit}-{child}"))
        if self._to_unindex:
            await asyncio.gather(*(bus.indexes.close_question(run.id, each) for each in self._to_unindex))
        # After the withdrawals, since a message's entry tells its sender that it has had its effect.
        if self._syncs_thread:
            await threads.sync(bus, run)
        if self._ended:
            await bus.notifications.publish(self._ended)
        if self._advances_thread and run.submission.thread:
            await threads.advance(bus, run.submission.thread.id)

    def send_directly(self, command: c.SendDirectly) -> None:
        """The fast path overrides this. Any other router leaves the call to the run's watchdog."""

    async def _timer_message(self, timer: c.SetTimer) -> Outgoing:
        return await self.bus.timers.tick_message(self.wrap(m.Tick(at=timer.at), f"{self._commit}-timer"))

    def wrap(self, payload: m.Payload, id: str, to: str = ROUTER, reply_to: str | None = None) -> m.Envelope:
        trace, run_id = self.run.trace_id, self.run.id
        return m.wrap(payload, id=id, sender=ROUTER, to=to, trace_id=trace, run_id=run_id, reply_to=reply_to)

    def _add(self, message: Outgoing) -> None:
        self._batch.append(message)
        self._batch_bytes += len(message.data)

    async def _add_to_inbox(self, payload: m.Payload, number: int) -> None:
        self._batch.append(await self.bus.inbox.message(self.wrap(payload, f"{self._commit}-{number}")))

    async def _add_request(self, command: c.Send) -> None:
        bus, run, body = self.bus, self.run, command.request
        queue = queue_of(run.submission.private, command.pool)
        await bus.calls.limit(queue, command.concurrency)
        reply_to = bus.inbox.subject("result" if isinstance(body, m.Call) else "intent", command.pool, run.id)
        if isinstance(body, m.Consult) and queue == command.pool:
            body = await _attach_state(bus, run, command.pool, body)
        envelope = self.wrap(body, body.id, command.pool, reply_to)
        message = await bus.calls.message(envelope, traceparent_of(run, body.id), self._shared, queue)
        limits, paused = (command.quotas, command.concurrency, body.rate), bus.registry.pause_of(queue)
        self._requests.append(Request(message, queue, tenant_of(run), run.id, *limits, paused is not None))
        self._batch_bytes += len(message.data)

    async def _store_batch(self) -> None:
        await self.bus.calls.placement.store(self._requests, self._batch)
        self._requests, self._batch, self._batch_bytes = [], [], 0

    async def _store_watches(self, keys: Iterable[str]) -> None:
        run, valid = self.run, (key for key in keys if len(key) <= MAX_KEY_LENGTH)
        watches = (
            Watch(1, key, run.id, run.trace_id, run.fact_scope, run.fact_waits.generation) for key in valid
        )
        await self.bus.store_all([self.bus.watches.message(watch) for watch in watches])

    async def _send_to_runs(self) -> None:
        """Each run gets its messages in order: a cancel before its submission would be dead-lettered."""
        run, pending = self.run, self._to_runs

        async def send(commands: list[c.SendToRun]) -> None:
            for each in commands:
                envelope = from_router(each.payload, each.name, run.trace_id, each.run_id)
                # A child run's submission is named after the call that starts it.
                starts = isinstance(each.payload, m.Submit)
                await self.bus.inbox.send(envelope, traceparent_of(run, each.name) if starts else None)

        while pending:
            await asyncio.gather(*(send(pending.pop(each)) for each in list(islice(pending, _RUNS_AT_ONCE))))


async def _attach_state(bus: Bus, run: Run, pool: str, request: m.Consult) -> m.Consult:
    """Adds the run's state to the request, if its planner does not read the run's log."""
    if (patterns := bus.registry.needs_state.get(pool)) is None:
        return request
    state = state_of(run, bus.registry.pools, None, await earlier_entries(bus, run.submission.thread))
    store = visible_facts(bus.facts, run.submission.world)
    try:
        facts = await read_facts(store, run.fact_scope, run.assumed(), patterns)
    except BadInput as error:
        log.warning("%s gets only the facts that its plan assumes: %s", pool, error)
        facts = await read_facts(store, run.fact_scope, run.assumed())
    state.facts = {key: fact for key, fact in facts.items() if fact}
    plan, model = (
        run.planning.proposal[0] if run.planning.proposal else None,
        run.planning.consult.model if run.planning.consult else None,
    )
    return msgspec.structs.replace(request, state=state, plan=plan, model=model)


async def _poll_child(bus: Bus, parent: str, child: str) -> m.ChildReport | None:
    """The final report of a child that has ended, an empty one if it is lost, and None while it runs."""
    # The inbox first: a submission leaves it only once it is in the log.
    if await bus.inbox.has_submission(child):
        return None
    if (status := (await bus.log.head(child))[1]) and not status.ended:
        return None
    run = (await History.load(bus.log, child)).run
    link = run.submission.parent
    if run.deleted_by is None and not run.history_lost and link and link.run_id == parent:
        return parent_link.report(run)
    return m.ChildReport(child=child)


async def _resolve_dispute(bus: Bus, run: Run, command: c.ResolveDispute) -> None:
    dispute = command.dispute
    world = World(bus.facts, Author(ROUTER, lambda: run.trace_id, run.id), dispute.scope)
    fact = await bus.facts.get(dispute.scope, dispute.key)
    if fact is None or not is_open_to(run.id, dispute, fact):
        # This is a repeat, or a newer belief has a dispute of its own.
        return
    try:
        await world.settle(dispute.key, command.value, reason=command.reason, expect_version=fact.version)
    except StaleWrite:
        pass
    except BadInput as error:
        log.warning("The answer of run %r does not settle its dispute: %s", run.id, error)

"""Carries out the core's commands."""

import asyncio
import logging
import time
from collections.abc import Iterable
from itertools import islice

from planbus.history.reader import History
from planbus.router.briefing import attach_state
from planbus.router.core import parent_link
from planbus.router.core.commands import (
    Command,
    CopyKeys,
    Erase,
    PollChild,
    ResolveDispute,
    Send,
    SendToRun,
    SetTimer,
    UnindexQuestion,
    Unwatch,
    Watch,
    Withdraw,
)
from planbus.router.core.disputes import is_open_to
from planbus.runs.private import queue_of
from planbus.runs.state import Run
from planbus.telemetry.ids import traceparent_of
from planbus.world.forks import copy_own_keys
from planbus.world.keys import MAX_KEY_LENGTH
from planbus.world.world import World
from planbus.world.writer import Author
from planbus_bus.bus import Bus
from planbus_bus.encoding.sharing import SharedValues
from planbus_bus.messaging.direct_calls import DirectCall, DirectCaller
from planbus_bus.stores.inbox import CLIENT, ROUTER
from planbus_bus.stores.watches import Watch as Watching
from planbus_bus.transport.jetstream import Outgoing
from planbus_schemas import messages as m
from planbus_schemas.errors import BadInput, StaleWrite
from planbus_schemas.outcomes import Outcome, Question, Summary

log = logging.getLogger("planbus.router")

# The results of offers are stored nowhere else, so one turn must check them all against their `expect`.
_MOST_CHECKED_OFFERS = 8
_BYTES_AT_ONCE = 8 << 20
_RUNS_AT_ONCE = 32


async def execute_commands(
    bus: Bus,
    run: Run,
    commit: str,
    commands: Iterable[Command],
    offers: DirectCaller | None = None,
    shared: SharedValues | None = None,
) -> list[m.Envelope]:
    """Returns once all is stored. Every message has an id, so that a repeat stores nothing new.

    The calls that were answered as `offers` are not: their results are returned, for the next record.
    The timer is then left to that record too, since the run may end before it is needed.
    """

    def wrap(payload: m.Payload, name: str, to: str, reply_to: str | None = None) -> m.Envelope:
        return m.wrap(
            payload, id=name, sender=ROUTER, to=to, trace_id=run.trace_id, run_id=run.id, reply_to=reply_to
        )

    async def tick(at: float) -> Outgoing:
        envelope = wrap(m.Tick(at=at), f"{commit}-timer", ROUTER)
        if at <= time.time():
            # The server would take a quarter of a second to fire it.
            return await bus.inbox.message(envelope)
        await bus.timers.wait_for_capacity(data := await bus.codec.encode(envelope))
        return bus.timers.message(run.id, envelope.id, at, data)

    stored: list[Outgoing] = []
    offered: list[DirectCall] = []
    size = checked = 0
    shared = SharedValues() if shared is None else shared
    retracted: list[str] = []
    told: dict[str, list[SendToRun]] = {}
    sought: list[str] = []
    ended: m.Envelope | None = None
    timer: SetTimer | None = None
    for number, command in enumerate(commands):
        if size > _BYTES_AT_ONCE:
            await bus.js.store_all(stored)
            stored, size = [], 0
        if isinstance(command, Send):
            is_call = isinstance(command.request, m.Call)
            queue = queue_of(run.submission.private, command.pool)
            await bus.calls.limit(queue, command.concurrency)
            reply_to = bus.inbox.subject("result" if is_call else "intent", command.pool, run.id)
            body = command.request
            if isinstance(body, m.Consult) and queue == command.pool:
                body = await attach_state(bus, run, command.pool, body)
            request = wrap(body, body.id, command.pool, reply_to)
            message = await bus.calls.message(request, traceparent_of(run, body.id), shared, queue)
            if offers and _may_be_offered(command) and offers.accepts(queue, message):
                checked += (checks := run.flights[body.id].task.step.expect is not None)
                if not checks or checked <= _MOST_CHECKED_OFFERS:
                    offered.append(DirectCall(request, message, queue))
                    continue
            stored.append(message)
            size += len(message.data)
        elif isinstance(command, SendToRun):
            told.setdefault(command.run_id, []).append(command)
        elif isinstance(command, PollChild):
            sought.append(command.child)
        elif isinstance(command, SetTimer):
            timer = command
        elif isinstance(command, Withdraw):
            report = await _withdraw(bus, run.id, command)
            stored.append(await bus.inbox.message(wrap(report, f"{commit}-{number}", ROUTER)))
        elif isinstance(command, m.Interrupt):
            await bus.broadcast(
                bus.subjects.of("interrupt", run.id), wrap(command, f"{commit}-{number}", "broadcast")
            )
        elif isinstance(command, Watch):
            watches = [Watching(1, key, run.id, run.trace_id, run.fact_scope) for key in command.keys]
            await bus.js.store_all(
                [bus.watches.message(watch) for watch in watches if len(watch.key) <= MAX_KEY_LENGTH]
            )
            stored.append(
                await bus.inbox.message(wrap(m.Look(keys=command.keys), f"{commit}-{number}", ROUTER))
            )
        elif isinstance(command, CopyKeys):
            await copy_own_keys(bus.facts, command.source, run.id, command.reused)
        elif isinstance(command, Unwatch):
            await bus.watches.end(run.id)
        elif isinstance(command, ResolveDispute):
            await _settle(bus, run, command)
        elif isinstance(command, Erase):
            await _tell(bus, run, told)
            await bus.purger.purge(run.id)
        elif isinstance(command, Summary):
            stored.append(bus.indexes.run_message(command))
        elif isinstance(command, Question):
            asked = wrap(m.Asked(question=command), f"{run.nonce}-{command.id}", CLIENT)
            subject = bus.indexes.question_subject(run.id, command.id)
            stored.append(Outgoing(subject, await bus.codec.encode(asked, shared), {"Nats-Msg-Id": asked.id}))
            size += len(stored[-1].data)
        elif isinstance(command, UnindexQuestion):
            retracted.append(command.question)
        elif isinstance(command, Outcome):
            ended = wrap(m.Ended(outcome=command), f"{run.nonce}-ended", CLIENT)
    round_ = await offers.send(offered) if offers and offered else None
    if timer and not round_:
        stored.append(await tick(timer.at))
    if stored:
        await bus.js.store_all(stored)
    if told:
        await _tell(bus, run, told)
    for child in sought:
        if news := await _seek(bus, run.id, child):
            await bus.inbox.send(wrap(news, f"{commit}-{child}", ROUTER))
    if retracted:
        await asyncio.gather(*(bus.indexes.close_question(run.id, question) for question in retracted))
    if ended:
        await bus.broadcast(bus.subjects.of("outcome", run.id), ended)
    if round_ is None:
        return []
    await round_.finished
    if timer and not round_.results:
        round_.to_queue.append(await tick(timer.at))
    if round_.to_queue:
        await bus.js.store_all(round_.to_queue)
    return round_.results


def _may_be_offered(send: Send) -> bool:
    """A policy's concurrency is held by the queue."""
    call = send.request
    free = isinstance(call, m.Call) and call.effect == "read" and call.idempotent and call.rate is None
    return free and send.concurrency is None


async def _tell(bus: Bus, run: Run, told: dict[str, list[SendToRun]]) -> None:
    """Empties `told`. Each run gets its messages in order: a cancel for no run would be set aside."""

    async def send(messages: list[SendToRun]) -> None:
        for each in messages:
            envelope = m.wrap(
                each.payload,
                id=each.name,
                sender=ROUTER,
                to=ROUTER,
                trace_id=run.trace_id,
                run_id=each.run_id,
            )
            # A child run's submission is named after the call that starts it.
            starts = isinstance(each.payload, m.Submit)
            await bus.inbox.send(envelope, traceparent_of(run, each.name) if starts else None)

    while told:
        await asyncio.gather(*(send(told.pop(run_id)) for run_id in list(islice(told, _RUNS_AT_ONCE))))


async def _seek(bus: Bus, parent: str, child: str) -> m.ChildReport | None:
    # The inbox first: a submission leaves it only once it is in the log.
    if await anext(bus.inbox.pending("submit", child), None):
        return None
    if (status := (await bus.log.head(child))[1]) and not status.ended:
        return None
    history = History(bus.log, child)
    await history.catch_up()
    found, its = history.run, history.run.submission.parent
    if found.deleted_by is None and not found.history_lost and its and its.run_id == parent:
        return parent_link.report(found)
    return m.ChildReport(child=child)


async def _settle(bus: Bus, run: Run, command: ResolveDispute) -> None:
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


async def _withdraw(bus: Bus, run_id: str, command: Withdraw) -> m.Withdrawal:
    won = await asyncio.gather(*(bus.claims.withdraw(pool, run_id, call) for pool, call in command.calls))
    outcomes = [(call, ours) for (_, call), ours in zip(command.calls, won, strict=True)]
    return m.Withdrawal(
        withdrawn=[call for call, ours in outcomes if ours],
        started=[call for call, ours in outcomes if not ours],
    )

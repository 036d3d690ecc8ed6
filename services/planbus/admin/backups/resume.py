"""Recreates the calls, questions, watches and timers that a restored run was waiting for."""

import logging
import secrets
from collections.abc import Iterator

import msgspec

from planbus.history.reader import History
from planbus.router.core.commands import Command, PollChild, SetTimer, UnindexQuestion, Watch, commands
from planbus.router.outbox import execute_commands
from planbus.router.retention import tombstone_of
from planbus.runs.state import Run
from planbus_bus.bus import Bus
from planbus_bus.encoding.codec import UnsupportedVersion
from planbus_bus.stores.inbox import ROUTER
from planbus_bus.stores.runlog import UnreadableLog
from planbus_schemas import events as e
from planbus_schemas import messages as m
from planbus_schemas.codes import Code, RunStatus
from planbus_schemas.outcomes import Failure, Outcome
from planbus_schemas.plans import Limits

log = logging.getLogger("planbus")

_LOST = Failure(Code.LOST, "the call was under way in the backup from which its run was restored")
# Their commands are for whatever the run still waits for, however long ago they happened.
_LASTING = (
    e.RunStarted,
    e.QuestionAsked,
    e.QuestionClosed,
    e.Consulted,
    e.Filling,
    e.WordPassed,
    e.AllowanceGiven,
    e.RunEnded,
)


async def resume(bus: Bus, run_id: str, restored_from: float | None, now: float, *, deleted: bool) -> bool:
    """False if the run is deleted or unreadable. With no `restored_from`, nothing ran after the backup."""
    if deleted and not ((head := (await bus.log.heads([run_id])).get(run_id)) and head.deleted):
        seq, _ = await bus.log.head(run_id)
        gone = Run(run_id, end=e.RunEnded(status=RunStatus.CANCELLED))
        await bus.purger.delete(tombstone_of(gone, "a deletion before the restore", now), seq)
        return False
    history, events = History(bus.log, run_id), []
    try:
        async for record in history.read_new():
            events += record.events
    except UnreadableLog as error:
        if isinstance(error.__context__, UnsupportedVersion):
            # A newer router would go on with the run, and not know that it was restored.
            raise
        # The log was already unreadable when it was backed up, which is no reason to withhold other runs.
        log.warning("Restored as it was, and left out of the list of runs: %s", error)
        return False
    run, commit = history.run, secrets.token_hex(8)
    if run.deleted_by is not None or history.last is None:
        await bus.purger.purge(run_id)
        return False
    if restored_from and not run.end:
        restored = e.RunRestored(taken_at=restored_from)
        mark = msgspec.structs.replace(
            history.last, commit=commit, at=now, events=[restored], router=None, stored_at=None
        )
        await bus.log.append(mark, history.seq)
        await history.catch_up()
    lost = await _report_lost(bus, run, final=not restored_from)
    parent = run.submission.parent
    status = (await bus.log.head(parent.run_id))[1] if parent else None
    wanted = _lasting(run, events, lost, tell=bool(status and not status.ended))
    await execute_commands(bus, run, commit, _outstanding(run, wanted))
    return True


async def _report_lost(bus: Bus, run: Run, *, final: bool) -> set[str]:
    """Reports and returns the calls that may have started. Only a final backup proves that one has not."""
    lost = set()
    for call, flight in run.flights.items():
        if flight.call.child:
            continue
        pool = flight.call.pool
        if not final:
            # Otherwise a withdrawal could win the claim, and report that the call never started.
            await bus.claims.start(pool, run.id, call, 0, 0)
        elif (claim := await bus.claims.find(pool, run.id, call)) is None or claim.state == "withdrawn":
            continue
        lost.add(call)
        word = m.Failed(call=call, failure=_LOST, took_effect="maybe")
        await bus.inbox.send(
            m.wrap(word, id=f"{call}-restored", sender=pool, to=ROUTER, trace_id=run.trace_id, run_id=run.id)
        )
    return lost


def _lasting(run: Run, events: list[e.Event], lost: set[str], *, tell: bool) -> Iterator[e.Event]:
    latest = {type(event): event for event in events}
    for event in events:
        if isinstance(event, e.Dispatched):
            if event.child in run.awaited if event.child else event.call not in lost:
                yield event
        elif isinstance(event, e.Withdrawing):
            flights = (run.flights.get(call) for call in event.calls if call not in lost)
            calls = [flight.call.call for flight in flights if flight and flight.withdrawing]
            yield msgspec.structs.replace(event, calls=calls)
        elif (
            isinstance(event, _LASTING)
            or event is latest.get(e.RunStopping)
            or (tell and event is latest.get(e.ParentTold))
        ):
            yield event


def _outstanding(run: Run, lasting: Iterator[e.Event]) -> Iterator[Command]:
    events = list(lasting)
    limits = next((event.limits for event in events if isinstance(event, e.RunStarted)), None) or Limits()
    yield from (
        c for c in commands(run, events, limits) if not isinstance(c, UnindexQuestion | PollChild | Outcome)
    )
    if run.end and not run.flights:
        return
    if run.watchers and not run.end:
        yield Watch(list(run.watchers))
    if run.timer_at is not None:
        yield SetTimer(run.timer_at)

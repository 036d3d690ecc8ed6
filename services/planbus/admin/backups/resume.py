"""Recreates the calls, questions, watches and timers that a restored run was waiting for."""

import logging
import secrets

import msgspec

from planbus.history.reader import History
from planbus.router.core.commands import (
    commands_after_restore,
)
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
from planbus_schemas.outcomes import Failure

log = logging.getLogger("planbus")

_LOST = Failure(Code.LOST, "the call was under way in the backup from which its run was restored")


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
    todo = commands_after_restore(run, events, lost, report_to_parent=bool(status and not status.ended))
    await execute_commands(bus, run, commit, todo)
    return True


async def _report_lost(bus: Bus, run: Run, *, final: bool) -> set[str]:
    """Reports and returns the calls that may have started. Only a final backup proves that one has not."""
    lost = set()
    for call, sent in run.calls.in_flight.items():
        if sent.call.child:
            continue
        pool = sent.call.pool
        if sent.call.executor:
            # A direct call's record is its claim.
            pass
        elif not final:
            # Otherwise a withdrawal could win the claim, and report that the call never started.
            await bus.claims.start(pool, run.id, call, 0, 0)
        elif (claim := await bus.claims.find(pool, run.id, call)) is None or claim.state == "withdrawn":
            continue
        lost.add(call)
        failed, name = m.Failed(call=call, failure=_LOST, took_effect="maybe"), f"{call}-restored"
        envelope = m.wrap(failed, id=name, sender=pool, to=ROUTER, trace_id=run.trace_id, run_id=run.id)
        await bus.inbox.send(envelope)
    return lost

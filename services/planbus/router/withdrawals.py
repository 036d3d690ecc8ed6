"""Finds out whether calls have started: a queued call by its claim, and a direct one from its executor."""

import asyncio
import secrets
from collections.abc import Sequence

from planbus.router.core import commands as c
from planbus.runs.private import queue_of
from planbus.runs.state import Run
from planbus.runs.tasks import InFlightCall
from planbus_bus.bus import Bus
from planbus_bus.messaging.claim_probe import lost
from planbus_bus.messaging.direct_calls import ProbeResult
from planbus_bus.stores.inbox import ROUTER
from planbus_schemas import messages as m
from planbus_schemas.codes import Code
from planbus_schemas.names import TENANT, principal_value
from planbus_schemas.outcomes import Failure
from planbus_schemas.tools import is_idempotent_read

_DECLINED = Failure(Code.UNAVAILABLE, "its executor never started the direct call")
_NO_RESULT = Failure(Code.LOST, "the executor that had the call has no result for it")
_LOST = "gone", "silent", "lost"


def tenant_of(run: Run) -> str:
    return principal_value(run.submission.principal, TENANT)


def _report(run: Run, pool: str, failed: m.Failed) -> m.Envelope:
    """Under a new id, or the server would drop the true result as a duplicate."""
    name = secrets.token_hex(12)
    return m.wrap(failed, id=name, sender=pool, to=ROUTER, trace_id=run.trace_id, run_id=run.id)


def unstarted(run: Run, pool: str, call: str) -> m.Envelope:
    """The report on a direct call that is to be made again, as the same attempt."""
    return _report(run, pool, m.Failed(call=call, failure=_DECLINED, took_effect="no", retry_after=0))


async def _ask_executors(bus: Bus, calls: Sequence[InFlightCall]) -> dict[str, ProbeResult]:
    groups: dict[tuple[str, str], dict[str, float]] = {}
    for sent in calls:
        if sent.call.executor:
            groups.setdefault((sent.call.pool, sent.call.executor), {})[sent.call.call] = sent.at
    answers = await asyncio.gather(*(bus.direct.probe(*key, group) for key, group in groups.items()))
    return {call: state for answer in answers for call, state in answer.items()}


async def probe(bus: Bus, run: Run, command: c.Probe) -> list[m.Envelope]:
    states, reports = await _ask_executors(bus, command.calls), []
    for call in (sent.call for sent in command.calls):
        state = states[call.call]
        if state == "silent" and not bus.direct.routes.is_served(queue_of(run.submission.private, call.pool)):
            # No other executor could take over, so a stalled one has until `unavailable_after`.
            continue
        if state == "unstarted" or (state in _LOST and is_idempotent_read(call)):
            reports.append(unstarted(run, call.pool, call.call))
        elif state == "lost":
            failed = m.Failed(call=call.call, failure=_NO_RESULT, took_effect="maybe")
            reports.append(_report(run, call.pool, failed))
        elif state in _LOST:
            reports.append(_report(run, call.pool, lost(call.call, silent=state == "silent")))
    return reports


async def withdraw(bus: Bus, run: Run, command: c.Withdraw) -> m.Withdrawal:
    queued = [sent.call for sent in command.calls if not sent.call.executor]
    won = await asyncio.gather(*(bus.claims.withdraw(call.pool, run.id, call.call) for call in queued))
    ours = {call.call for call, is_ours in zip(queued, won, strict=True) if is_ours}
    await bus.calls.held.withdraw(tenant_of(run), run.id, ours)
    states = await _ask_executors(bus, command.calls)
    ours.update(call for call, state in states.items() if state == "unstarted")
    calls = [sent.call.call for sent in command.calls]
    return m.Withdrawal(
        withdrawn=[call for call in calls if call in ours],
        started=[call for call in calls if call not in ours],
    )

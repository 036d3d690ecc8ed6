"""Ends a run whose messages keep killing routers, without decoding them or reading their blobs."""

import contextlib
import logging
import secrets
import time
from typing import Any

import msgspec

from planbus.common.text import printable
from planbus.router import threads
from planbus.router.cluster_view import ClusterView
from planbus.router.core.ending import status_after
from planbus.router.outbox import from_router
from planbus.router.processor import RunProcessor
from planbus.router.quarantine import MAX_DEATHS
from planbus.runs.state import UNREPLAYABLE
from planbus_bus.bus import Bus
from planbus_bus.encoding.codec import DECODE_ERRORS, peek_fields
from planbus_bus.encoding.sharing import SharedValues
from planbus_bus.stores.inbox import CLIENT, ROUTER, message_kind, run_id_of
from planbus_bus.stores.run_summaries import summarize
from planbus_bus.transport.consumer import Delivery
from planbus_schemas import events as e
from planbus_schemas import messages as m
from planbus_schemas.codes import Code, Layer, RunStatus
from planbus_schemas.outcomes import Outcome, RunError

log = logging.getLogger("planbus.router")

_KEPT_FIELDS = ("app", "goal", "principal", "parent", "policy", "thread", "retry_of")
_SKEW_SECONDS = 3600


async def fail_run(
    bus: Bus,
    cluster: ClusterView,
    router: str,
    deliveries: list[Delivery],
    replay: bool,
    shared: SharedValues | None = None,
) -> None:
    """The end is stored before the messages are removed, or a crash in between would hang the run."""
    ended_now = False
    if run_id := next(filter(None, map(run_id_of, deliveries)), None):
        error = await _error(bus, run_id, deliveries, replay=replay)
        submit = _empty_submission(run_id, deliveries)
        if replay:
            ended_now = await RunProcessor(bus, cluster, run_id, router, shared).fail(error, submit)
        else:
            await _end_without_replay(bus, run_id, router, error, submit)
        log.error("Run %r: %s", run_id, error.message)
    for delivery in deliveries:
        if ended_now and message_kind(delivery) in ("router", "delete"):
            # These messages resolve the calls that are still in flight, so they must be delivered again.
            await delivery.nak()
        else:
            await bus.dead_letters.reject(delivery, "it is one of the messages on which routers kept dying")


async def _error(bus: Bus, run_id: str, deliveries: list[Delivery], *, replay: bool) -> RunError:
    if replay:
        kinds = ", ".join(sorted(set(map(message_kind, deliveries))))
        message = (
            f"Routers died or ran out of memory {MAX_DEATHS} times in a row on this run's messages "
            f"({kinds}), so it was ended. Nothing was undone, and `planbus aside` lists the messages."
        )
    else:
        message = (
            f"Routers died or ran out of memory {MAX_DEATHS + 1} times in a row on this run, the last time "
            "on its log alone, so it was ended without a replay. Its steps are not shown. Any of them may "
            "have taken effect, and nothing was undone."
        )
    if cancel := await anext(bus.inbox.pending("cancel", run_id), None):
        payload = peek_fields(cancel.data).get("payload")
        by = printable(str(payload.get("by"))) if isinstance(payload, dict) else "a client"
        return RunError(Code.CANCELLED, Layer.ROUTER, f"Cancelled by {by}. {message}")
    advice = "Use smaller values, or give routers more memory."
    return RunError(Code.INTERNAL, Layer.ROUTER, f"{message} {advice}")


def _empty_submission(run_id: str, deliveries: list[Delivery]) -> m.Envelope | None:
    """An empty stand-in for the submission of a run that has no log yet."""
    for delivery in deliveries:
        if message_kind(delivery) == "submit":
            fields = peek_fields(delivery.data)
            name, trace_id = (str(fields.get(key, ""))[:256] for key in ("id", "trace_id"))
            with contextlib.suppress(*DECODE_ERRORS, LookupError, TypeError):
                if fields["from"] == ROUTER:
                    link = msgspec.convert(fields["payload"]["thread"], m.ThreadLink)
                    return from_router(m.Submit(thread=link), name, trace_id, run_id)
            return m.wrap(m.Submit(), id=name, sender=CLIENT, to=ROUTER, trace_id=trace_id, run_id=run_id)
    return None


def _start_event(first: dict[str, Any]) -> e.RunStarted:
    try:
        started = first["events"][0]
        kept = {name: value for name in _KEPT_FIELDS if (value := started["submission"].get(name))}
        return e.RunStarted(nonce=started["nonce"], submission=msgspec.convert(kept, m.Submit))
    except (*DECODE_ERRORS, LookupError, TypeError, AttributeError):
        return e.RunStarted(nonce=secrets.token_hex(8), submission=m.Submit())


async def _end_without_replay(
    bus: Bus, run_id: str, router: str, error: RunError, submit: m.Envelope | None
) -> None:
    """Appends a record that is a complete history. Readers start at it, and earlier records are kept."""
    if not ((first := await bus.log.first_fields(run_id)) or submit):
        return
    started = _start_event(first)
    if not first and submit and isinstance(submit.payload, m.Submit):
        started.submission = submit.payload
    trace_id = str(first.get("trace_id") or (submit.trace_id if submit else ""))
    while True:
        seq, status = await bus.log.head(run_id)
        if status and status.ended:
            break
        ending = e.RunEnded(status=status_after(error), error=error)
        record = e.Record(
            v=e.FORMAT,
            commit=secrets.token_hex(8),
            run_id=run_id,
            trace_id=trace_id,
            at=time.time(),
            status=ending.status,
            events=[started, e.RunStopping(error=error, rule=UNREPLAYABLE), ending],
            router=router,
        )
        if await bus.log.append(record, seq):
            outcome = Outcome(run_id=run_id, trace_id=trace_id, status=ending.status, error=error)
            ended = from_router(m.Ended(outcome=outcome), record.commit, trace_id, run_id, to=CLIENT)
            await bus.notifications.publish(ended)
            if started.submission.thread:
                # The router that loads the new record ends the run in its thread, and starts the next.
                await threads.wake(bus, run_id)
    summary = summarize(started.submission, run_id, trace_id, first.get("at", time.time()))
    if not await bus.indexes.has_run(run_id):
        # No router survived to index the run, and retention finds only indexed runs.
        await bus.store_all([bus.indexes.run_message(summary)])
    if status is not RunStatus.SUCCEEDED:
        summary.status = status if status and status.ended else status_after(error)
        summary.error = Code.CANCELLED if summary.status is RunStatus.CANCELLED else error.code
        await bus.store_all([bus.indexes.run_message(summary)])
        await _withdraw_calls(bus, run_id)
        await bus.indexes.close_questions(run_id)
        await bus.watches.end(run_id)
        children = await _children(bus, run_id, first.get("at", 0))
        to_runs: dict[str, m.Payload] = dict.fromkeys(children, m.Cancel(by=f"its parent, run {run_id}"))
        if parent := started.submission.parent:
            # To the parent, the outcome of its step is then unknown.
            to_runs[parent.run_id] = m.ChildReport(child=run_id)
        for other, payload in to_runs.items():
            await bus.inbox.send(from_router(payload, secrets.token_hex(12), trace_id, other))


async def _withdraw_calls(bus: Bus, run_id: str) -> None:
    """With no replay, only the queues show which calls the run has."""
    async for seq, fields in bus.calls.queued():
        ours = fields.get("run_id") == run_id
        if ours and await bus.claims.withdraw(str(fields.get("to")), run_id, str(fields.get("id"))):
            # Deleted, because retention does not know for how long to keep the claim that blocks it.
            await bus.calls.delete(seq)


async def _children(bus: Bus, run_id: str, started_at: float) -> list[str]:
    found = []
    # The inbox first: a submission leaves it only once it is in the index.
    async for stored in bus.inbox.pending("submit", None):
        with contextlib.suppress(LookupError, TypeError):
            fields = peek_fields(stored.data)
            if fields["from"] == ROUTER and fields["payload"]["parent"]["run_id"] == run_id:
                found.append(fields["run_id"])
    async for page in bus.indexes.newest_runs():
        found += [summary.run_id for _, summary in page if summary.parent == run_id]
        if page and all((summary.started_at or 0) < started_at - _SKEW_SECONDS for _, summary in page):
            break
    return found

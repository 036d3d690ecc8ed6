"""Sends a submission to the routers, at most once for each run id."""

import secrets
import time

import msgspec

from planbus.client.run_client import Histories, RunClient
from planbus.common.json_values import digest
from planbus.history.follow_ups import conversation_after, effects_after
from planbus.history.secrets import SecretCollector
from planbus.plans.secrets import Mask
from planbus.telemetry.names import RUN_ID, SUBMIT
from planbus.telemetry.spans import client_span
from planbus_bus.bus import Bus
from planbus_schemas.codes import RunStatus
from planbus_schemas.errors import BadInput
from planbus_schemas.messages import Submit
from planbus_schemas.names import checked


async def submit(
    bus: Bus,
    submission: Submit,
    run_id: str | None,
    *,
    follows: str | None = None,
    trace_id: str | None = None,
    histories: Histories | None = None,
) -> RunClient:
    superseded: set[str] = set()
    if follows is not None:
        earlier = await RunClient(bus, follows).read()
        await (collector := SecretCollector(bus.log, bus.registry, Mask())).collect(follows)
        conversation = await conversation_after(bus, earlier, submission.principal, collector.mask)
        effects = await effects_after(bus, earlier, collector)
        world = submission.world or earlier.submission.world
        submission = msgspec.structs.replace(submission, messages=conversation, effects=effects, world=world)
        if earlier.status is not RunStatus.SUCCEEDED:
            superseded = {follows, (earlier.fork.event and earlier.fork.event.family) or follows}
    with client_span(SUBMIT, submission.app, trace_id) as span:
        trace = [span.trace_id, span.traceparent]
        name = secrets.token_hex(8) if run_id is None else checked("run id", run_id)
        span.set({RUN_ID: name})
        if run_id is not None and await RunClient(bus, name).exists():
            # Joining stores nothing, so it needs no free storage.
            trace = await _reserve(bus, name, submission, None)
            return RunClient(bus, name, trace[0], histories)
        async with bus.admission.admitting(len(msgspec.json.encode(submission)), submission.principal):
            if run_id is not None:
                # Sent even if the id was already reserved: its first submitter may have died before sending.
                trace = await _reserve(bus, name, submission, trace)
            for each in superseded:
                # Before the follow-up can act, so that no retry repeats its side effects.
                await bus.indexes.mark_followed(each, name)
            client = RunClient(bus, name, trace[0], histories)
            client.submitted_after = time.monotonic() if run_id is None else None
            await client.send(submission, trace[1])
    return client


async def _reserve(bus: Bus, run_id: str, submission: Submit, trace: list[str] | None) -> list[str]:
    """Returns the trace of the id's first submitter. Without a `trace`, it can join but not reserve."""
    # A late result can change the `effects` between two submissions of the same follow-up.
    comparable = msgspec.structs.replace(submission, private=None, effects=[])
    reservation = {"digest": digest(msgspec.to_builtins(comparable)), "trace": trace}
    version, first = await bus.claims.get("run", run_id)
    # A run whose id was generated has no reservation, and cannot be joined.
    if first is None and trace:
        if await bus.claims.swap("run", run_id, value=reservation, version=version):
            return trace
        version, first = await bus.claims.get("run", run_id)
    if not isinstance(first, dict) or first.get("digest") != reservation["digest"]:
        raise BadInput(
            f'There is already a run "{run_id}", with another submission. '
            "Choose another id, or submit exactly the same to join it."
        )
    return list(first["trace"])

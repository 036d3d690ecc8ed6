"""Finds malformed messages that no reader has met, such as in the queue of a pool that is not served.

It costs a running deployment nothing: `planbus aside` checks what was stored since its last sweep.
"""

import contextlib
import re
import time

import msgspec

from planbus_bus.bus import Bus
from planbus_bus.encoding.blobs import CHUNK
from planbus_bus.encoding.codec import DECODE_ERRORS, MalformedMessage, UnsupportedVersion
from planbus_bus.stores.calls import queue_of_subject
from planbus_bus.stores.claims import Cell
from planbus_bus.stores.dead_letters import dedup_key
from planbus_bus.stores.fact_codec import Entry
from planbus_bus.stores.registry import open_entry
from planbus_bus.stores.run_entries import open_run_entry
from planbus_bus.stores.runlog import record_fields
from planbus_bus.stores.watches import Watch
from planbus_bus.subjects import token
from planbus_bus.transport.api import Stored
from planbus_schemas import messages as m
from planbus_schemas.errors import PlanbusError
from planbus_schemas.events import Record
from planbus_schemas.stored import Claim, ThreadEntry

# They are deleted from queues, where they count as backlog. Elsewhere the next writer may expect them.
_QUEUES = ("call", "request", "timer", "topic")
_CLAIMS = {"call": Claim, "watch": Watch, "thread": ThreadEntry, "text": m.Envelope}
_SWEPT = ("call", "request", "topic", "timer", "registry", "question", "run", "claim", "log", "world", "blob")


async def sweep(bus: Bus, seconds: float = 2.0) -> bool:
    """Spends up to `seconds` on each stream. False if that was too little: the next sweep continues."""
    version, before = await bus.claims.get("sweep")
    before = before if isinstance(before, dict) else {}
    reached, complete = {}, True
    for area in _SWEPT:
        start = at if type(at := before.get(area)) is int and 0 < at < 2**63 else 0
        reached[area], done = await _sweep(bus, area, start, seconds)
        complete &= done
    await bus.claims.swap("sweep", value=reached, version=version)
    return complete


async def _sweep(bus: Bus, area: str, position: int, seconds: float) -> tuple[int, bool]:
    stream, deadline = bus.subjects.stream(area), time.monotonic() + seconds
    async for stored in bus.js.read(stream, bus.subjects.under(area), position):
        try:
            await _check(bus, area, stored)
        except UnsupportedVersion:
            pass
        except (MalformedMessage, *DECODE_ERRORS) as error:
            key = dedup_key(stored.subject, stored.data, stored.seq)
            await bus.dead_letters.put(stored.subject, stored.data, str(error), key)
            if area in _QUEUES:
                await bus.js.delete(stream, stored.seq)
        position = stored.seq
        if time.monotonic() > deadline:
            return position, False
    return position, True


async def _check(bus: Bus, area: str, stored: Stored) -> None:
    """Read a message as its usual reader would, and raise what that reader would."""
    tokens = stored.subject.split(".")[3:]
    match area:
        case "call":
            if not (pool := (queue_of_subject(stored.subject) or "").partition("#")[0]):
                raise MalformedMessage("its subject names no pool")
            envelope = await bus.calls.open(stored, pool, m.Consult if ":@" in pool else m.Call)
            if not (await bus.log.head(envelope.run_id or ""))[0]:
                raise MalformedMessage(f"there is no run {envelope.run_id!r:.200}")
        case "request":
            await bus.agents.open_request(stored.subject, stored.data)
        case "topic":
            await bus.agents.open_notice(stored.subject, stored.data)
        case "timer":
            envelope = await bus.codec.decode(stored.data, m.Envelope)
            is_set = tokens[0] == "set" and isinstance(envelope.payload, m.Tick)
            if not (is_set or tokens[0] == "due") or tokens[1:2] != [token(envelope.run_id or "")]:
                raise MalformedMessage("it is not a timer of the run that its subject names")
        case "registry":
            open_entry(stored)
        case "question":
            asked = (await bus.codec.decode(stored.data, m.Envelope)).payload
            if not isinstance(asked, m.Asked) or tokens != [token(asked.question.run_id), asked.question.id]:
                raise MalformedMessage("it is not the question that its subject names")
        case "run":
            open_run_entry(stored)
        case "claim" if tokens[0] == "message":
            await bus.threads.open(stored)
        case "claim":
            msgspec.json.decode(stored.data, type=_CLAIMS.get(tokens[0], Cell))
        case "log":
            if record_fields(stored) is None:
                raise MalformedMessage("it is not a record of the run that its subject names")
            await bus.codec.decode(stored.data, Record)
        case "world" if tokens[0] == "write":
            msgspec.json.decode(stored.data, type=Entry)
        case "world":
            # It raises only for a later format, and dead-letters a malformed message itself.
            with contextlib.suppress(PlanbusError):
                bus.facts.codec.open(stored)
            await bus.dead_letters.tasks.wait()
        case "blob":
            # A run, and maybe an owner and a tag.
            named = re.fullmatch(r"([^.]+\.){1,2}([^.]+-)?[0-9a-f]{64}\.(\d+|done)", ".".join(tokens))
            if not named or len(stored.data) > CHUNK:
                raise MalformedMessage("it is not a chunk of a blob")

"""Finds malformed messages that no reader has met, such as in the queue of a pool that is not served.

It costs a running deployment nothing: `planbus aside` checks what was stored since its last sweep.
"""

import contextlib
import re
import time
from collections.abc import Awaitable, Callable

import msgspec

from planbus_bus.bus import Bus
from planbus_bus.encoding.blobs import CHUNK
from planbus_bus.encoding.codec import DECODE_ERRORS, MalformedMessage, UnsupportedVersion
from planbus_bus.provisioning.streams import delete_message
from planbus_bus.stores.claims import Cell
from planbus_bus.stores.dead_letters import key_of
from planbus_bus.stores.fact_codec import Entry
from planbus_bus.stores.indexes import open_summary
from planbus_bus.stores.registry import open_entry
from planbus_bus.stores.runlog import record_fields
from planbus_bus.stores.watches import Watch
from planbus_bus.subjects import queue_name_of, token
from planbus_bus.transport.jetstream import Stored
from planbus_schemas import messages as m
from planbus_schemas.errors import PlanbusError
from planbus_schemas.events import Record
from planbus_schemas.stored import Claim

# They are deleted from queues, where they count as backlog. Elsewhere the next writer may expect them.
_QUEUES = ("call", "request", "timer", "topic")


def _tokens(stored: Stored) -> list[str]:
    return stored.subject.split(".")[3:]


async def _call(bus: Bus, stored: Stored) -> None:
    if not (pool := (queue_name_of(stored.subject) or "").partition("#")[0]):
        raise MalformedMessage("its subject names no pool")
    envelope = await bus.calls.open(stored, pool, m.Consult if ":@" in pool else m.Call)
    if not (await bus.log.head(envelope.run_id or ""))[0]:
        raise MalformedMessage(f"there is no run {envelope.run_id!r:.200}")


async def _request(bus: Bus, stored: Stored) -> None:
    await bus.agents.open_request(stored.subject, stored.data)


async def _topic(bus: Bus, stored: Stored) -> None:
    await bus.agents.open_notice(stored.subject, stored.data)


async def _timer(bus: Bus, stored: Stored) -> None:
    envelope, tokens = await bus.codec.decode(stored.data, m.Envelope), _tokens(stored)
    is_set = tokens[0] == "set" and isinstance(envelope.payload, m.Tick)
    if not (is_set or tokens[0] == "due") or tokens[1:2] != [token(envelope.run_id or "")]:
        raise MalformedMessage("it is not a timer of the run that its subject names")


async def _log(bus: Bus, stored: Stored) -> None:
    if record_fields(stored) is None:
        raise MalformedMessage("it is not a record of the run that its subject names")
    await bus.codec.decode(stored.data, Record)


async def _registry(bus: Bus, stored: Stored) -> None:
    open_entry(stored)


async def _claim(bus: Bus, stored: Stored) -> None:
    msgspec.json.decode(stored.data, type={"call": Claim, "watch": Watch}.get(_tokens(stored)[0], Cell))


async def _run(bus: Bus, stored: Stored) -> None:
    open_summary(stored)


async def _question(bus: Bus, stored: Stored) -> None:
    asked = (await bus.codec.decode(stored.data, m.Envelope)).payload
    if not isinstance(asked, m.Asked) or _tokens(stored) != [token(asked.question.run_id), asked.question.id]:
        raise MalformedMessage("it is not the question that its subject names")


async def _world(bus: Bus, stored: Stored) -> None:
    if _tokens(stored)[0] == "write":
        msgspec.json.decode(stored.data, type=Entry)
        return
    # It raises only for a later format, and dead-letters a malformed message itself.
    with contextlib.suppress(PlanbusError):
        bus.facts.codec.open(stored)
    await bus.dead_letters.tasks.wait()


async def _blob(bus: Bus, stored: Stored) -> None:
    # A run, and maybe an owner.
    named = re.fullmatch(r"([^.]+\.){1,2}[0-9a-f]{64}\.(\d+|done)", ".".join(_tokens(stored)))
    if not named or len(stored.data) > CHUNK:
        raise MalformedMessage("it is not a chunk of a blob")


_CHECKS: dict[str, Callable[[Bus, Stored], Awaitable[None]]] = {
    "call": _call,
    "request": _request,
    "topic": _topic,
    "timer": _timer,
    "registry": _registry,
    "question": _question,
    "run": _run,
    "claim": _claim,
    "log": _log,
    "world": _world,
    "blob": _blob,
}


async def sweep(bus: Bus, seconds: float = 2.0) -> bool:
    """Spends up to `seconds` on each stream. False if that was too little: the next sweep continues."""
    version, before = await bus.claims.get("sweep")
    before = before if isinstance(before, dict) else {}
    reached, complete = {}, True
    for area in _CHECKS:
        start = before.get(area)
        reached[area], done = await _sweep(
            bus, area, start if type(start) is int and 0 < start < 2**63 else 0, seconds
        )
        complete &= done
    await bus.claims.swap("sweep", value=reached, version=version)
    return complete


async def _sweep(bus: Bus, area: str, position: int, seconds: float) -> tuple[int, bool]:
    stream, deadline = bus.subjects.stream(area), time.monotonic() + seconds
    async for stored in bus.js.read(stream, bus.subjects.under(area), position):
        try:
            await _CHECKS[area](bus, stored)
        except UnsupportedVersion:
            pass
        except (MalformedMessage, *DECODE_ERRORS) as error:
            await bus.dead_letters.put(
                stored.subject, stored.data, str(error), key_of(stored.subject, stored.data, stored.seq)
            )
            if area in _QUEUES:
                await delete_message(bus.js, stream, stored.seq)
        position = stored.seq
        if time.monotonic() > deadline:
            return position, False
    return position, True

"""Whether a run or a thread is within an identity's reach, and which one an id means to it."""

from contextlib import aclosing, suppress

from planbus.gateways.callers import Caller
from planbus.history.threads import next_message, starts_next
from planbus_bus.access.identity import Identity
from planbus_bus.bus import Bus
from planbus_bus.encoding.codec import MalformedMessage, UnsupportedVersion
from planbus_bus.stores.runlog import UnreadableLog
from planbus_schemas.errors import BadInput
from planbus_schemas.events import RunStarted
from planbus_schemas.messages import Envelope, Post, Submit
from planbus_schemas.names import checked


async def origin_of(bus: Bus, run_id: str) -> Submit | Post | None:
    """What says whose a run is. None if it is absent, deleted or unreadable, and so is nobody's."""
    with suppress(BadInput, UnreadableLog, MalformedMessage, UnsupportedVersion):
        if (await bus.log.head(checked("run id", run_id)))[0]:
            return await _logged(bus, run_id)
        if waiting := await anext(bus.inbox.pending("submit", run_id), None):
            payload = (await bus.codec.decode(waiting.data, Envelope)).payload
            return payload if isinstance(payload, Submit) else None
        if message := await starts_next(bus, run_id):
            return message.post
        # A router may have moved it to the log between those reads.
        return await _logged(bus, run_id)
    return None


async def _logged(bus: Bus, run_id: str) -> Submit | None:
    async with aclosing(bus.log.read(run_id)) as records:
        async for _, record in records:
            if record:
                return next((it.submission for it in record.events if isinstance(it, RunStarted)), None)
    return None


async def reaches_run(bus: Bus, identity: Identity, run_id: str) -> bool:
    if not identity.confined:
        return True
    origin = await origin_of(bus, run_id)
    return origin is not None and identity.reaches(origin.app, origin.principal)


async def reaches_thread(bus: Bus, identity: Identity, thread: str) -> bool:
    """False too for a thread with no message."""
    # In this order, since a run may take the first message between the reads.
    first = await next_message(bus, thread, None)
    if last := await bus.threads.last(thread):
        return await reaches_run(bus, identity, last.run_id)
    return first is not None and identity.reaches(first.post.app, first.post.principal)


async def run_meant(bus: Bus, caller: Caller, given: str) -> str:
    """The exact id comes first, or one user could put a run in the place of one that another approves."""
    if (own := caller.own_id(given)) == given or await reaches_run(bus, caller.identity, given):
        return given
    return own


async def thread_meant(bus: Bus, caller: Caller, given: str) -> str:
    own = caller.own_id(checked("thread id", given))
    return given if own == given or await reaches_thread(bus, caller.identity, given) else own

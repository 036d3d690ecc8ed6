"""Brings each message of a thread to exactly one run.

A live run reads the messages after its cursor in every turn, so its log alone decides which it took. The next
run starts only once the transcript has that run's final entry, and is named after its first message, so
routers that race start the same one. Whoever writes a final entry then looks for a waiting message, and
whoever gets a message then looks for a final entry, so none is missed.
"""

import contextlib
import logging
import secrets
import time
from collections.abc import Sequence

import msgspec

from planbus.history.follow_ups import effects_after
from planbus.history.reader import History
from planbus.history.secrets import SecretCollector
from planbus.history.threads import next_message, owner_of, thread_owner
from planbus.plans.secrets import Mask
from planbus.router.core.messages import ThreadMessage
from planbus.runs.conversation import thread_entries
from planbus.runs.private import thread_host_id, visible_pools
from planbus.runs.secrets import tools_for_masking
from planbus.runs.state import Run
from planbus.runs.world_keys import covers
from planbus_bus.bus import Bus
from planbus_bus.encoding.codec import MalformedMessage, UnsupportedVersion
from planbus_bus.stores.inbox import ROUTER
from planbus_bus.stores.runlog import UnreadableLog
from planbus_bus.stores.threads import Posted
from planbus_bus.transport.consumer import Delivery
from planbus_schemas import messages as m
from planbus_schemas.names import thread_of
from planbus_schemas.outcomes import SideEffect
from planbus_schemas.stored import ThreadEntry

log = logging.getLogger("planbus.router")

# A message has the planner consulted, so there will be another turn for the rest.
_MESSAGES_AT_ONCE = 64
_UNSUPPORTED_SECONDS = 5.0


async def on_message(bus: Bus, delivery: Delivery) -> None:
    try:
        thread, message = await bus.threads.open(delivery)
        if not await bus.threads.entry_of(thread, message.id):
            if await thread_owner(bus, thread) not in (None, owner_of(message)):
                raise MalformedMessage("its thread belongs to another principal or app")
            await advance(bus, thread)
    except MalformedMessage as error:
        await bus.threads.reject(delivery, str(error))
    except UnsupportedVersion as error:
        log.warning("Left a message on %.200r for a newer planbus: %s.", delivery.subject, error)
        return await delivery.nak(_UNSUPPORTED_SECONDS)
    await delivery.ack()


async def advance(bus: Bus, thread: str) -> None:
    """Wakes the live run, or else starts one if a message waits. A repeated submission wakes its run too."""
    while (last := await bus.threads.last(thread)) and not last.final:
        seq, _ = await bus.log.head(last.run_id)
        if seq and not ((head := (await bus.log.heads([last.run_id])).get(last.run_id)) and head.deleted):
            return await wake(bus, last.run_id)
        # A router that was paused has written this after the run's deletion.
        await bus.threads.purge_run(last.run_id)
    if message := await next_message(bus, thread, last):
        submission = await _submission(bus, thread, message, last)
        await _send(bus, message.run_id, submission, message.trace_id, message.post.traceparent)


async def wake(bus: Bus, run_id: str) -> None:
    await _send(bus, run_id, m.Tick(at=time.time()), "", None)


async def _send(bus: Bus, run_id: str, payload: m.Inbound, trace_id: str, traceparent: str | None) -> None:
    name = secrets.token_hex(12)
    envelope = m.wrap(payload, id=name, sender=ROUTER, to=ROUTER, trace_id=trace_id, run_id=run_id)
    await bus.inbox.send(envelope, traceparent)


async def _submission(bus: Bus, thread: str, message: Posted, last: ThreadEntry | None) -> m.Submit:
    post, offset = message.post, last.position if last else 0
    earlier = (await History.load(bus.log, last.run_id)).run if last else None
    return m.Submit(
        app=post.app,
        goal=post.text,
        input=post.input,
        effects=await _effects_of(bus, earlier) if earlier else [],
        principal=post.principal,
        limits=post.limits,
        tools=post.tools,
        policy=post.policy,
        grant=post.grant,
        # The conversation goes on, and with it the restriction of whoever else has written to it.
        world=post.world or (earlier.submission.world if earlier else None),
        private=post.private and msgspec.structs.replace(post.private, id=thread_host_id(thread)),
        restored_from=post.restored_from,
        thread=m.ThreadLink(id=thread, owner=owner_of(message), offset=offset, message_id=message.id),
    )


async def _effects_of(bus: Bus, run: Run) -> list[SideEffect]:
    if not run.end or run.deleted_by is not None:
        return []
    return await effects_after(bus, run, SecretCollector(bus.log, bus.registry, Mask()))


async def is_outdated(bus: Bus, run_id: str, link: m.ThreadLink) -> bool:
    """Whether a submission is from a router that was paused until its run had been purged."""
    message = await bus.threads.message(link.id, link.message_id)
    entry = await bus.threads.entry_of(link.id, link.message_id)
    return message is None or (entry or message).run_id != run_id


async def waiting_messages(bus: Bus, run: Run, link: m.ThreadLink) -> Sequence[ThreadMessage]:
    found: list[ThreadMessage] = []
    if run.stop or run.end:
        return found
    cursor = next(reversed(run.planning.message_ids.values()), link.message_id)
    async with contextlib.aclosing(bus.threads.messages_after(link.id, cursor)) as messages:
        async for message in messages:
            # One that has an entry was stored a second time, by a client that left out the header.
            if owner_of(message) == link.owner and not await bus.threads.entry_of(link.id, message.id):
                if not covers(message.post.world, run.submission.world):
                    # Its sender could steer this run to keys that the sender lacks, so it starts the next.
                    break
                found.append(ThreadMessage(message.id, message.post.text, message.post.input))
            if len(found) == _MESSAGES_AT_ONCE:
                break
    return found


async def sync(bus: Bus, run: Run) -> None:
    """Appends what the transcript lacks of the run."""
    thread = thread_of(run.id)
    assert thread
    last, collector = await bus.threads.last(thread), SecretCollector(bus.log, bus.registry, Mask())
    if tools_for_masking(visible_pools(run.submission.private, bus.registry.pools)):
        with contextlib.suppress(UnreadableLog):
            await collector.collect(run.id)
    entries = list(thread_entries(run, collector.mask))
    if run.history_lost and last and last.run_id == run.id and not last.final:
        entries = [msgspec.structs.replace(entries[-1], position=last.position + 1, cursor=last.cursor)]
    for entry in entries:
        if last is None or entry.position > last.position:
            await bus.threads.append(thread, entry)

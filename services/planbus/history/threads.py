"""Reads a thread: whose it is, which messages wait for a run, and what was said before a run."""

import asyncio
from collections.abc import AsyncGenerator, Mapping
from contextlib import aclosing
from typing import Any

from planbus.common.json_values import digest
from planbus.runs.conversation import MAX_MESSAGES, recalled
from planbus_bus.bus import Bus
from planbus_bus.stores.threads import Posted
from planbus_schemas.messages import ThreadLink
from planbus_schemas.names import thread_of
from planbus_schemas.stored import ThreadEntry

# About 2 s in all. The router may have died before it wrote the entry.
_PAUSES = [0.002 * 2**power for power in range(10)]


def owner_key(app: str, principal: Mapping[str, Any]) -> str:
    return digest([app, dict(principal)])[:32]


def owner_of(message: Posted) -> str:
    return owner_key(message.post.app, message.post.principal)


async def thread_owner(bus: Bus, thread: str) -> str | None:
    """None for a thread with no message."""
    return await owner_at(bus, thread, await bus.threads.last(thread))


async def owner_at(bus: Bus, thread: str, last: ThreadEntry | None) -> str | None:
    """`thread_owner`, for a caller that has read the transcript's last entry."""
    if last:
        return last.owner
    return owner_of(first) if (first := await next_message(bus, thread, None)) else None


async def untaken(bus: Bus, thread: str, last: ThreadEntry | None) -> AsyncGenerator[Posted, None]:
    """The messages that no run had taken when `last` was the transcript's last entry."""
    owner = last.owner if last else None
    async with aclosing(bus.threads.messages_after(thread, last.cursor if last else None)) as messages:
        async for message in messages:
            if owner_of(message) != (owner := owner or owner_of(message)):
                continue
            # While the cursor's run is being deleted, the read starts at the thread's first message.
            entry = last and await bus.threads.entry_of(thread, message.id)
            if not (last and entry and entry.position <= last.position):
                yield message


async def next_message(bus: Bus, thread: str, last: ThreadEntry | None) -> Posted | None:
    async with aclosing(untaken(bus, thread, last)) as messages:
        async for message in messages:
            # A message that was deleted since it was read has no entry either.
            if await bus.threads.message(thread, message.id) == message:
                return message
    return None


async def starts_next(bus: Bus, run_id: str) -> Posted | None:
    """The message that will start the run, if it is a thread's next one and has not begun."""
    if (thread := thread_of(run_id)) is None or ((last := await bus.threads.last(thread)) and not last.final):
        return None
    message = await next_message(bus, thread, last)
    return message if message and message.run_id == run_id else None


async def await_reply(bus: Bus, thread: str) -> None:
    """A run's end is in its log just before its reply is in the transcript. This waits for that gap."""
    last = await bus.threads.last(thread)
    latest = last if last and not last.final else await next_message(bus, thread, last)
    if latest is None or not ((status := (await bus.log.head(latest.run_id))[1]) and status.ended):
        return
    for pause in _PAUSES:
        entry = await bus.threads.last(thread)
        if entry != last and (entry is None or entry.final or entry.run_id != latest.run_id):
            return
        await asyncio.sleep(pause)


async def earlier_entries(bus: Bus, link: ThreadLink | None) -> list[ThreadEntry]:
    """What was said in a thread before a run. It is not copied to the run, so a thread grows linearly."""
    found: list[ThreadEntry] = []
    if link and link.offset:
        async with aclosing(bus.threads.entries(link.id, link.offset - MAX_MESSAGES)) as entries:
            async for entry in entries:
                if entry.position <= link.offset and entry.owner == link.owner:
                    found.append(entry)
                if entry.position >= link.offset:
                    break
    return recalled(found)

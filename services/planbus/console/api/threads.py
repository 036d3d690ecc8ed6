"""Talking to an app: a thread's messages, and a run's reply as it is written."""

from collections.abc import AsyncGenerator
from contextlib import aclosing
from typing import Any, Literal

from msgspec import Struct

from planbus.client.stream import Chunk, RunStream
from planbus.client.threads import ThreadClient, ThreadConflict, make_post
from planbus.console.access import CLIENT, READER
from planbus.console.api.confined import confine_event
from planbus.console.api.steering import Started
from planbus.console.backend import Backend
from planbus.console.routing import STABLE, Conflict, Limit, NotFound, Position, Routes, Sent
from planbus.gateways.callers import NotTaken
from planbus.gateways.reach import reaches_thread
from planbus.history.threads import await_reply
from planbus.plans.secrets import Mask
from planbus.runs.conversation import MAX_MESSAGES
from planbus_schemas.messages import Post
from planbus_schemas.stored import ThreadEntry

routes = Routes()

_SEND_SECONDS = 10.0


class NewMessage(Struct, kw_only=True, forbid_unknown_fields=True):
    """`app` and `principal` must be those of the thread's first message."""

    text: str
    id: str | None = None
    app: str = "default"
    principal: dict[str, Any] = {}
    limits: dict[str, int | float] = {}
    tools: list[str] | None = None
    world: dict[str, list[str]] | None = None


class ThreadMessage(Struct):
    """Only a message that was sent to the thread has an `id`."""

    role: Literal["user", "assistant"]
    content: str
    run_id: str
    id: str | None


class MessageList(Struct):
    """`next` is the `cursor` of the following page, or null at the end."""

    messages: list[ThreadMessage]
    next: int | None


@routes.post(f"{STABLE}/threads/{{thread}}/messages", CLIENT, 202)
async def send_message(backend: Backend, thread: str, body: NewMessage) -> Started:
    """Send a message, and get the run that will answer it.

    The same `id` again sends nothing.
    """
    backend.caller.require_app(body.app, body.tools)
    post = make_post(body.app, backend.caller.principal(body.principal), body.limits, body.tools)
    post.world = backend.caller.keys(body.world)
    return await deliver(backend, thread, post, body.text, body.id)


async def deliver(backend: Backend, thread: str, post: Post, text: str, message_id: str | None) -> Started:
    try:
        run = await ThreadClient(backend.bus, thread, post).send(text, message_id, _SEND_SECONDS)
    except ThreadConflict as error:
        raise Conflict(str(error)) from None
    except TimeoutError as error:
        raise NotTaken(str(error)) from None
    return Started(run.id, run.trace_id or "")


async def require_thread(backend: Backend, thread: str) -> None:
    if not await reaches_thread(backend.bus, backend.caller.identity, thread):
        raise NotFound(f'There is no thread "{thread}".')


@routes.get(f"{STABLE}/threads/{{thread}}/messages", READER)
async def list_messages(
    backend: Backend, thread: str, limit: Limit = 50, cursor: Position = 0
) -> MessageList:
    """List the messages that runs have taken, and the replies, oldest first."""
    await require_thread(backend, thread)
    await await_reply(backend.bus, thread)
    found: list[ThreadEntry] = []
    async with aclosing(backend.bus.threads.entries(thread, cursor)) as entries:
        async for entry in entries:
            # A secret that the user gives may first be used by a later run, whose planner still sees it.
            if len(found) == limit + MAX_MESSAGES:
                break
            found.append(entry)
    page, runs = found[:limit], dict.fromkeys(entry.run_id for entry in found)
    mask = await backend.masks.of(*runs) if runs else Mask()
    messages = [ThreadMessage(it.role, mask.text(it.content), it.run_id, it.message_id) for it in page]
    return MessageList(messages, page[-1].position if len(found) > limit else None)


@routes.get(f"{STABLE}/runs/{{run}}/stream", READER)
async def stream_run(
    backend: Backend, run: str, last_event_id: Position | None = None
) -> AsyncGenerator[Sent[Chunk] | None, None]:
    """Follow a run's reply as it is written, with its progress, questions and events.

    After a break, it starts with a `reset`, and gives the text and the open questions again.
    """
    async with backend.open_run(client := await backend.find_run(run)):
        pass
    yield None
    count, seen = 0, last_event_id or 0
    if last_event_id is not None:
        yield Sent(Chunk("reset"), seen)
    async with aclosing(RunStream(client).chunks()) as chunks:
        async for chunk in chunks:
            count += chunk.kind == "event"
            if chunk.kind != "event" or count > seen:
                if chunk.event:
                    await confine_event(backend, chunk.event.kind, chunk.event.data)
                yield Sent(chunk, max(count, seen))

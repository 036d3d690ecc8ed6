"""`Thread`: a conversation, whose messages start runs or reach the live one."""

import asyncio
import secrets
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import msgspec

from planbus.client.handle import RunHandle
from planbus.client.run_client import Histories, RunClient
from planbus.client.submission import json_mapping, json_value, make_submission
from planbus.history.threads import (
    await_reply,
    next_message,
    owner_at,
    owner_key,
    owner_of,
    thread_owner,
    untaken,
)
from planbus.policy.key_acl import KeyPatterns
from planbus.runs.views import messages_of
from planbus.telemetry.names import SUBMIT
from planbus.telemetry.spans import client_span
from planbus_bus.bus import Bus
from planbus_bus.stores.inbox import CLIENT, ROUTER
from planbus_bus.stores.threads import Posted
from planbus_schemas.errors import BadInput
from planbus_schemas.intents import Message
from planbus_schemas.messages import MAX_POST_LENGTH, Post, WorldKeys, wrap
from planbus_schemas.names import checked, thread_run_id
from planbus_schemas.stored import ThreadEntry

SEND_SECONDS = 30.0
_FIRST_PAUSE, _LAST_PAUSE = 0.005, 0.25


class ThreadConflict(BadInput):
    """The thread is another principal's, or the message's id has another text."""


def make_post(
    app: str,
    principal: Mapping[str, Any] | None,
    limits: Mapping[str, float] | None = None,
    tools: Sequence[str] | None = None,
    world: KeyPatterns | WorldKeys | None = None,
) -> Post:
    """What all of a thread's messages have in common."""
    given = make_submission("a message", None, None, app, principal, limits, tools, world=world)
    return Post(
        text="",
        app=given.app,
        principal=given.principal,
        limits=given.limits,
        tools=given.tools,
        world=given.world,
    )


def checked_text(text: object) -> str:
    if not isinstance(text, str):
        raise BadInput(f"A message is text, not a {type(text).__name__}.")
    if not text.strip():
        raise BadInput("The message is empty.")
    if len(text) > MAX_POST_LENGTH:
        raise BadInput(f"The message has {len(text):,} characters, and the most is {MAX_POST_LENGTH:,}.")
    return str(json_value("message", text))


class ThreadClient:
    """The command line and the console use this, and `Thread` wraps it."""

    def __init__(self, bus: Bus, thread: str, common: Post, histories: Histories | None = None) -> None:
        self._bus, self._common, self._histories = bus, common, histories
        self.id = checked("thread id", thread)
        self._owner = owner_key(common.app, common.principal)

    async def send(
        self, text: str, message_id: str | None, timeout: float | None, input: dict[str, Any] | None = None
    ) -> RunClient:
        bus, text = self._bus, checked_text(text)
        may_repeat = message_id is not None
        message_id = secrets.token_hex(8) if message_id is None else checked("message id", message_id)
        self._require_owner(await thread_owner(bus, self.id))
        if (stored := await bus.threads.message(self.id, message_id) if may_repeat else None) is None:
            await self._post(text, message_id, json_mapping("input", input))
            stored = await bus.threads.message(self.id, message_id)
        # Again, since another principal may have begun the thread meanwhile.
        last = await bus.threads.last(self.id)
        self._require_owner(await owner_at(bus, self.id, last))
        if stored is None or (stored.post.text, owner_of(stored)) != (text, self._owner):
            raise ThreadConflict(
                f'Thread "{self.id}" already has a message "{message_id}", with another text. '
                "Give each message an id of its own."
            )
        deadline = asyncio.timeout(timeout)
        try:
            async with deadline:
                return await self._run_of(stored, last)
        except TimeoutError:
            if not deadline.expired():
                raise
            raise TimeoutError(
                f'Message "{message_id}" is stored, and no run has taken it within {timeout:g} s: no router '
                "is alive, or the last run is still undoing, or has keys that the message's `world` lacks. "
                "Send it again with that id to get its run."
            ) from None

    async def _post(self, text: str, message_id: str, input: dict[str, Any]) -> None:
        name = secrets.token_hex(12)
        with client_span(SUBMIT, self._common.app, None) as span:
            post = msgspec.structs.replace(self._common, text=text, input=input, traceparent=span.traceparent)
            run_id = thread_run_id(self.id, message_id, name)
            envelope = wrap(post, id=name, sender=CLIENT, to=ROUTER, trace_id=span.trace_id, run_id=run_id)
            async with self._bus.admission.admitting(len(msgspec.json.encode(post)), post.principal):
                await self._bus.threads.post(self.id, message_id, envelope)

    async def _run_of(self, message: Posted, last: ThreadEntry | None) -> RunClient:
        """If the message is the one to start a run, that is known without a router.

        `last` is the transcript's last entry, read since the message was stored.
        """
        bus, pause = self._bus, _FIRST_PAUSE
        while True:
            with bus.ignoring_outages():
                if (last is None or last.final) and await next_message(bus, self.id, last) == message:
                    return RunClient(bus, message.run_id, message.trace_id, self._histories)
                if entry := await bus.threads.entry_of(self.id, message.id):
                    await (run := RunClient(bus, entry.run_id, None, self._histories)).read()
                    return run
                if await bus.threads.message(self.id, message.id) is None:
                    raise BadInput(f'Message "{message.id}" has been deleted with its run.')
            await asyncio.sleep(pause)
            pause = min(2 * pause, _LAST_PAUSE)
            with bus.ignoring_outages():
                last = await bus.threads.last(self.id)

    async def messages(self) -> list[Message]:
        await await_reply(self._bus, self.id)
        entries = [entry async for entry in self._bus.threads.entries(self.id)]
        waiting = [each async for each in untaken(self._bus, self.id, entries[-1] if entries else None)]
        self._require_owner(entries[-1].owner if entries else owner_of(waiting[0]) if waiting else None)
        said = messages_of(entry for entry in entries if entry.owner == self._owner)
        return said + [Message("user", each.post.text) for each in waiting]

    def _require_owner(self, owner: str | None) -> None:
        if owner not in (None, self._owner):
            raise ThreadConflict(
                f'Thread "{self.id}" belongs to another principal or app. '
                "Give the same ones as for its first message, or choose another id."
            )


class Thread:
    def __init__(self, client: ThreadClient, handle_of: Callable[[RunClient], RunHandle]) -> None:
        self._client, self._handle_of = client, handle_of
        self.id = client.id

    def __repr__(self) -> str:
        return f"<thread {self.id}>"

    async def send(
        self, text: str, *, id: str | None = None, timeout: float | None = SEND_SECONDS
    ) -> RunHandle:
        """Stores the message, and returns the run that will answer it. The same `id` again sends nothing.

        After `timeout` with no run it raises TimeoutError, and the message still reaches one.
        """
        return self._handle_of(await self._client.send(text, id, timeout))

    async def messages(self) -> list[Message]:
        """The user's messages and the replies, oldest first."""
        return await self._client.messages()

"""Threads: the messages that clients post, and the transcript that routers copy from the runs' logs.

A message is stored once under its id, and the stream's order is the thread's. It is *taken* once the
transcript has an entry with that id.
"""

from collections.abc import AsyncGenerator, Callable
from typing import NamedTuple

import msgspec

from planbus_bus.encoding.codec import DECODE_ERRORS, MalformedMessage, UnsupportedVersion, peek_fields
from planbus_bus.stores.component import Component
from planbus_bus.stores.inbox import MAX_NAME
from planbus_bus.subjects import text_of, token
from planbus_bus.transport.api import Stored
from planbus_bus.transport.consumer import Delivery, PullConsumer
from planbus_bus.transport.consumer_api import consumer_config
from planbus_schemas.errors import BadInput
from planbus_schemas.messages import MAX_POST_LENGTH, Envelope, Post
from planbus_schemas.names import checked, thread_of, thread_run_id
from planbus_schemas.stored import ThreadEntry


class Posted(NamedTuple):
    id: str
    post: Post
    trace_id: str
    #: The id of the run that it starts, if no live one takes it.
    run_id: str


class Threads(Component):
    area = "claim"

    def _messages(self, thread: str, message_id: str | None = None) -> str:
        tail = "*" if message_id is None else token(message_id)
        return f"{self._subjects.of('claim.message', thread)}.{tail}"

    def _entries(self, thread: str, run: str = "*", position: int | str = "*", message: str = "*") -> str:
        return f"{self._subjects.of('claim.thread', thread)}.{run}.{position}.{message}"

    async def post(self, thread: str, message_id: str, envelope: Envelope) -> None:
        """Does nothing if the thread has a message with that id."""
        await self._js.swap(self._messages(thread, message_id), await self._codec.encode(envelope), 0)

    async def open(self, stored: Stored | Delivery) -> tuple[str, Posted]:
        """The thread and the message. Raises MalformedMessage or UnsupportedVersion."""
        envelope = await self._codec.decode(stored.data, Envelope)
        try:
            thread, message_id = map(text_of, stored.subject.split(".")[4:])
            thread, message_id = checked("thread id", thread), checked("message id", message_id)
        except (BadInput, ValueError) as error:
            raise MalformedMessage(f"its subject does not end in THREAD.ID: {error}") from None
        if not isinstance(post := envelope.payload, Post):
            raise MalformedMessage("it is no message to a thread")
        if not post.text.strip() or len(post.text) > MAX_POST_LENGTH:
            raise MalformedMessage(f"its text is empty, or over {MAX_POST_LENGTH:,} characters")
        if max(map(len, (envelope.trace_id, post.app, post.traceparent or ""))) > MAX_NAME:
            raise MalformedMessage(f"its trace id or app is over {MAX_NAME} characters")
        run_id = thread_run_id(thread, message_id, envelope.id)
        return thread, Posted(message_id, post, envelope.trace_id, run_id)

    async def message(self, thread: str, message_id: str) -> Posted | None:
        stored = await self._js.last(self._stream, self._messages(thread, message_id))
        try:
            return (await self.open(stored))[1] if stored else None
        except (MalformedMessage, UnsupportedVersion):
            return None

    async def messages_after(self, thread: str, message_id: str | None) -> AsyncGenerator[Posted, None]:
        """From the first, if that message is gone. It stops at one that only a newer planbus can read."""
        newest, after = await self._js.last(self._stream, self._messages(thread)), 0
        if newest is None or newest.subject == self._messages(thread, message_id):
            return
        if message_id and (known := await self._js.last(self._stream, self._messages(thread, message_id))):
            after = known.seq
        async for stored in self._js.read_sparse(self._stream, self._messages(thread), after, newest):
            try:
                yield (await self.open(stored))[1]
            except MalformedMessage:
                continue  # The router that gets it from the feed makes it a dead letter.
            except UnsupportedVersion:
                return

    def feed(self, deliver: Callable[[Delivery], None]) -> PullConsumer:
        """Every message, once, for the router that pulls it."""
        config = consumer_config("messages", self._subjects.under("claim.message"), max_ack_pending=4096)
        return PullConsumer(self._js, self._stream, config, 256, deliver)

    async def reject(self, delivery: Delivery, reason: str) -> None:
        """No run will take the message, so no run's deletion would remove it."""
        await self._dead_letters.put(delivery.subject, delivery.data, reason)
        await self._js.delete(self._stream, delivery.seq)

    async def all_messages(self) -> AsyncGenerator[tuple[str, Stored], None]:
        """The stored messages of every thread, each after its thread's id."""
        async for stored in self._js.read(self._stream, self._subjects.under("claim.message")):
            yield text_of(stored.subject.split(".")[4]) or "", stored

    async def all_entries(self) -> AsyncGenerator[ThreadEntry, None]:
        async for stored in self._js.read(self._stream, self._subjects.under("claim.thread")):
            if entry := self._decode(stored):
                yield entry

    async def append(self, thread: str, entry: ThreadEntry) -> None:
        """Idempotent. Append in order, since readers go by the order of the stream."""
        subject = self._entries(thread, _suffix(entry.run_id), entry.position, token(entry.message_id or ""))
        await self._js.swap(subject, msgspec.json.encode(entry), 0)

    async def last(self, thread: str) -> ThreadEntry | None:
        stored = await self._js.last(self._stream, self._entries(thread))
        if stored is None:
            return None
        if entry := self._decode(stored):
            return entry
        return next(reversed([each async for each in self.entries(thread)]), None)

    async def entry_of(self, thread: str, message_id: str) -> ThreadEntry | None:
        stored = await self._js.last(self._stream, self._entries(thread, message=token(message_id)))
        return self._decode(stored) if stored else None

    async def entries(self, thread: str, after: int = 0) -> AsyncGenerator[ThreadEntry, None]:
        """Those whose position is greater than `after`."""
        start = after > 0 and await self._js.last(self._stream, self._entries(thread, position=after))
        seq = start.seq if start else 0
        async for stored in self._js.read_sparse(self._stream, self._entries(thread), seq):
            if (entry := self._decode(stored)) and entry.position > after:
                yield entry

    def _decode(self, stored: Stored) -> ThreadEntry | None:
        try:
            return msgspec.json.decode(stored.data, type=ThreadEntry)
        except DECODE_ERRORS as error:
            self._dead_letters.skip(stored, f"it is not an entry of a thread: {error}")
            return None

    async def purge_run(self, run_id: str) -> None:
        """Removes a deleted run's part of its thread. Messages go first, or they would look untaken."""
        if (thread := thread_of(run_id)) is None:
            return
        entries, newest = self._entries(thread, _suffix(run_id)), 0
        async for entry in self._js.read_sparse(self._stream, entries):
            message_id, newest = text_of(entry.subject.rpartition(".")[2]), entry.seq
            stored = message_id and await self._js.last(self._stream, self._messages(thread, message_id))
            # If the entry has gone meanwhile, this is a new message that uses the id again.
            if message_id and stored and await self._js.last(self._stream, entry.subject):
                blobs = thread_run_id(thread, message_id, str(peek_fields(stored.data).get("id")))
                await self._js.purge(self._subjects.stream("blob"), f"{self._subjects.of('blob', blobs)}.>")
                await self._js.purge(self._stream, stored.subject, seq=stored.seq + 1)
        if newest:
            await self._js.purge(self._stream, entries, seq=newest + 1)


def _suffix(run_id: str) -> str:
    return run_id.rpartition("~")[2]

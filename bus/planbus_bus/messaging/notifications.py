"""Notifications: each reaches the processes that listen at that moment, at most once."""

import logging
from collections.abc import Callable

from nats.aio.msg import Msg

from planbus_bus.encoding.codec import MalformedMessage, UnsupportedVersion
from planbus_bus.messaging.durables import SubscriptionFilter, subjects_of
from planbus_bus.messaging.feeds import LiveFeed, Received, RunFeed
from planbus_bus.stores.component import Component
from planbus_bus.stores.registry import PAUSES_KEY
from planbus_bus.subjects import token
from planbus_bus.transport.listeners import Listener
from planbus_schemas.messages import Ended, Envelope, Interrupt, Progress, Streamed

log = logging.getLogger("planbus.bus")

#: Each of these payloads is published on AREA.RUN.
_AREAS: dict[type, str] = {
    Ended: "outcome",
    Progress: "progress",
    Streamed: "progress",
    Interrupt: "interrupt",
}

Handler = Callable[[Envelope], None]
#: A signal carries no data: the listener reads the store to learn what has changed.
Wake = Callable[[], object]


class Notifications(Component):
    async def publish(self, envelope: Envelope) -> None:
        subject = self._subjects.of(_AREAS[type(envelope.payload)], envelope.run_id or "")
        await self._connection.publish(subject, await self._codec.encode(envelope))

    async def on_outcome(self, run_id: str, handler: Handler) -> Listener:
        return await self.listen(self._subjects.of("outcome", run_id), handler)

    async def on_progress(self, run_id: str | None, handler: Handler) -> Listener:
        """Progress and streamed text. With None, of every run."""
        every = self._subjects.under("progress")
        return await self.listen(every if run_id is None else self._subjects.of("progress", run_id), handler)

    async def on_interrupt(self, handler: Handler) -> Listener:
        return await self.listen(self._subjects.under("interrupt"), handler)

    async def on_record(self, run_id: str, wake: Wake) -> Listener:
        return await self.signal(self._subjects.of("events", run_id), wake)

    async def on_question(self, wake: Wake) -> Listener:
        return await self.signal(self._subjects.under("question"), wake)

    async def on_registry_change(self, wake: Wake) -> Listener:
        return await self.signal(self._subjects.under("registry"), wake)

    async def on_pause_change(self, wake: Wake) -> Listener:
        return await self.signal(self._subjects.of("registry", PAUSES_KEY), wake)

    async def listen(self, subject: str, handler: Handler) -> Listener:
        async def handle(message: Msg) -> None:
            try:
                envelope = await self._codec.decode(message.data, Envelope)
                expected = [_AREAS.get(type(envelope.payload)), token(envelope.run_id or "")]
                if message.subject.split(".")[2:] != expected:
                    raise MalformedMessage("its payload or run id is not the one that its subject names")
            except MalformedMessage as error:
                self._dead_letters.put_nowait(message.subject, message.data, str(error))
            except UnsupportedVersion as error:
                log.debug("Ignored a notification on %r: %s", message.subject, error)
            else:
                handler(envelope)

        return await self._listeners.add(subject, handle)

    async def signal(self, subject: str, wake: Wake) -> Listener:
        async def handle(_: Msg) -> None:
            wake()

        return await self._listeners.add(subject, handle)

    def run_feed(self, run_id: str) -> RunFeed:
        return RunFeed(self._js, self._subjects, self._listeners, run_id)

    def live_feed(self, selection: SubscriptionFilter, group: str | None, variant: str = "") -> LiveFeed:
        """The feeds with the same `group` and `variant` share the messages between them."""
        queue_group = token(group) + (variant and f"~{variant}") if group else ""
        return LiveFeed(self._connection, subjects_of(selection, self._subjects, "events"), queue_group)

    def change_feed(self) -> LiveFeed:
        """Every record and question, and every change to the world if this user may read the world."""
        sees_world = self._connection.may_publish(f"$JS.API.STREAM.INFO.{self._subjects.stream('world')}")
        areas = ["events", "question", *["changed"] * sees_world]
        return LiveFeed(self._connection, [*map(self._subjects.under, areas)], "")

    def report_unreadable(self, received: Received, reason: str) -> None:
        """A record is dead-lettered under its subject in the log, so that all readers make one entry."""
        subject = received.subject
        if received.seq and received.area != "topic":
            subject = f"{self._subjects.of('log')}.{subject.rpartition('.')[2]}"
        self._dead_letters.put_nowait(subject, received.data, reason, received.seq)

"""`client.subscribe`: the events of runs, or the broadcasts on topics, one at a time."""

import typing
from collections import deque
from collections.abc import AsyncIterator, Sequence
from typing import Any, Generic, Self, TypeVar

import msgspec

from planbus.client.names import checked_name
from planbus.client.run_client import RunClient
from planbus.common.json_values import digest
from planbus.common.text import suggest
from planbus_bus.bus import Bus
from planbus_bus.encoding.codec import MalformedMessage, UnsupportedVersion
from planbus_bus.messaging.durables import SubscriptionFilter
from planbus_bus.messaging.feeds import Feed, Received, RunFeed
from planbus_schemas import events as e
from planbus_schemas import messages as m
from planbus_schemas.codes import RunStatus
from planbus_schemas.errors import BadInput
from planbus_schemas.intents import Checkpoint
from planbus_schemas.names import checked

KINDS: list[str] = [kind.__struct_config__.tag for kind in typing.get_args(e.Event)]
_MAX_TOPICS = 100
_UNSUPPORTED_RETRY_SECONDS = 60.0


class Event(msgspec.Struct, kw_only=True):
    """One event of a run. `data` has its fields, and `status` is the run's after the record that holds it."""

    id: str
    run_id: str
    trace_id: str
    at: float
    status: RunStatus
    kind: str
    data: Any


class Notice(msgspec.Struct, kw_only=True):
    """One broadcast."""

    id: str
    topic: str
    sender: str
    trace_id: str
    body: Any


T = TypeVar("T", Event, Notice)


def events_of(record: e.Record) -> list[Event]:
    return [
        Event(
            id=f"{record.commit}-{index}",
            run_id=record.run_id,
            trace_id=record.trace_id,
            at=record.at,
            status=record.status,
            kind=str(event.__struct_config__.tag),
            data=_without_checkpoints(event),
        )
        for index, event in enumerate(record.events)
    ]


def _without_checkpoints(event: e.Event) -> e.Event:
    """A planner's memory has its instructions, and may have secrets in a form that no mask finds."""
    if isinstance(event, e.Checkpointed):
        return e.Checkpointed(checkpoint=Checkpoint())
    return msgspec.structs.replace(event, checkpoints=[]) if isinstance(event, e.Forked) else event


def subscription_filter(
    topics: Sequence[str], run: str | None, kinds: str | Sequence[str] | None
) -> SubscriptionFilter:
    if topics and (run is not None or kinds is not None):
        raise BadInput("`run` and `kinds` are for the events of runs. Leave them out, or name no topic.")
    if len(topics) > _MAX_TOPICS:
        raise BadInput(f"One subscription takes up to {_MAX_TOPICS} topics.")
    wanted = list(kinds) if isinstance(kinds, list | tuple | set) else [] if kinds is None else [kinds]
    if kinds is not None and not wanted:
        raise BadInput("`kinds` is empty, so nothing would arrive. Leave it out for every kind.")
    for kind in wanted:
        if kind not in KINDS:
            hint = suggest(str(kind), KINDS) or f" Use any of: {', '.join(KINDS)}."
            raise BadInput(f"{kind!r:.100} is not a kind of event.{hint}")
    return SubscriptionFilter(
        topics=sorted({checked_name("a topic", topic) for topic in topics}),
        run=None if run is None else checked("run id", run),
        kinds=sorted(set(map(str, wanted))),
    )


class Subscription(Generic[T]):
    """Receives messages inside `async with`, or for the duration of an `async for`.

    A message counts as handled once the loop asks for more, or the `async with` ends without an error.
    """

    def __init__(
        self, bus: Bus, selection: SubscriptionFilter, durable: str | None, group: str | None
    ) -> None:
        if durable is not None and group is not None:
            raise BadInput("Subscribers to one `durable` name are already a group. Leave `group` out.")
        self._bus = bus
        self._selection = selection
        self._durable = None if durable is None else checked_name("a subscription's name", durable)
        self._group = None if group is None else checked_name("a group's name", group)
        self._feed: Feed | None = None
        self._open = self._ended = False
        self._current: Received | None = None
        # The items of the current message that have not been yielded. None until it has been decoded.
        self._items: deque[Any] | None = None

    @property
    def missed(self) -> int:
        """How many messages a live subscription has dropped for being read too slowly."""
        return self._feed.missed if self._feed else 0

    async def __aenter__(self) -> Self:
        if self._feed:
            raise BadInput("This subscription has been used. Call client.subscribe(...) again.")
        self._feed = await self._make_feed()
        await self._feed.start()
        self._open = True
        return self

    async def _make_feed(self) -> Feed:
        bus, selection = self._bus, self._selection
        if self._durable:
            return await bus.durables.open(self._durable, selection)
        if selection.run and not self._group:
            await RunClient(bus, selection.run).require()
            return bus.notifications.run_feed(selection.run)
        # Kinds are filtered in this process, so members that want different kinds must not share messages.
        variant = digest(selection.kinds) if selection.kinds else ""
        return bus.notifications.live_feed(selection, self._group, variant)

    async def __aexit__(self, error: type[BaseException] | None, *_: object) -> None:
        assert self._feed
        self._open = False
        await self._feed.close()
        if self._current and (delivery := self._current.delivery):
            await (delivery.ack() if error is None and self._items == deque() else delivery.nak())
        await self._bus.flush()

    def __aiter__(self) -> AsyncIterator[T]:
        return self if self._open else self._iterate_and_close()

    async def _iterate_and_close(self) -> AsyncIterator[T]:
        async with self:
            async for each in self:
                yield each

    async def __anext__(self) -> T:
        if not (self._open and self._feed):
            raise BadInput("Use the subscription inside `async with`, or in an `async for`.")
        # The state is consistent at every await, so a timeout around this call loses nothing.
        while not self._items:
            if self._current is None:
                if self._ended:
                    raise StopAsyncIteration
                self._current = await self._feed.take()
            if self._items is None:
                self._items = deque(await self._decode(self._current))
            else:
                done, self._current, self._items = self._current, None, None
                if done and done.delivery:
                    await done.delivery.ack()
        item: T = self._items.popleft()
        return item

    async def _decode(self, received: Received) -> Sequence[Event | Notice]:
        try:
            return await (self._notices(received) if self._selection.topics else self._events(received))
        except (MalformedMessage, UnsupportedVersion) as error:
            self._bus.notifications.report_unreadable(received, f"a subscriber cannot read it: {error}")
            if isinstance(error, UnsupportedVersion) and received.delivery:
                self._current = received._replace(delivery=None)
                await received.delivery.nak(_UNSUPPORTED_RETRY_SECONDS)
            return []

    async def _notices(self, received: Received) -> list[Notice]:
        envelope = await self._bus.agents.open_notice(received.subject, received.data)
        assert isinstance(envelope.payload, m.Notice)
        topic, body = envelope.payload.topic, envelope.payload.body
        return [
            Notice(id=envelope.id, topic=topic, sender=envelope.sender, trace_id=envelope.trace_id, body=body)
        ]

    async def _events(self, received: Received) -> list[Event]:
        record = await self._bus.log.open(received.subject, received.data)
        self._ended = isinstance(self._feed, RunFeed) and record.status.ended
        kinds = self._selection.kinds
        return [event for event in events_of(record) if event.kind in kinds or not kinds]

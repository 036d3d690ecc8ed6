"""Durable subscriptions: consumers on the run log or on the topics, with their filter as metadata."""

import contextlib
from typing import Any

import msgspec

from planbus_bus.encoding.codec import DECODE_ERRORS
from planbus_bus.messaging.feeds import DurableFeed
from planbus_bus.stores.component import Component
from planbus_bus.subjects import Subjects, text_of
from planbus_bus.transport import consumer_api
from planbus_bus.transport.api import Refused
from planbus_schemas.errors import BadInput, PlanbusError

_AREAS = ("log", "topic")


class SubscriptionFilter(msgspec.Struct, kw_only=True):
    """With no topics, it selects the events of runs."""

    topics: list[str] = []
    run: str | None = None
    kinds: list[str] = []

    def __str__(self) -> str:
        if self.topics:
            return f"topic {', '.join(map(repr, self.topics))}"
        return f"{', '.join(self.kinds) or 'events'} of {f'run {self.run!r}' if self.run else 'all runs'}"


def subjects_of(selection: SubscriptionFilter, subjects: Subjects, area: str) -> list[str]:
    """`area` is where the records are read from: `log` or `events`."""
    if selection.topics:
        return [f"{subjects.of('topic', topic)}.*" for topic in selection.topics]
    return [subjects.of(area, selection.run) if selection.run else f"{subjects.of(area)}.*"]


class DurableInfo(SubscriptionFilter, kw_only=True):
    """`backlog` counts the notices, or the records of events, that are not acknowledged yet."""

    name: str
    backlog: int = 0


class Durables(Component):
    async def open(self, name: str, selection: SubscriptionFilter) -> DurableFeed:
        stream = self._subjects.stream("topic" if selection.topics else "log")
        wanted = DurableInfo(name=name, **msgspec.structs.asdict(selection))
        config = consumer_api.consumer_config(
            self._subjects.consumer(name),
            "",
            filter_subjects=subjects_of(selection, self._subjects, "log"),
            deliver_policy="all" if selection.run else "new",
            metadata={"planbus": msgspec.json.encode(wanted).decode()},
        )
        if not (found := await self._find(name)):
            try:
                await consumer_api.ensure_consumer(self._js, stream, config)
            except Refused as refusal:
                if refusal.code != consumer_api.TOO_MANY_CONSUMERS:
                    raise
                raise PlanbusError(
                    "The server allows no more durable subscriptions. See `planbus subscriptions`."
                ) from None
            found = await self._find(name)
        for _, known in found:
            if msgspec.structs.replace(known, backlog=0) != wanted:
                raise BadInput(
                    f"The durable subscription {name!r} is to {known}, not to {wanted}. "
                    "Choose another name, or remove it with `planbus subscriptions --remove NAME`."
                )
        return DurableFeed(self._js, name, stream, config)

    async def _find(self, name: str) -> list[tuple[str, DurableInfo]]:
        streams, consumer = map(self._subjects.stream, _AREAS), self._subjects.consumer(name)
        infos = [(each, await consumer_api.consumer_info(self._js, each, consumer)) for each in streams]
        return [(stream, _info_of(info)) for stream, info in infos if info]

    async def all(self) -> list[DurableInfo]:
        streams = map(self._subjects.stream, _AREAS)
        found = [
            _info_of(info)
            for stream in streams
            async for info in consumer_api.list_consumers(self._js, stream)
        ]
        return sorted(found, key=lambda each: each.name)

    async def remove(self, name: str) -> None:
        if not (found := await self._find(name)):
            raise BadInput(f"There is no durable subscription {name!r}. `planbus subscriptions` lists them.")
        for stream, _ in found:
            await self._js.api(f"CONSUMER.DELETE.{stream}.{self._subjects.consumer(name)}")


def _info_of(info: dict[str, Any]) -> DurableInfo:
    config = info["config"]
    # A consumer that another NATS client made has no metadata, so describe it by its filters.
    filters = config.get("filter_subjects") or [config.get("filter_subject") or ">"]
    names = [text_of(name) or name for each in filters for name in each.split(".")[3:4]] or ["*"]
    durable = DurableInfo(name=info["name"], topics=names if info["stream_name"].endswith("TOPIC") else [])
    with contextlib.suppress(KeyError, *DECODE_ERRORS):
        durable = msgspec.json.decode(config["metadata"]["planbus"], type=DurableInfo)
    durable.backlog = info["num_pending"] + info["num_ack_pending"]
    return durable

"""Keeps the messages on the subjects of run triggers, until each trigger has read them.

A subject can have only one stream. If the user has one for it, that is read, and never changed. Otherwise the
namespace's `TRIGGER` stream takes the subject, and stores each message under `trigger.on.SUBJECT`.
"""

import re
import time
from collections.abc import AsyncGenerator, Collection, Mapping
from typing import Any, NamedTuple

from planbus_bus.access.rights import includes, overlaps
from planbus_bus.provisioning.limits import MIN_STREAM_BYTES, limits_of
from planbus_bus.provisioning.store_format import METADATA
from planbus_bus.stores.component import Component, Context
from planbus_bus.transport.api import NAME_IN_USE, Refused, Stored
from planbus_bus.transport.jetstream import JetStream
from planbus_schemas.errors import BadInput

MAX_WAITING = 1_000_000
_MAX_BYTES = 16 * MIN_STREAM_BYTES
_OF_A_NAMESPACE = re.compile(r"planbus_(.+)_TRIGGER")
# A user's stream may be down while planbus's are up, and must not hold up the other triggers.
_FOREIGN_SECONDS = 2.0


class Extent(NamedTuple):
    """The sequences that a stream holds now."""

    #: Empty for the namespace's own. Else its name and when it was created, since a name can be used again.
    stream: str
    first: int
    last: int


class Captures(Component):
    area = "trigger"

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self._foreign = JetStream(self._connection, _FOREIGN_SECONDS)
        self._prefix = f"{self._subjects.of('trigger', 'on')}."

    async def exists(self) -> bool:
        return self._stream in await self._js.streams_of(self._subjects.under("trigger"))

    async def _own_config(self) -> dict[str, Any] | None:
        return (await self._js.api(f"STREAM.INFO.{self._stream}"))["config"] if await self.exists() else None

    async def captured(self) -> list[str]:
        """The subjects that the namespace's own stream takes."""
        return self._captured_by(await self._own_config())

    def _captured_by(self, config: dict[str, Any] | None) -> list[str]:
        taken = config["subjects"] if config else []
        return [each for each in taken if each != self._subjects.under("trigger")]

    async def foreign_stream(self, subject: str) -> str:
        """The name of the user's stream that holds the subject, or "". Raises BadInput if it is unusable."""
        others = [name for name in await self._js.streams_of(subject) if name != self._stream]
        for name in others:
            if found := _OF_A_NAMESPACE.fullmatch(name):
                raise BadInput(
                    f'a trigger of namespace "{found[1]}" has that subject, and only one stream can. '
                    f"Use another subject, or delete the stream {name} and make one of your own for both."
                )
            config = (await self._foreign.api(f"STREAM.INFO.{name}"))["config"]
            if not any(includes(each, subject) for each in config.get("subjects", ())):
                raise BadInput(
                    f"the stream {name} holds only a part of that subject. Narrow it, or widen the stream."
                )
            if config["retention"] != "limits" or config.get("subject_transform"):
                raise BadInput(
                    f"the stream {name} holds that subject, and removes or renames its messages. "
                    "Use a stream with limits retention and no subject transform, or another subject."
                )
        return others[0] if others else ""

    async def capture(self, wanted: Collection[str], before: list[str]) -> bool:
        """Have the own stream take these subjects in place of those `before`. False if they are the same.

        An update cannot be conditional. So a caller that gets True works out the subjects and calls again.
        If two subjects overlap in part, the one that is already captured stays.
        """
        chosen: list[str] = []
        for subject in sorted(wanted, key=lambda each: (each not in before, each)):
            is_covered = any(other != subject and includes(other, subject) for other in wanted)
            if not is_covered and not any(overlaps(subject, other) for other in chosen):
                chosen.append(subject)
        if set(chosen) == set(before):
            return False
        if self._captured_by(config := await self._own_config()) != before:
            return True
        transform = {"src": ">", "dest": f"{self._prefix}>"}
        settings = {"subjects": [self._subjects.under("trigger"), *chosen], "subject_transform": transform}
        try:
            if config:
                await self._js.api(f"STREAM.UPDATE.{self._stream}", config | settings)
            else:
                # Sequences name runs, so a stream that is made again must not repeat them.
                await self.create(first_seq=int(time.time() * 1e6), **settings)
        except Refused as refusal:
            # Another process may have created it meanwhile.
            if refusal.code != NAME_IN_USE and await self.captured() == before:
                raise BadInput(f"no stream can keep its messages. {refusal}") from None
        return True

    async def create(self, **settings: Any) -> None:
        """With no `subjects`, it stores what is published under `trigger` as it is, which a restore needs."""
        claims = (await self._js.api(f"STREAM.INFO.{self._subjects.stream('claim')}"))["config"]
        limits = limits_of(await self._js.api("INFO"), claims["num_replicas"])
        config = {
            "name": self._stream,
            "subjects": [self._subjects.under("trigger")],
            "allow_direct": True,
            "num_replicas": claims["num_replicas"],
            "metadata": METADATA,
            "max_msgs": MAX_WAITING,
            "discard": "new",
        }
        if limits.max_bytes_required:
            config["max_bytes"] = int(min(_MAX_BYTES, limits.stream_bytes, limits.storage - limits.reserved))
        await self._js.api(f"STREAM.CREATE.{self._stream}", config | settings)

    async def delete(self) -> None:
        if await self.exists():
            await self._js.api(f"STREAM.DELETE.{self._stream}")

    async def extent(self, stream: str) -> Extent:
        """`stream` is a user's stream, as its name or as `Extent.stream`, or "" for the namespace's own."""
        name = stream.partition(" ")[0]
        info = await (self._foreign if name else self._js).api(f"STREAM.INFO.{name or self._stream}")
        return Extent(
            name and f"{name} {info['created']}", info["state"]["first_seq"], info["state"]["last_seq"]
        )

    async def is_nearly_full(self) -> bool:
        info = await self._js.api(f"STREAM.INFO.{self._stream}")
        config, state = info["config"], info["state"]
        return bool(max(state["messages"] / config["max_msgs"], state["bytes"] / config["max_bytes"]) > 0.95)

    async def read(self, stream: str, subject: str, after: int, up_to: int) -> AsyncGenerator[Stored, None]:
        """Each message has the subject that it was published on."""
        if name := stream.partition(" ")[0]:
            async for stored in self._foreign.read(name, subject, after, up_to):
                yield stored
        else:
            async for stored in self._js.read(self._stream, self._prefix + subject, after, up_to):
                yield stored._replace(subject=stored.subject.removeprefix(self._prefix))

    async def trim(self, positions: Mapping[str, int], up_to: int) -> None:
        """Purge what every reader has passed. `positions` are by subject, and were read after `up_to`."""
        if not (config := await self._own_config()):
            return
        captured, floor = self._captured_by(config), min([up_to, *positions.values()])
        # This also takes the messages of subjects that are no longer captured.
        bounds = {self._subjects.under("trigger"): floor}
        for subject in captured:
            passed = min([up_to, *(at for each, at in positions.items() if overlaps(each, subject))])
            bounds |= {self._prefix + subject: passed} if passed > floor else {}
        for subject, passed in bounds.items():
            if (first := await self._js.next(self._stream, subject, 0)) and first.seq <= passed:
                await self._js.purge(self._stream, subject, seq=passed + 1)

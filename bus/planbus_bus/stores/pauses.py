"""Has the server deliver nothing from the live queues of the pools that the registry says are paused."""

import contextlib
from typing import Any

from planbus_bus.stores.component import Component, Context
from planbus_bus.stores.registry import Registry
from planbus_bus.subjects import queue_name_of
from planbus_bus.transport import consumer_api
from planbus_bus.transport.api import Refused

# The server wants a deadline. This one also tells planbus's pauses from those that an operator has made.
_UNTIL = "2200-01-01T00:00:00Z"
_MAX_ROUNDS = 10


class ConsumerPauses(Component):
    area = "call"

    def __init__(self, context: Context, registry: Registry) -> None:
        super().__init__(context)
        self._registry = registry

    @property
    def may_apply(self) -> bool:
        return self._connection.may_publish(f"$JS.API.CONSUMER.PAUSE.{self._stream}.consumer")

    async def apply(self) -> None:
        """Its writes are not conditional, so it goes on until it finds nothing left to change."""
        for _ in range(_MAX_ROUNDS):
            if not (changes := await self.unapplied()):
                return
            for name, paused in changes.items():
                # The consumer may have been removed since.
                with contextlib.suppress(Refused):
                    body = {"pause_until": _UNTIL} if paused else {}
                    await self._js.api(f"CONSUMER.PAUSE.{self._stream}.{name}", body)

    async def unapplied(self) -> dict[str, bool]:
        """The consumers that differ from the registry, each with whether it is to be paused."""
        await self._registry.refresh()
        if self._registry.pauses is None:
            return {}
        changes = {}
        async for info in consumer_api.list_consumers(self._js, self._stream):
            queue = queue_name_of(info["config"].get("filter_subject", ""))
            if queue and (wanted := self._registry.pause_of(queue) is not None) != _is_paused(info):
                changes[info["name"]] = wanted
        return changes


def _is_paused(info: dict[str, Any]) -> bool:
    return bool(info["config"].get("pause_until") == _UNTIL)

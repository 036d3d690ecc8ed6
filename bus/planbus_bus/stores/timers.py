"""Durable timers, as message schedules. One that fires is passed on to the router's inbox."""

import asyncio
import math
import time
from collections.abc import Callable
from datetime import UTC, datetime

from planbus_bus.provisioning.limits import format_bytes
from planbus_bus.subjects import Subjects
from planbus_bus.transport.consumer import Delivery, PullConsumer, consumer_config
from planbus_bus.transport.jetstream import JetStream, Outgoing
from planbus_schemas.errors import StorageFull

# Of the stream's `max_bytes`. The rest is for writes under way, and the copy that a firing makes.
_USABLE_SHARE = 0.9
# So many routers may each use up their part of the free bytes before any of them looks again.
_ROUTERS = 16
_OVERHEAD_BYTES = 512
_FRESH_SECONDS, _UNBOUNDED_SECONDS = 0.5, 60


class Timers:
    def __init__(self, js: JetStream, subjects: Subjects) -> None:
        self._js = js
        self._subjects = subjects
        self._lock = asyncio.Lock()
        self._allowance, self._good_until = 0.0, -math.inf

    async def wait_for_capacity(self, data: bytes) -> None:
        """Before each write. At its `max_bytes` the stream drops old timers, and cannot be set not to."""
        size, problems = len(data) + _OVERHEAD_BYTES, self._js.connection.problems
        async with self._lock:
            while size > self._allowance or time.monotonic() > self._good_until:
                info = await self._js.api(f"STREAM.INFO.{self._subjects.stream('timer')}")
                used, most = info["state"]["bytes"], info["config"].get("max_bytes", 0)
                if (free := most * _USABLE_SHARE - used if most > 0 else math.inf) >= size:
                    self._allowance = max(free / _ROUTERS, size)
                    self._good_until = time.monotonic() + (_FRESH_SECONDS if most > 0 else _UNBOUNDED_SECONDS)
                    problems.clear(Timers)
                    break
                full = (
                    f"The stream {info['config']['name']} is full at {format_bytes(most)}. {StorageFull.FIX}"
                )
                if self._js.retry_timeout is not None:
                    raise StorageFull(full)
                problems.report(Timers, full)
                await asyncio.sleep(_FRESH_SECONDS)
            self._allowance -= size

    def message(self, run_id: str, timer_id: str, at: float, data: bytes) -> Outgoing:
        """Each timer has its own subject, so none replaces another."""
        when = datetime.fromtimestamp(at, UTC).strftime("%Y-%m-%dT%H:%M:%S.%fZ")
        headers = {
            "Nats-Msg-Id": timer_id,
            "Nats-Schedule": f"@at {when}",
            "Nats-Schedule-Target": self._subjects.of("timer.due", run_id),
        }
        return Outgoing(self._subjects.of("timer.set", run_id, timer_id), data, headers)

    def due(self, deliver: Callable[[Delivery], None]) -> PullConsumer:
        config = consumer_config("due", self._subjects.under("timer.due"))
        return PullConsumer(self._js, self._subjects.stream("timer"), config, 256, deliver)

"""Durable timers, as message schedules. One that fires is passed on to the router's inbox."""

from collections.abc import Callable
from datetime import UTC, datetime

from planbus_bus.jetstream import JetStream, Outgoing
from planbus_bus.queues import Delivery, Queue, consumer_config
from planbus_bus.subjects import Subjects


class Timers:
    def __init__(self, js: JetStream, subjects: Subjects) -> None:
        self._js = js
        self._subjects = subjects

    def message(self, run_id: str, timer_id: str, at: float, data: bytes) -> Outgoing:
        """Each timer has its own subject, so none replaces another."""
        when = datetime.fromtimestamp(at, UTC).strftime("%Y-%m-%dT%H:%M:%S.%fZ")
        headers = {
            "Nats-Msg-Id": timer_id,
            "Nats-Schedule": f"@at {when}",
            "Nats-Schedule-Target": self._subjects.of("timer.due", run_id),
        }
        return Outgoing(self._subjects.of("timer.set", run_id, timer_id), data, headers)

    def due(self, deliver: Callable[[Delivery], None]) -> Queue:
        config = consumer_config("due", self._subjects.under("timer.due"))
        return Queue(self._js, self._subjects.stream("timer"), config, 256, deliver)

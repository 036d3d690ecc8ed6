"""Pulls from JetStream consumers, and renews the leases of the messages that it delivers.

It uses the raw pull API, since nats-py's `fetch` hides the server's statuses and cannot be cancelled cleanly.
"""

import asyncio
import heapq
import itertools
import math
from collections.abc import Awaitable, Callable
from typing import Any, NamedTuple

import msgspec
from nats.aio.msg import Msg

from planbus_bus.trace import valid_traceparent
from planbus_bus.transport import consumer_api
from planbus_bus.transport.api import JetStreamApi, Refused
from planbus_bus.transport.connection import Connection, Subscription
from planbus_bus.transport.tasks import Tasks
from planbus_schemas.errors import PlanbusError

# Shorter than a lease, so that a frozen process's open pull does not get the same message a second time.
_PULL_SECONDS = 2.5
# Among over 100 consumers, an idle one pulls less often. It asks for one message, so it cannot get one twice.
# The server keeps the reply route to another account for 10 s.
_MANY_CONSUMERS, _IDLE_PULL_SECONDS = 100, 8.0
# On a slow link, consumers with large messages make exclusive pulls: one at a time, for only what is waiting.
# If the messages of such a pull take longer than the second figure, the link is still slow.
_EXCLUSIVE_SECONDS, _STILL_SLOW_SECONDS = 0.01, 0.15
# A pull fits one message of the largest size that planbus sends, which takes 1 s at 2 Mbit/s. Many small
# messages on a fast link get more, or a router's pulls would run out and its messages go to other routers.
_PULL_BYTES, _MAX_PULL_BYTES = 320 << 10, 5 << 20
_LARGE_BYTES = 16 << 10
# One is open while the other is replaced.
_OPEN_PULLS = 2
# An echo is a message to ourselves. It arrives behind all that the server had already sent.
_ECHO, _ECHO_BYTES = "echo", 200_000
# Once a status or an echo is late, the link counts as slow for a while.
_LATE_SECONDS, _SLOW_SECONDS = 0.5, 10.0
# A pull that is overdue by this long is lost.
_LOST_SECONDS = 30.0
# A fault that ends sooner, as at a change of leader, is not reported.
_GRACE_SECONDS = 3.0
_TICK_SECONDS = consumer_api.LEASE_SECONDS / 4
_REQUESTS_AT_ONCE, _REPAIRS_AT_ONCE = 8, 256


class Delivery:
    """A message whose lease is renewed until `ack` or `nak`. An ack counts even after a redelivery."""

    __slots__ = ("_key", "_queue", "_reply", "data", "headers", "subject")

    def __init__(self, queue: "PullConsumer", message: Msg, key: tuple[str, str]) -> None:
        self._queue = queue
        self._key = key
        self._read(message)

    def _read(self, message: Msg) -> None:
        self._reply = message.reply
        self.subject = message.subject
        self.data = message.data
        self.headers = message.headers or {}
        if "traceparent" in self.headers and not valid_traceparent(self.headers["traceparent"]):
            del self.headers["traceparent"]

    @property
    def num_delivered(self) -> int:
        tokens = self._reply.split(".")
        return int(tokens[4 if len(tokens) == 9 else 6])

    @property
    def seq(self) -> int:
        return int(self._key[0])

    @property
    def stored_at(self) -> float:
        """By the server's clock."""
        return int(self._key[1]) / 1e9

    async def ack(self) -> None:
        await self._queue._release(self, b"")

    async def nak(self, delay: float = 0) -> None:
        body = b'-NAK {"delay":%d}' % (min(delay, 86_400) * 1e9) if delay else b"-NAK"
        await self._queue._release(self, body)

    async def nak_on_error(self, work: Awaitable[None]) -> None:
        """Await the work on this message, and nak the message if the work fails or is cancelled."""
        try:
            await work
        except BaseException as error:
            await self.nak(1 if isinstance(error, Exception) else 0)
            raise

    async def release(self) -> None:
        """Stop renewing the lease, with no ack or nak, since a later delivery is being handled elsewhere."""
        await self._queue._release(self, None)


class _Pull(NamedTuple):
    batch: int
    sent_at: float
    #: When it will have ended, unless it was lost.
    due: float
    exclusive: bool


class _Fault(NamedTuple):
    cause: str
    report_at: float


class PullConsumer:
    """Pulls from one consumer, so that at most `slots` messages are requested or held at a time."""

    def __init__(
        self,
        js: JetStreamApi,
        stream: str,
        config: dict[str, Any],
        slots: int,
        deliver: Callable[[Delivery], None],
        receiver: "Receiver | None" = None,
    ) -> None:
        """Consumers with the same `receiver` share one subscription."""
        self._js = js
        self._connection = js.connection
        self._receiver = receiver or Receiver(js.connection)
        self._stream = stream
        self._config = config
        self.name: str = config["durable_name"]
        self.number = ""
        self._pull_subject = f"$JS.API.CONSUMER.MSG.NEXT.{stream}.{self.name}"
        self._deliver = deliver
        self.slots = slots
        self.priority = 0
        #: If set, this is called when the consumer has been deleted, and it is not created again.
        self.on_deleted: Callable[[], None] | None = None
        #: Whether messages that were in transit at a `pause` are still delivered. If not, they get a nak.
        self.deliver_after_pause = False
        self.pulling = False
        self.pulls: dict[str, _Pull] = {}
        # How many pulls have been sent, and how many messages the open ones may still bring.
        self._pulled = self._credit = 0
        self._received_at = -math.inf
        # By the message's sequence and time, which together are unique even if the stream was recreated.
        self._held: dict[tuple[str, str], Delivery] = {}
        self._idle = True
        # Whether large messages are waiting, and whether the next one exceeds the `max_bytes` of a pull.
        self._large = self._oversize = False
        self._pull_bytes = _PULL_BYTES
        self._read_limits(config)
        self.fault: _Fault | None = None
        #: Whether it pulls nothing until it is repaired.
        self.stopped = self.repairing = False
        self.repaired_at = -math.inf

    def _read_limits(self, config: dict[str, Any]) -> None:
        """A server or an operator may have bounded the consumer's pulls."""
        self._max_batch: float = config.get("max_batch") or math.inf
        self._max_expires: float = config.get("max_expires") or math.inf
        self._max_bytes: int = config.get("max_bytes") or _MAX_PULL_BYTES
        self._max_pulls: int = min(config.get("max_waiting") or _OPEN_PULLS, _OPEN_PULLS)

    async def start(self) -> None:
        """If the server refuses to create the consumer, a service keeps trying and a client raises."""
        await self._connection.require(self._pull_subject)
        try:
            if self._may_create():
                async with self._receiver.requests:
                    config = await consumer_api.ensure_consumer(self._js, self._stream, self._config)
                self._read_limits(config)
        except Refused as refusal:
            cause = consumer_api.explain_refusal(refusal)
            if self._js.retry_timeout is not None:
                raise PlanbusError(f'Cannot make the consumer "{self.name}": {cause}') from None
            self._stop(cause, 0)
        if self.name in self._receiver.by_name:
            # A receiver routes deliveries by consumer name, so it cannot serve two with the same name.
            self._receiver = Receiver(self._connection)
        self.pulling = True
        await self._receiver.add(self)
        await self.top_up()

    def _may_create(self) -> bool:
        """If this user may not create the consumer, a router does, once the pool is registered."""
        return self._connection.may_publish(f"$JS.API.CONSUMER.CREATE.{self._stream}.{self.name}")

    async def pause(self) -> None:
        """Stop pulling. The leases of held messages are still renewed."""
        if self.pulling:
            self.pulling = False
            await self._receiver.cancel_pulls()

    async def close(self) -> None:
        try:
            await self.pause()
        finally:
            self._receiver.remove(self)

    def forget_pulls(self) -> None:
        self._credit = 0
        self.pulls.clear()

    async def top_up(self) -> None:
        """Send a pull if at least half of the free slots are not yet requested."""
        free, receiver = self.slots - len(self._held), self._receiver
        if backed_off := self._idle and len(receiver.by_name) > _MANY_CONSUMERS:
            free = min(free, 1)
        if free <= self._credit or self._credit * 2 > free or len(self.pulls) >= self._max_pulls:
            return
        if self.stopped or not (self.pulling and receiver.inbox) or self._js.paused:
            return
        exclusive = self._large and receiver.slow
        if exclusive and (self.pulls or not receiver.acquire_link(self)):
            return
        seconds = _EXCLUSIVE_SECONDS if exclusive else _IDLE_PULL_SECONDS if backed_off else _PULL_SECONDS
        batch, expires = int(min(free - self._credit, self._max_batch)), min(seconds * 1e9, self._max_expires)
        size = min(_PULL_BYTES if exclusive else self._pull_bytes, self._max_bytes)
        request: dict[str, Any] = {"batch": batch, "expires": int(expires), "max_bytes": size}
        if self._oversize:
            batch, self._oversize = 1, False
            request = {"batch": 1, "expires": int(expires)}
        if groups := self._config.get("priority_groups"):
            request |= {"group": groups[0], "priority": self.priority}
        self._credit += batch
        self._pulled += 1
        now, number = _now(), str(self._pulled)
        self.pulls[number] = _Pull(batch, now, now + expires / 1e9 + _LATE_SECONDS, exclusive)
        reply = f"{receiver.inbox}.{self.number}.{number}"
        if not await self._connection.publish(self._pull_subject, msgspec.json.encode(request), reply):
            self.forget_pulls()

    async def on_delivery(self, message: Msg, key: tuple[str, str]) -> None:
        self._credit = max(0, self._credit - 1)
        self._received_at, self._idle = _now(), False
        if len(message.data) >= _LARGE_BYTES:
            self._large, self._pull_bytes = True, _PULL_BYTES
        if key in self._held:
            # Its lease lapsed in transit, or in an outage. An ack of either delivery counts for both.
            await self.top_up()
        elif (self.pulling or self.deliver_after_pause) and not self._js.paused:
            delivery = self._held[key] = Delivery(self, message, key)
            self._deliver(delivery)
        else:
            await self._connection.publish(message.reply, b"-NAK")
        if self.pulls and not self._credit:
            await self._end(*self.pulls)

    async def on_status(self, number: str, headers: dict[str, str]) -> None:
        if (pull := self.pulls.get(number)) is None:
            return
        status, description = headers.get("Status"), headers.get("Description", "")
        unused = int(headers.get("Nats-Pending-Messages", pull.batch))
        self._credit = max(0, self._credit - unused)
        self._received_at = _now()
        if status == "408":
            self._large, self._idle = False, unused == pull.batch and not pull.exclusive
        elif description == "Message Size Exceeds MaxBytes":
            self._large, self._idle, self._oversize = True, False, unused == pull.batch
            small = (pull.batch - unused) * _LARGE_BYTES > self._pull_bytes
            fast = self._received_at < pull.due and not self._receiver.slow
            self._pull_bytes = min(2 * self._pull_bytes, _MAX_PULL_BYTES) if small and fast else _PULL_BYTES
        elif description == "Exceeded MaxWaiting" and len(self.pulls) > 1:
            self._max_pulls = 1
        elif description != "Batch Completed":
            self._stop(self._explain(status, description), _GRACE_SECONDS)
        await self._end(number)

    def _explain(self, status: str | None, description: str) -> str:
        if status == "503" or description == "Consumer Deleted":
            check = "that JetStream is up" if self._may_create() else "that a router runs, which makes it"
            return f"it is missing, or has no leader. Check {check}."
        if description in ("Leadership Change", "Server Shutdown"):
            return f'JetStream says "{description}". Check that most of its nodes are up.'
        return (
            f'JetStream says "{status} {description:.200}". Change that setting of the consumer, or delete '
            f"the consumer from {self._stream} so that it is created again."
        )

    async def _end(self, *numbers: str) -> None:
        for number in numbers:
            pull = self.pulls.pop(number)
            if pull.exclusive and self._large and self._received_at > pull.sent_at + _STILL_SLOW_SECONDS:
                self._receiver.note_slow()
        await self._receiver.pass_link_on()
        await self.top_up()

    async def _release(self, delivery: Delivery, body: bytes | None) -> None:
        if self._held.get(delivery._key) is delivery:
            del self._held[delivery._key]
        if body is not None:
            await self._connection.publish(delivery._reply, body)
        await self.top_up()

    async def tick(self, now: float) -> bool:
        """Renew the leases. True if a pull is overdue."""
        if self._idle and self._credit == len(self.pulls) == 1 and not (self._held or self.fault):
            # A fast path, since there may be thousands of idle consumers.
            return next(iter(self.pulls.values())).due < now
        for delivery in list(self._held.values()):
            await self._connection.publish(delivery._reply, b"+WPI")
        # Not at once: on a cluster, the status that ends a pull can overtake its last messages.
        if now > self._received_at + _LATE_SECONDS:
            self._recount()
        if self.fault and not self.stopped and now > self.repaired_at + _LATE_SECONDS:
            self.fault = None
        await self.top_up()
        return any(pull.due < now for pull in self.pulls.values())

    def _recount(self) -> None:
        self._credit = min(self._credit, sum(pull.batch for pull in self.pulls.values()))

    async def drop_pulls(self, due_by: float) -> None:
        if lost := [number for number, pull in self.pulls.items() if pull.due < due_by]:
            for number in lost:
                del self.pulls[number]
            self._recount()
            await self.top_up()

    def _stop(self, cause: str, grace: float) -> None:
        report_at = _now() + grace
        self.fault = _Fault(cause, min(report_at, self.fault.report_at) if self.fault else report_at)
        self.stopped = True

    async def repair(self) -> None:
        """Find or recreate the consumer, and pull again. `tick` clears the fault unless that is refused."""
        try:
            async with self._receiver.requests:
                if found := await consumer_api.consumer_info(self._js, self._stream, self.name):
                    self._read_limits(found["config"])
                elif self.on_deleted:
                    return self.on_deleted()
                elif self.pulling and self._may_create():
                    self._read_limits(await consumer_api.create(self._js, self._stream, self._config))
                else:
                    return
        except PlanbusError as error:
            return self._stop(consumer_api.explain_refusal(error), _GRACE_SECONDS)
        finally:
            self.repairing, self.repaired_at = False, _now()
        self.stopped = False
        await self.top_up()


class Receiver:
    """What the consumers of one stream share: a subscription, a timer, and a measure of the link's speed.

    A delivery names its consumer in its reply subject. A status comes on its pull's own reply subject.
    """

    def __init__(self, connection: Connection) -> None:
        self._connection = connection
        #: Creating a consumer is slow, and every client's API requests wait behind those in flight.
        self.requests = asyncio.Semaphore(_REQUESTS_AT_ONCE)
        #: Pulls are answered on subjects that begin with this. None while nothing may be pulled.
        self.inbox: str | None = None
        self._consumers: dict[PullConsumer, None] = {}
        # The consumers that may be sent messages, by number and by name.
        self._by_number: dict[str, PullConsumer] = {}
        self.by_name: dict[str, PullConsumer] = {}
        self._numbers = itertools.count()
        self._subscription: Subscription | None = None
        self._lock = asyncio.Lock()
        self._resubscribing: asyncio.Task[None] | None = None
        self._ticker: asyncio.Task[None] | None = None
        self._repairs = Tasks()
        self._causes: set[str] = set()
        self._overdue: list[PullConsumer] = []
        self._echo_sent_at = math.inf
        self._unechoed_bytes = 0
        self._slow_until = -math.inf
        self._link_owner: PullConsumer | None = None
        self._waiting: dict[PullConsumer, None] = {}

    async def add(self, consumer: PullConsumer) -> None:
        consumer.number = str(next(self._numbers))
        self._consumers[consumer] = None
        self.by_name[consumer.name] = self._by_number[consumer.number] = consumer
        if self._ticker is None:
            self._ticker = asyncio.create_task(self._tick())
            self._connection.on_reconnect.append(self._forget_pulls)
        async with self._lock:
            await self._subscribe()

    async def _subscribe(self) -> None:
        if self._subscription is None:
            inbox = self._connection.new_inbox()
            self._subscription = await self._connection.subscribe(f"{inbox}.>", self._on_message)
            self.inbox = inbox

    async def cancel_pulls(self) -> None:
        """Cancel the pulls of paused consumers. Only unsubscribing does that, so the others pull again."""
        self._resubscribing = self._resubscribing or asyncio.create_task(self._resubscribe())
        await asyncio.shield(self._resubscribing)

    async def _resubscribe(self) -> None:
        async with self._lock:
            subscription, self._subscription, self.inbox = self._subscription, None, None
            if subscription:
                await subscription.close(drain=True)
            self._resubscribing = None
            self._forget_pulls()
            self.by_name = {name: consumer for name, consumer in self.by_name.items() if consumer.pulling}
            self._by_number = {consumer.number: consumer for consumer in self.by_name.values()}
            if self.by_name:
                await self._subscribe()
        for consumer in list(self.by_name.values()):
            await consumer.top_up()

    def remove(self, consumer: PullConsumer) -> None:
        self._consumers.pop(consumer, None)
        if self._ticker and not self._consumers:
            self._ticker.cancel()
            self._ticker = None
            self._connection.on_reconnect.remove(self._forget_pulls)
            self._report({})

    def _forget_pulls(self) -> None:
        self._echo_sent_at = math.inf
        for consumer in self.by_name.values():
            consumer.forget_pulls()

    async def _on_message(self, message: Msg) -> None:
        if message.reply:
            tokens = message.reply.split(".")
            # From the consumer's name on, both formats of the ack subject are alike.
            tokens = tokens[3:] if len(tokens) == 9 else tokens[5:]
            self._unechoed_bytes += len(message.data)
            if self._unechoed_bytes > _ECHO_BYTES and self._echo_sent_at == math.inf:
                await self._send_echo()
            if len(tokens) > 4 and (consumer := self.by_name.get(tokens[0])):
                await consumer.on_delivery(message, (tokens[2], tokens[4]))
            return
        _, number, pull = message.subject.rsplit(".", 2)
        if number == _ECHO:
            await self._on_echo(int(pull) / 1000)
        elif consumer := self._by_number.get(number):
            await consumer.on_status(pull, message.headers or {})

    async def _send_echo(self) -> None:
        now, self._unechoed_bytes = _now(), 0
        subject = f"{self.inbox}.{_ECHO}.{int(now * 1000)}"
        if self.inbox and self._connection.may_publish(subject) and await self._connection.publish(subject):
            self._echo_sent_at = min(self._echo_sent_at, now)
        else:
            await self._drop_lost(now)

    async def _on_echo(self, sent_at: float) -> None:
        self._echo_sent_at = math.inf
        if _now() > sent_at + _LATE_SECONDS:
            self.note_slow()
        await self._drop_lost(sent_at)

    async def _drop_lost(self, due_by: float) -> None:
        """An overdue pull may only be slow, so it counts as lost once a later echo has overtaken it."""
        for consumer in self._overdue:
            await consumer.drop_pulls(due_by)

    @property
    def slow(self) -> bool:
        """Whether messages queue up on the link, where their leases can lapse."""
        return _now() < self._slow_until or _now() > self._echo_sent_at + _LATE_SECONDS

    def note_slow(self) -> None:
        self._slow_until = _now() + _SLOW_SECONDS

    def acquire_link(self, consumer: PullConsumer) -> bool:
        """Whether the consumer may make an exclusive pull now. If not, it waits in line for one."""
        if self._link_owner and self._link_owner.pulls:
            self._waiting[consumer] = None
            return False
        self._link_owner = consumer
        return True

    async def pass_link_on(self) -> None:
        while self._waiting and not (self._link_owner and self._link_owner.pulls):
            del self._waiting[consumer := next(iter(self._waiting))]
            await consumer.top_up()

    async def _tick(self) -> None:
        try:
            while not self._connection.closed:
                await asyncio.sleep(_TICK_SECONDS)
                now = _now()
                self._overdue = [consumer for consumer in list(self._consumers) if await consumer.tick(now)]
                if self._overdue:
                    await self._drop_lost(now - _LOST_SECONDS)
                    await self._send_echo()
                await self.pass_link_on()
                self._report_and_repair(now)
        finally:
            await self._repairs.cancel()

    def _report_and_repair(self, now: float) -> None:
        faulty = [consumer for consumer in self.by_name.values() if consumer.fault]
        causes: dict[str, list[str]] = {}
        for consumer in faulty:
            if consumer.fault and now >= consumer.fault.report_at:
                causes.setdefault(consumer.fault.cause, []).append(consumer.name)
        self._report(causes)
        stopped = [consumer for consumer in faulty if consumer.stopped and not consumer.repairing]
        free = _REPAIRS_AT_ONCE - sum(consumer.repairing for consumer in faulty)
        for consumer in heapq.nsmallest(free, stopped, key=lambda consumer: consumer.repaired_at):
            consumer.repairing = True
            self._repairs.spawn(consumer.repair())

    def _report(self, causes: dict[str, list[str]]) -> None:
        """One problem for each cause, however many consumers have it."""
        problems = self._connection.problems
        for cause in self._causes - causes.keys():
            problems.clear((self, cause))
        for cause, names in causes.items():
            others = " and others" * (len(names) > 1)
            problems.report((self, cause), f'Cannot pull from the consumer "{names[0]}"{others}: {cause}')
        self._causes = set(causes)


def _now() -> float:
    return asyncio.get_running_loop().time()

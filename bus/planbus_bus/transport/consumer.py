"""Work queues: a pull loop on the raw API, and leases on what it delivers."""

import asyncio
import heapq
import itertools
import math
from collections.abc import Awaitable, Callable
from typing import Any, NamedTuple

import msgspec
from nats.aio.msg import Msg

from planbus_bus.trace import valid_traceparent
from planbus_bus.transport.api import JetStreamApi, Refused
from planbus_bus.transport.connection import Connection, Subscription
from planbus_bus.transport.consumer_api import LEASE_SECONDS, create_consumer
from planbus_bus.transport.consumer_api import NO_CONSUMER as NO_CONSUMER  # SHIM
from planbus_bus.transport.consumer_api import TOO_MANY_CONSUMERS as TOO_MANY_CONSUMERS  # SHIM
from planbus_bus.transport.consumer_api import consumer_config as consumer_config  # SHIM
from planbus_bus.transport.consumer_api import consumer_info as consumer_info  # SHIM
from planbus_bus.transport.consumer_api import ensure_consumer as ensure_consumer  # SHIM
from planbus_bus.transport.consumer_api import explain_refusal as explain_refusal  # SHIM
from planbus_bus.transport.consumer_api import limit_consumer as limit_consumer  # SHIM
from planbus_bus.transport.tasks import Tasks
from planbus_schemas.errors import PlanbusError

# Shorter than a lease, so that what a frozen process swallowed is not handed to it a second time.
_PULL_SECONDS = 2.5
# Among many queues, an idle one pulls less often. It asks for one message, so it cannot swallow one twice.
# Another account's way back lasts for 10 s.
_IDLE_PULL_SECONDS = 8.0
# On a slow link a turn takes only what is waiting. If that takes longer to come, the link is still slow.
_TURN_SECONDS, _SLOW_TURN_SECONDS = 0.01, 0.15
# Room for one message of the largest size that planbus sends, which takes 1 s at 2 Mbit/s.
_PULL_BYTES = 320 << 10
# Many small messages on a fast link get more, or a router's pulls would run out and spill to other routers.
_MOST_PULL_BYTES = 5 << 20
_LARGE_BYTES = 16 << 10
# One is open while the other is replaced.
_OPEN_PULLS = 2
_LATE_SECONDS = 0.5
# Trouble that is over sooner, as at a change of leader, is no news.
_GRACE_SECONDS = 3.0
_NEW_LEADER = ("Leadership Change", "Server Shutdown")
_TICK_SECONDS = LEASE_SECONDS / 4
_REQUESTS_AT_ONCE, _REPAIRS_AT_ONCE = 8, 256
_CROWD = 100
# An echo is a message to ourselves. It comes back behind all that the server had already sent.
_ECHO = "echo"
_ECHO_BYTES = 200_000
_LOST_SECONDS = 30.0
_SLOW_SECONDS = 10.0


class Delivery:
    """A message whose lease is renewed until `ack` or `nak`. Acks are not fenced."""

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

    def counts(self) -> tuple[int, int]:
        """How often it has been delivered, and its sequence in the stream."""
        tokens = self._reply.split(".")
        at = 4 if len(tokens) == 9 else 6
        return int(tokens[at]), int(tokens[at + 1])

    @property
    def stored_at(self) -> float:
        """By the server's clock."""
        tokens = self._reply.split(".")
        return int(tokens[7 if len(tokens) == 9 else 9]) / 1e9

    async def ack(self) -> None:
        await self._queue._release(self, b"")

    async def nak(self, delay: float = 0) -> None:
        await self._queue._release(
            self, b'-NAK {"delay":%d}' % (min(delay, 86_400) * 1e9) if delay else b"-NAK"
        )

    async def nak_on_error(self, work: Awaitable[None]) -> None:
        """Do the work on this message, and hand the message back if the work breaks off."""
        try:
            await work
        except BaseException as error:
            await self.nak(1 if isinstance(error, Exception) else 0)
            raise

    async def release(self) -> None:
        """Let go and say nothing: a later delivery of the same message is in someone else's hands."""
        await self._queue._release(self, None)


class _Pull(NamedTuple):
    batch: int
    sent_at: float
    #: When it will have ended, unless it was lost.
    due: float
    is_turn: bool


class Trouble(NamedTuple):
    cause: str
    report_at: float


class PullConsumer:
    """Pulls from one consumer, never more than `slots` less what is held."""

    def __init__(
        self,
        js: JetStreamApi,
        stream: str,
        config: dict[str, Any],
        slots: int,
        deliver: Callable[[Delivery], None],
        receiver: "Receiver | None" = None,
    ) -> None:
        """Queues with the same `receiver` take one subscription between them."""
        self._js = js
        self._connection = js.connection
        self._receiver = receiver or Receiver(js.connection)
        self._stream = stream
        self._config = config
        self.name: str = config["durable_name"]
        self.number = ""
        self._next = f"$JS.API.CONSUMER.MSG.NEXT.{stream}.{self.name}"
        self._deliver = deliver
        self.slots = slots
        self.priority = 0
        #: If set, a consumer that has been deleted is not made again, and this is called.
        self.on_deleted: Callable[[], None] | None = None
        #: Whether what was already on its way at a `pause` is still delivered, and not handed back.
        self.deliver_after_pause = False
        self.pulling = False
        self.pulls: dict[str, _Pull] = {}
        self._pulled = self._credit = 0
        self._heard_at = -math.inf
        # By the message's sequence and time, which no other has even in a stream that was made anew.
        self._held: dict[tuple[str, str], Delivery] = {}
        self._idle = True
        # Whether large messages are waiting, and whether the next one fits in no pull that bounds its bytes.
        self._bulky = self._oversize = False
        self._bytes = _PULL_BYTES
        self._adopt(config)
        self.trouble: Trouble | None = None
        #: Whether it pulls nothing until it is repaired.
        self.stopped = self.repairing = False
        self.repaired_at = -math.inf

    def _adopt(self, config: dict[str, Any]) -> None:
        """A server or an operator may have bounded the consumer's pulls."""
        self._most_batch: float = config.get("max_batch") or math.inf
        self._most_nanos: float = config.get("max_expires") or math.inf
        self._most_bytes: int = config.get("max_bytes") or _MOST_PULL_BYTES
        self._most_pulls: int = min(config.get("max_waiting") or _OPEN_PULLS, _OPEN_PULLS)

    async def start(self) -> None:
        """A service outwaits a refusal to make the consumer. Anyone else is told."""
        await self._connection.require(self._next)
        try:
            if self._may_create():
                async with self._receiver.requests:
                    self._adopt(await ensure_consumer(self._js, self._stream, self._config))
        except Refused as refusal:
            if self._js.retry_timeout is not None:
                raise PlanbusError(
                    f'Cannot make the consumer "{self.name}": {explain_refusal(refusal)}'
                ) from None
            self._stop(explain_refusal(refusal), 0)
        if self._receiver.has(self.name):
            # Nothing would tell its deliveries from the other queue's.
            self._receiver = Receiver(self._connection)
        self.pulling = True
        await self._receiver.add(self)
        await self.top_up()

    def _may_create(self) -> bool:
        """Where this user may not make the consumer, a router does, once the pool is registered."""
        return self._connection.may_publish(f"$JS.API.CONSUMER.CREATE.{self._stream}.{self.name}")

    async def pause(self) -> None:
        """Take no more. The leases of what is held go on."""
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
        free, receiver = self.slots - len(self._held), self._receiver
        if dozing := self._idle and receiver.crowded:
            free = min(free, 1)
        if free <= self._credit or self._credit * 2 > free or len(self.pulls) >= self._most_pulls:
            return
        if self.stopped or not (self.pulling and receiver.inbox) or self._js.paused:
            return
        is_turn = self._bulky and receiver.slow
        if is_turn and (self.pulls or not receiver.take_turn(self)):
            return
        seconds = _TURN_SECONDS if is_turn else _IDLE_PULL_SECONDS if dozing else _PULL_SECONDS
        batch, expires = int(min(free - self._credit, self._most_batch)), min(seconds * 1e9, self._most_nanos)
        size = min(_PULL_BYTES if is_turn else self._bytes, self._most_bytes)
        request: dict[str, Any] = {"batch": batch, "expires": int(expires), "max_bytes": size}
        if self._oversize:
            batch, self._oversize = 1, False
            request = {"batch": 1, "expires": int(expires)}
        if groups := self._config.get("priority_groups"):
            request |= {"group": groups[0], "priority": self.priority}
        self._credit += batch
        self._pulled += 1
        now, number = asyncio.get_running_loop().time(), str(self._pulled)
        self.pulls[number] = _Pull(batch, now, now + expires / 1e9 + _LATE_SECONDS, is_turn)
        reply = f"{receiver.inbox}.{self.number}.{number}"
        if not await self._connection.publish(self._next, msgspec.json.encode(request), reply):
            self.forget_pulls()

    async def on_delivery(self, message: Msg, key: tuple[str, str]) -> None:
        self._credit = max(0, self._credit - 1)
        self._heard_at, self._idle = asyncio.get_running_loop().time(), False
        if len(message.data) >= _LARGE_BYTES:
            self._bulky, self._bytes = True, _PULL_BYTES
        if key in self._held:
            # Its lease lapsed while it was on its way, or in an outage. Either delivery's ack settles both.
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
        status, words = headers.get("Status"), headers.get("Description", "")
        unused = int(headers.get("Nats-Pending-Messages", pull.batch))
        self._credit = max(0, self._credit - unused)
        self._heard_at = asyncio.get_running_loop().time()
        if status == "408":
            self._bulky, self._idle = False, unused == pull.batch and not pull.is_turn
        elif words == "Message Size Exceeds MaxBytes":
            self._bulky, self._idle, self._oversize = True, False, unused == pull.batch
            small = (pull.batch - unused) * _LARGE_BYTES > self._bytes
            fast = self._heard_at < pull.due and not self._receiver.slow
            self._bytes = min(2 * self._bytes, _MOST_PULL_BYTES) if small and fast else _PULL_BYTES
        elif words == "Exceeded MaxWaiting" and len(self.pulls) > 1:
            self._most_pulls = 1
        elif words != "Batch Completed":
            self._stop(self._explain(status, words), _GRACE_SECONDS)
        await self._end(number)

    def _explain(self, status: str | None, words: str) -> str:
        if status == "503" or words == "Consumer Deleted":
            maker = "that JetStream is up" if self._may_create() else "that a router runs, which makes it"
            return f"it is missing, or has no leader. Check {maker}."
        if words in _NEW_LEADER:
            return f'JetStream says "{words}". Check that most of its nodes are up.'
        return (
            f'JetStream says "{status} {words:.200}". Change that setting of the consumer, or delete the '
            f"consumer from {self._stream} to have it made anew."
        )

    async def _end(self, *numbers: str) -> None:
        for number in numbers:
            pull = self.pulls.pop(number)
            if pull.is_turn and self._bulky and self._heard_at > pull.sent_at + _SLOW_TURN_SECONDS:
                self._receiver.note_slow()
        await self._receiver.pass_turn()
        await self.top_up()

    async def _release(self, delivery: Delivery, word: bytes | None) -> None:
        if self._held.get(delivery._key) is delivery:
            del self._held[delivery._key]
        if word is not None:
            await self._connection.publish(delivery._reply, word)
        await self.top_up()

    async def keep(self, now: float) -> bool:
        """Renew the leases. True if a pull is overdue."""
        if self._idle and self._credit == len(self.pulls) == 1 and not (self._held or self.trouble):
            # There may be thousands like this one.
            return next(iter(self.pulls.values())).due < now
        for delivery in list(self._held.values()):
            await self._connection.publish(delivery._reply, b"+WPI")
        # Not at once: on a cluster, the status that ends a pull can overtake its last messages.
        if now > self._heard_at + _LATE_SECONDS:
            self._recount()
        if self.trouble and not self.stopped and now > self.repaired_at + _LATE_SECONDS:
            self.trouble = None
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
        report_at = asyncio.get_running_loop().time() + grace
        self.trouble = Trouble(cause, min(report_at, self.trouble.report_at) if self.trouble else report_at)
        self.stopped = True

    async def repair(self) -> None:
        """The trouble stands until the next pull has gone unrefused."""
        try:
            async with self._receiver.requests:
                if found := await consumer_info(self._js, self._stream, self.name):
                    self._adopt(found["config"])
                elif self.on_deleted:
                    return self.on_deleted()
                elif self.pulling and self._may_create():
                    self._adopt(await create_consumer(self._js, self._stream, self._config))
                else:
                    return
        except PlanbusError as error:
            return self._stop(explain_refusal(error), _GRACE_SECONDS)
        finally:
            self.repairing, self.repaired_at = False, asyncio.get_running_loop().time()
        self.stopped = False
        await self.top_up()


class Receiver:
    """A delivery names its consumer in its reply subject. A status comes on its pull's own reply subject."""

    def __init__(self, connection: Connection) -> None:
        self._connection = connection
        #: Making a consumer is slow, and every client's requests wait behind those that are under way.
        self.requests = asyncio.Semaphore(_REQUESTS_AT_ONCE)
        #: Pulls are answered on subjects that begin with this. None while nothing may be pulled.
        self.inbox: str | None = None
        self._queues: dict[PullConsumer, None] = {}
        # Those that may be sent messages, by their number and by their consumer's name.
        self._numbered: dict[str, PullConsumer] = {}
        self._named: dict[str, PullConsumer] = {}
        self._numbers = itertools.count()
        self._subscription: Subscription | None = None
        self._subscribing = asyncio.Lock()
        self._renewal: asyncio.Task[None] | None = None
        self._keeper: asyncio.Task[None] | None = None
        self._repairs = Tasks()
        self._causes: set[str] = set()
        self._overdue: list[PullConsumer] = []
        self._echo_sent_at = math.inf
        self._unechoed_bytes = 0
        self._slow_until = -math.inf
        self._turn: PullConsumer | None = None
        self._line: dict[PullConsumer, None] = {}

    @property
    def crowded(self) -> bool:
        return len(self._named) > _CROWD

    def has(self, consumer: str) -> bool:
        return consumer in self._named

    async def add(self, queue: PullConsumer) -> None:
        queue.number = str(next(self._numbers))
        self._queues[queue] = None
        self._named[queue.name] = self._numbered[queue.number] = queue
        if self._keeper is None:
            self._keeper = asyncio.create_task(self._keep())
            self._connection.on_reconnect.append(self._forget_pulls)
        async with self._subscribing:
            await self._subscribe()

    async def _subscribe(self) -> None:
        if self._subscription is None:
            inbox = self._connection.new_inbox()
            self._subscription = await self._connection.subscribe(f"{inbox}.>", self._on_message)
            self.inbox = inbox

    async def cancel_pulls(self) -> None:
        """Of the queues that have paused. Only unsubscribing does that, so the others pull afresh."""
        self._renewal = self._renewal or asyncio.create_task(self._renew())
        await asyncio.shield(self._renewal)

    async def _renew(self) -> None:
        async with self._subscribing:
            subscription, self._subscription, self.inbox = self._subscription, None, None
            if subscription:
                await subscription.close(drain=True)
            self._renewal = None
            self._forget_pulls()
            self._named = {name: queue for name, queue in self._named.items() if queue.pulling}
            self._numbered = {queue.number: queue for queue in self._named.values()}
            if self._named:
                await self._subscribe()
        for queue in list(self._named.values()):
            await queue.top_up()

    def remove(self, queue: PullConsumer) -> None:
        self._queues.pop(queue, None)
        if self._keeper and not self._queues:
            self._keeper.cancel()
            self._keeper = None
            self._connection.on_reconnect.remove(self._forget_pulls)
            self._report({})

    def _forget_pulls(self) -> None:
        self._echo_sent_at = math.inf
        for queue in self._named.values():
            queue.forget_pulls()

    async def _on_message(self, message: Msg) -> None:
        if message.reply:
            tokens = message.reply.split(".")
            # From the consumer's name on, both forms of the subject are alike.
            tokens = tokens[3:] if len(tokens) == 9 else tokens[5:]
            self._unechoed_bytes += len(message.data)
            if self._unechoed_bytes > _ECHO_BYTES and self._echo_sent_at == math.inf:
                await self._send_echo()
            if len(tokens) > 4 and (queue := self._named.get(tokens[0])):
                await queue.on_delivery(message, (tokens[2], tokens[4]))
            return
        _, number, pull = message.subject.rsplit(".", 2)
        if number == _ECHO:
            await self._on_echo(int(pull) / 1000)
        elif queue := self._numbered.get(number):
            await queue.on_status(pull, message.headers or {})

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
        """A lost pull sends no status. Nor, for a while, does one whose messages are on their way."""
        for queue in self._overdue:
            await queue.drop_pulls(due_by)

    @property
    def slow(self) -> bool:
        """Whether messages queue on the link, where their leases run out."""
        return _now() < self._slow_until or _now() > self._echo_sent_at + _LATE_SECONDS

    def note_slow(self) -> None:
        self._slow_until = _now() + _SLOW_SECONDS

    def take_turn(self, queue: PullConsumer) -> bool:
        """On a slow link, the queues with large messages pull one at a time."""
        if self._turn and self._turn.pulls:
            self._line[queue] = None
            return False
        self._turn = queue
        return True

    async def pass_turn(self) -> None:
        while self._line and not (self._turn and self._turn.pulls):
            del self._line[queue := next(iter(self._line))]
            await queue.top_up()

    async def _keep(self) -> None:
        try:
            while not self._connection.closed:
                await asyncio.sleep(_TICK_SECONDS)
                now = _now()
                self._overdue = [queue for queue in list(self._queues) if await queue.keep(now)]
                if self._overdue:
                    await self._drop_lost(now - _LOST_SECONDS)
                    await self._send_echo()
                await self.pass_turn()
                self._look_after([queue for queue in self._named.values() if queue.trouble], now)
        finally:
            await self._repairs.cancel()

    def _look_after(self, troubled: list[PullConsumer], now: float) -> None:
        causes: dict[str, list[str]] = {}
        for queue in troubled:
            if queue.trouble and now >= queue.trouble.report_at:
                causes.setdefault(queue.trouble.cause, []).append(queue.name)
        self._report(causes)
        idle = [queue for queue in troubled if queue.stopped and not queue.repairing]
        room = _REPAIRS_AT_ONCE - sum(queue.repairing for queue in troubled)
        for queue in heapq.nsmallest(room, idle, key=lambda queue: queue.repaired_at):
            queue.repairing = True
            self._repairs.spawn(queue.repair())

    def _report(self, causes: dict[str, list[str]]) -> None:
        """One problem for each cause, however many queues have it."""
        problems = self._connection.problems
        for cause in self._causes - causes.keys():
            problems.clear((self, cause))
        for cause, names in causes.items():
            others = " and others" * (len(names) > 1)
            problems.report((self, cause), f'Cannot pull from the consumer "{names[0]}"{others}: {cause}')
        self._causes = set(causes)


def _now() -> float:
    return asyncio.get_running_loop().time()

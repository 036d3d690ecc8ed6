"""Work queues: a pull loop on the raw API, and leases on what it delivers."""

import asyncio
import math
import re
from collections.abc import Awaitable, Callable
from typing import Any, NamedTuple

import msgspec
from nats.aio.msg import Msg

from planbus_bus.trace import valid_traceparent
from planbus_bus.transport.jetstream import JetStream, Refused
from planbus_bus.transport.receiver import LEASE_SECONDS, Receiver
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
_TOO_MANY_UNACKED = 10121
NO_CONSUMER, TOO_MANY_CONSUMERS = 10014, 10026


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


def consumer_config(name: str, subject: str, **more: Any) -> dict[str, Any]:
    return {
        "durable_name": name,
        "filter_subject": subject,
        "ack_policy": "explicit",
        "ack_wait": int(LEASE_SECONDS * 1e9),
        "max_ack_pending": -1,
        "max_waiting": 16_384,
        **more,
    }


async def ensure_consumer(js: JetStream, stream: str, config: dict[str, Any]) -> dict[str, Any]:
    """Gives its real configuration. One that exists is left as it is."""
    # The server answers requests for info only while it has no others. Asking first puts us in that line,
    # so that making thousands of consumers does not keep everybody else in it waiting.
    found = await consumer_info(js, stream, config["durable_name"])
    return dict(found["config"]) if found else await _create_consumer(js, stream, config)


async def _create_consumer(js: JetStream, stream: str, config: dict[str, Any]) -> dict[str, Any]:
    try:
        return await _store_consumer(js, stream, config, "create")
    except Refused:
        # Another process may just have made it, with other settings.
        if found := await consumer_info(js, stream, config["durable_name"]):
            return dict(found["config"])
        raise


async def limit_consumer(js: JetStream, stream: str, config: dict[str, Any]) -> None:
    """Give it the `max_ack_pending` of `config`, and keep whatever else an operator has set."""
    real = await ensure_consumer(js, stream, config)
    if real.get("max_ack_pending") != config["max_ack_pending"]:
        await _store_consumer(js, stream, real | {"max_ack_pending": config["max_ack_pending"]}, "")


async def consumer_info(js: JetStream, stream: str, name: str) -> dict[str, Any] | None:
    try:
        return await js.api(f"CONSUMER.INFO.{stream}.{name}")
    except Refused as refusal:
        if refusal.code != NO_CONSUMER:
            raise
        return None


async def _store_consumer(js: JetStream, stream: str, config: dict[str, Any], action: str) -> dict[str, Any]:
    body = {"stream_name": stream, "config": config, "action": action}
    try:
        return dict((await js.api(f"CONSUMER.CREATE.{stream}.{config['durable_name']}", body))["config"])
    except Refused as refusal:
        # Only the refusal tells of a limit that is the server's own.
        most = refusal.code == _TOO_MANY_UNACKED and re.search(r"limit of (\d+)", str(refusal))
        if not most or int(most[1]) == config["max_ack_pending"]:
            raise
        return await _store_consumer(js, stream, config | {"max_ack_pending": int(most[1])}, action)


def explain_refusal(error: PlanbusError) -> str:
    """Why a consumer cannot be made, and the fix, in words that are the same for every consumer."""
    if isinstance(error, Refused) and error.code == TOO_MANY_CONSUMERS:
        return (
            'JetStream says "maximum consumers limit reached". Each tool takes one. Raise max_consumers of '
            "the account or the stream, or drop unused tools with `planbus tools --forget`."
        )
    return re.sub(r"(?<=CONSUMER\.)(CREATE|INFO)\.([^.]+)\.[^:\s]+", r"\1.\2", str(error))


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
        js: JetStream,
        stream: str,
        config: dict[str, Any],
        slots: int,
        deliver: Callable[[Delivery], None],
        receiver: Receiver | None = None,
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
                    self._adopt(await _create_consumer(self._js, self._stream, self._config))
                else:
                    return
        except PlanbusError as error:
            return self._stop(explain_refusal(error), _GRACE_SECONDS)
        finally:
            self.repairing, self.repaired_at = False, asyncio.get_running_loop().time()
        self.stopped = False
        await self.top_up()

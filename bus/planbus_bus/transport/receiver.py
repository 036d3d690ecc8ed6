"""What any number of queues on one stream share: a subscription, a timer, and the link to the server."""

import asyncio
import heapq
import itertools
import math
from typing import TYPE_CHECKING

from nats.aio.msg import Msg

from planbus_bus.transport.connection import Connection, Subscription
from planbus_bus.transport.tasks import Tasks

if TYPE_CHECKING:
    from planbus_bus.transport.consumer import PullConsumer

LEASE_SECONDS = 3.0
_TICK_SECONDS = LEASE_SECONDS / 4
_REQUESTS_AT_ONCE, _REPAIRS_AT_ONCE = 8, 256
_CROWD = 100
# An echo is a message to ourselves. It comes back behind all that the server had already sent.
_ECHO = "echo"
_ECHO_BYTES = 200_000
_LATE_SECONDS, _LOST_SECONDS = 0.5, 30.0
_SLOW_SECONDS = 10.0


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

    async def add(self, queue: "PullConsumer") -> None:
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

    def remove(self, queue: "PullConsumer") -> None:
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

    def take_turn(self, queue: "PullConsumer") -> bool:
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

    def _look_after(self, troubled: list["PullConsumer"], now: float) -> None:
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

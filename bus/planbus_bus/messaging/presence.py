"""Which processes are alive: by heartbeats, which are not stored, and roll calls, which ask for them."""

import asyncio
import secrets
import time
from collections.abc import Callable

import msgspec
from nats.aio.msg import Msg

from planbus_bus.encoding.codec import DECODE_ERRORS
from planbus_bus.stores.component import Component, Context
from planbus_bus.subjects import token
from planbus_bus.transport.connection import Connection, Subscription, is_inbox
from planbus_bus.transport.dialer import MIN_PAYLOAD
from planbus_bus.transport.listeners import Listener
from planbus_bus.transport.replies import NoResponders
from planbus_schemas.tools import Presence

#: The role of a process that serves a named agent.
AGENT = "agent"
HEARTBEAT_SECONDS = 1.0
_GONE_SECONDS = 3.0
_ROLL_CALL_SECONDS = 0.1
_SLOW_SECONDS = 0.5
_ANSWER_SECONDS = 1.0
# A roll call stays open for longer than it is awaited, so that an answer that was read late still counts.
_OPEN_SECONDS = 30.0
_MAX_ENTRIES = 100_000


def _parts(presence: Presence) -> list[tuple[str, bytes]]:
    """The heartbeats to send, each with its id. A presence that is too large for one message is split."""
    if len(data := msgspec.json.encode(presence)) <= MIN_PAYLOAD:
        return [(presence.id, data)]
    lists = {name: getattr(presence, name) for name in ("serves", "refuses", "definitions")}
    first, second = (
        msgspec.structs.replace(presence, **{name: items[half::2] for name, items in lists.items()})
        for half in (0, 1)
    )
    first.id, second.id = f"{presence.id}-1", f"{presence.id}-2"
    return _parts(first) + _parts(second)


class Heartbeat(Component):
    """Announces one agent, every second and at each roll call."""

    def __init__(self, context: Context, presence: Presence) -> None:
        super().__init__(context)
        self._presence = presence
        self._subscriptions: list[Listener] = []
        self._task: asyncio.Task[None] | None = None

    async def start(self) -> None:
        role = self._presence.role
        names = [(role, name) for name in self._presence.serves] if role == AGENT else []
        for subject in (self._subjects.of("rollcall", *who) for who in [(), (role,), *names]):
            self._subscriptions.append(await self._listeners.add(subject, self._on_roll_call, exact=True))
        await self.announce()
        self._task = asyncio.create_task(self._beat())

    async def _on_roll_call(self, message: Msg) -> None:
        await self.announce()
        # A worker may not reply into another account. Its heartbeat does reach that account.
        if is_inbox(message.reply) and self._connection.may_publish(message.reply):
            await self._connection.publish(message.reply)

    async def announce(self) -> None:
        for name, data in _parts(self._presence):
            await self._connection.publish(self._subjects.of("presence", name), data)

    async def _beat(self) -> None:
        while not self._connection.closed:
            await asyncio.sleep(HEARTBEAT_SECONDS)
            await self.announce()

    async def stop(self) -> None:
        if self._task:
            self._task.cancel()
        for subscription in self._subscriptions:
            await subscription.close()
        self._presence.leaving = True
        await self.announce()


class Roster(Component):
    """The agents that have sent a heartbeat recently."""

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self._seen: dict[str, tuple[float, Presence]] = {}
        self._served: dict[str, float] = {}
        self._refused: dict[str, float] = {}
        # By the name under which an executor takes direct calls.
        self._heard: dict[str, float] = {}
        self._subscription: Subscription | None = None
        self._listening_since = time.time()
        self.on_change: Callable[[], None] = lambda: None

    async def start(self) -> bool:
        """Returns whether any process answered the roll call."""
        heartbeats = self._subjects.under("presence")
        self._subscription = await self._connection.subscribe(heartbeats, self._on_message)
        self._connection.on_reconnect.append(self._restart_listening)
        if answered := await has_responder(self._connection, self._subjects.of("rollcall")):
            await asyncio.sleep(_ROLL_CALL_SECONDS)
        return answered

    async def stop(self) -> None:
        if self._subscription:
            await self._subscription.close()
            self._connection.on_reconnect.remove(self._restart_listening)

    def _restart_listening(self) -> None:
        self._listening_since = time.time()

    async def _on_message(self, message: Msg) -> None:
        try:
            presence = msgspec.json.decode(message.data, type=Presence)
        except DECODE_ERRORS as error:
            reason = f"it is not a heartbeat: {error}"
            return self._dead_letters.put_nowait(message.subject, message.data, reason)
        if message.subject.split(".")[3:] != [token(presence.id)]:
            reason = "its id is not the one that its subject names"
            return self._dead_letters.put_nowait(message.subject, message.data, reason)
        now = time.time()
        if len(self._served) + len(self._refused) + len(self._seen) + len(self._heard) > _MAX_ENTRIES:
            self._served, self._refused, self._seen, self._heard = {}, {}, {}, {}
            self._restart_listening()
        known = presence.id in self._seen and self._seen[presence.id][1].draining == presence.draining
        self._heard[presence.direct] = now
        self._served.update(dict.fromkeys(presence.serves, now))
        self._refused.update(dict.fromkeys(presence.refuses, 0.0 if presence.leaving else now))
        if presence.leaving:
            self._seen.pop(presence.id, None)
        else:
            self._seen[presence.id] = now, presence
        if presence.leaving or not known:
            self.on_change()

    def alive(self) -> list[Presence]:
        since = time.time() - _GONE_SECONDS
        self._seen = {agent: seen for agent, seen in self._seen.items() if seen[0] >= since}
        return [presence for _, presence in self._seen.values()]

    def served_at(self, pool: str) -> float:
        """The last time at which a process may have served the pool. Silence counts only while listening."""
        now = time.time()
        seen = self._served.get(pool, 0.0)
        if now - seen < _GONE_SECONDS or not self._connection.up:
            return now
        return max(seen, self._listening_since)

    def silent_for(self, executor: str) -> float:
        """Silence counts only while listening."""
        heard_at = max(self._heard.get(executor, 0.0), self._listening_since)
        return time.time() - heard_at if self._connection.up else 0.0

    def served_within(self, seconds: float) -> set[str]:
        since = time.time() - max(seconds, _GONE_SECONDS)
        return {pool for pool, at in self._served.items() if at > since}

    def only_refused(self, pool: str, within: float) -> bool:
        """Whether a live executor's grant leaves the pool out, and no other has served it recently."""
        now = time.time()
        refused = now - self._refused.get(pool, 0.0) < _GONE_SECONDS
        return refused and now - self._served.get(pool, 0.0) > max(within, _GONE_SECONDS)


async def answering(connection: Connection, subject: str) -> Subscription:
    """Make `has_responder` true of a subject, until the subscription is closed."""

    async def answer(message: Msg) -> None:
        if is_inbox(message.reply):
            await connection.publish(message.reply)

    return await connection.subscribe(subject, answer)


async def has_responder(connection: Connection, subject: str) -> bool:
    """A slow subscriber counts, unless it may be an observer that subscribes to every subject."""
    asked = await connection.start_request(subject, timeout=_OPEN_SECONDS)
    if not (await asyncio.wait([asked], timeout=_SLOW_SECONDS))[0]:
        unused = await connection.start_request(f"{subject}-{secrets.token_hex(4)}", timeout=_OPEN_SECONDS)
        await asyncio.wait([asked, unused], timeout=_ANSWER_SECONDS, return_when=asyncio.FIRST_COMPLETED)
        if not (asked.done() or unused.done()):
            # This process may be the slow one, with the server's reply still unread.
            await connection.flush()
        if not (asked.done() and isinstance(asked.exception(), NoResponders | None)):
            return not connection.up or (unused.done() and isinstance(unused.exception(), NoResponders))
    return not isinstance(asked.exception(), NoResponders)

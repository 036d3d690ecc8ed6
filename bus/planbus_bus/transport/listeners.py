"""Many listeners on few subscriptions, since a server may allow a connection only a few dozen."""

import asyncio
import time
from dataclasses import dataclass, field
from functools import partial

from nats.aio.msg import Msg

from planbus_bus.transport.connection import Connection, Handler, Subscription
from planbus_bus.transport.tasks import Tasks

# Beyond this many, further subjects share a wildcard, at the price of receiving unwanted messages.
_MAX_LITERAL = 3
_MAX_SEEN = 1024


@dataclass
class _Shared:
    subscription: Subscription
    #: Whether it counts against `_MAX_LITERAL`.
    counted: bool
    #: Whether it is a wildcard in place of its listeners' own subjects.
    widened: bool
    listeners: dict[str, list["Listener"]] = field(default_factory=dict)
    #: The subjects of a wildcard's messages since that time, by the monotonic clock.
    seen: set[str] = field(default_factory=set)
    since: float = field(default_factory=time.monotonic)


@dataclass(eq=False)
class Listener:
    _owner: "Listeners"
    _shared: _Shared
    _subject: str
    _handler: Handler
    _tasks: Tasks = field(default_factory=Tasks)

    def silent_since(self, since: float) -> bool:
        """Whether the subject is known to have had no message since then, even before this listener began."""
        shared, connection = self._shared, self._owner._connection
        is_whole = connection.up and max(shared.since, connection.reconnected_at or 0) < since
        return shared.widened and is_whole and self._subject not in shared.seen

    async def close(self) -> None:
        await self._owner._remove(self)
        await self._tasks.cancel()


class Listeners:
    def __init__(self, connection: Connection) -> None:
        self._connection = connection
        self._shared: dict[tuple[str, bool], _Shared] = {}
        self._lock = asyncio.Lock()

    async def add(self, subject: str, handler: Handler, *, exact: bool = False) -> Listener:
        """`exact` rules out a wildcard, for a subject whose senders rely on "no responders"."""
        counted = not (exact or subject.endswith(("*", ">")))
        async with self._lock:
            key, wider = (subject, False), f"{subject.rpartition('.')[0]}.*"
            full = sum(each.counted for each in self._shared.values()) >= _MAX_LITERAL
            if counted and full and key not in self._shared and self._connection.rights.may_subscribe(wider):
                key, counted = (wider, True), False
            if key not in self._shared:
                subscription = await self._connection.subscribe(key[0], partial(self._dispatch, key))
                self._shared[key] = _Shared(subscription, counted, key[1])
            listener = Listener(self, self._shared[key], subject, handler)
            self._shared[key].listeners.setdefault(subject, []).append(listener)
            return listener

    async def _dispatch(self, key: tuple[str, bool], message: Msg) -> None:
        if (shared := self._shared.get(key)) is None:
            return
        if shared.widened:
            if len(shared.seen) >= _MAX_SEEN:
                shared.seen, shared.since = set(), time.monotonic()
            shared.seen.add(message.subject)
        for listener in list(shared.listeners.get(message.subject if shared.widened else key[0], ())):
            if shared.widened:
                # A handler that fetches a blob must not hold up other runs' listeners.
                listener._tasks.spawn(listener._handler(message))
            else:
                await listener._handler(message)

    async def _remove(self, listener: Listener) -> None:
        shared = listener._shared
        if listener in (others := shared.listeners.get(listener._subject, [])):
            others.remove(listener)
            if not others:
                del shared.listeners[listener._subject]
            if not shared.listeners:
                del self._shared[shared.subscription.subject, shared.widened]
                await shared.subscription.close()

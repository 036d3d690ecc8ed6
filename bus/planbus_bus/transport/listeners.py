"""Many listeners on few subscriptions, since a server may allow a connection only some dozens."""

import asyncio
from dataclasses import dataclass, field
from functools import partial

from nats.aio.msg import Msg

from planbus_bus.transport.connection import Connection, Handler, Subscription
from planbus_bus.transport.tasks import Tasks

# Past so many, a wildcard takes the place of further ones, at the price of hearing what nobody here wants.
_MOST_LITERAL = 3


@dataclass
class _Shared:
    subscription: Subscription
    #: Whether it counts against `_MOST_LITERAL`.
    one_of_many: bool
    #: Whether it stands in for its listeners' own subjects.
    wildcard: bool
    listeners: dict[str, list["Listener"]] = field(default_factory=dict)


class Listener:
    def __init__(self, owner: "Listeners", shared: _Shared, subject: str, handler: Handler) -> None:
        self._owner = owner
        self._shared = shared
        self.subject = subject
        self.handler = handler
        self.tasks = Tasks()

    async def close(self) -> None:
        await self._owner._remove(self)
        await self.tasks.cancel()


class Listeners:
    def __init__(self, connection: Connection) -> None:
        self._connection = connection
        self._shared: dict[tuple[str, bool], _Shared] = {}
        self._lock = asyncio.Lock()

    async def add(self, subject: str, handler: Handler, *, exact: bool = False) -> Listener:
        """`exact` is for a subject whose senders tell by "no responders" that nobody listens."""
        one_of_many = not (exact or subject.endswith(("*", ">")))
        async with self._lock:
            key, wider = (subject, False), f"{subject.rpartition('.')[0]}.*"
            crowded = sum(each.one_of_many for each in self._shared.values()) >= _MOST_LITERAL
            if (
                one_of_many
                and crowded
                and key not in self._shared
                and self._connection.rights.may_subscribe(wider)
            ):
                key, one_of_many = (wider, True), False
            if key not in self._shared:
                subscription = await self._connection.subscribe(key[0], partial(self._hear, key))
                self._shared[key] = _Shared(subscription, one_of_many, key[1])
            listener = Listener(self, self._shared[key], subject, handler)
            self._shared[key].listeners.setdefault(subject, []).append(listener)
            return listener

    async def _hear(self, key: tuple[str, bool], message: Msg) -> None:
        if (shared := self._shared.get(key)) is None:
            return
        for listener in list(shared.listeners.get(message.subject if shared.wildcard else key[0], ())):
            if shared.wildcard:
                # One that has a blob to fetch must not hold up other runs' listeners.
                listener.tasks.spawn(listener.handler(message))
            else:
                await listener.handler(message)

    async def _remove(self, listener: Listener) -> None:
        shared = listener._shared
        if listener in (others := shared.listeners.get(listener.subject, [])):
            others.remove(listener)
            if not others:
                del shared.listeners[listener.subject]
            if not shared.listeners:
                del self._shared[shared.subscription.subject, shared.wildcard]
                await shared.subscription.close()

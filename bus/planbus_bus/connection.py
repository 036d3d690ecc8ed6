"""One NATS connection that outlives its sockets: it reconnects for ever, and resubscribes."""

import asyncio
import contextlib
import itertools
import logging
import random
import re
import secrets
import time
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field

import nats.errors
from nats.aio.client import Client
from nats.aio.msg import Msg
from nats.aio.subscription import Subscription as _Wire

from planbus_bus.access.login import Login
from planbus_bus.access.rights import WHO_AM_I, Rights, rights_in
from planbus_bus.access.roles import denial
from planbus_bus.alarms import Alarms
from planbus_bus.mended import MendedClient, prompt
from planbus_bus.problems import Problems
from planbus_schemas.errors import NotGranted, PlanbusError, Unreachable

log = logging.getLogger("planbus.bus")

MIN_VERSION = (2, 14)
MIN_PAYLOAD = 512 << 10
_CONNECT_SECONDS = 2
_RECONNECT_PAUSE = 0.2
_WARNING_SECONDS = 3
# Where there are other nodes to go to, one that misses three pings is left after 4 s rather than 20.
_CLUSTER_PING_SECONDS = 1
# How long a login that once worked may be refused, while servers and processes get their new files.
_REFUSED_SECONDS = 5.0
_DENIED = re.compile(r'permissions violation for publish to "(\S+)"')

Headers = dict[str, str] | None
Handler = Callable[[Msg], Awaitable[None]]


class Interrupted(Exception):
    """No reply came. The request may or may not have taken effect."""


class NoResponders(Interrupted):
    pass


@dataclass(frozen=True)
class Address:
    """`url` may list several servers, separated by commas."""

    url: str
    token: str | None = field(default=None, repr=False)
    login: Login = field(default_factory=Login, repr=False)

    def __str__(self) -> str:
        return ",".join(re.sub(r"^(\s*\w+://)?.*@", r"\1", part) for part in self.url.split(","))

    __repr__ = __str__


class Subscription:
    def __init__(self, connection: "Connection", subject: str, handler: Handler, group: str = "") -> None:
        self.group = group
        self._connection = connection
        self.subject = subject
        self.handler = handler
        self.wire: _Wire | None = None

    async def close(self, *, drain: bool = False) -> None:
        """With `drain`, what the server has already sent is still handled."""
        self._connection._subscriptions.discard(self)
        if self.wire is not None:
            with contextlib.suppress(nats.errors.Error, OSError, RuntimeError, TimeoutError):
                async with asyncio.timeout(1):
                    await (self.wire.drain() if drain else self.wire.unsubscribe())  # type: ignore[no-untyped-call]


class Connection:
    """nats-py gives up for good after some server errors, and replays stale writes after others.

    So each of its clients serves for one socket, and this class makes the next.
    """

    def __init__(self, address: Address, name: str, revive: Callable[[], Address] | None = None) -> None:
        """`revive` brings back a server of our own that has gone, and says where it now is."""
        self._revive = revive
        self.address = address
        self.name = name
        self.closed = False
        #: When the connection last came back, by the monotonic clock.
        self.back_at: float | None = None
        self.on_reconnect: list[Callable[[], None]] = []
        self._urls = [url.strip() for url in address.url.split(",")]
        random.shuffle(self._urls)
        #: Whether the server is a node of a cluster.
        self.clustered = False
        self.problems = Problems()
        self.rights = Rights()
        #: Fails once the server has refused this login for good. The connection is closed.
        self.shut_out: asyncio.Future[None] = asyncio.get_running_loop().create_future()
        self._refusal: str | None = None
        self._client = MendedClient()
        self._up = asyncio.Event()
        self._prefix = f"_INBOX.{secrets.token_hex(10)}"
        self._numbers = itertools.count()
        self._replies: dict[str, tuple[asyncio.Future[Msg], str]] = {}
        self._timeouts: Alarms[str] = Alarms(self._give_up)
        self._subscriptions = {Subscription(self, f"{self._prefix}.r.*", self._on_reply)}
        self._reconnecting: asyncio.Task[None] | None = None
        self._last_error: Exception | None = None
        self._return: asyncio.Future[None] | None = None

    async def open(self, patience: float = 0) -> None:
        """Connect, trying for `patience` seconds, or say why it cannot be done."""
        loop = asyncio.get_running_loop()
        deadline = loop.time() + patience
        warn_at = loop.time() + _WARNING_SECONDS
        while not await self._dial():
            if warn_at < loop.time() < deadline and not self._refusal:
                log.warning("%s Still trying.", self._diagnosis())
                warn_at += 60
            if self._refusal or loop.time() >= deadline:
                raise Unreachable(self._refusal or self._diagnosis())
            await asyncio.sleep(_RECONNECT_PAUSE)
        version = self._client.connected_server_version
        problem = None
        if (version.major, version.minor) < MIN_VERSION:
            problem = (
                f"is version {version.major}.{version.minor}.{version.patch}, and planbus needs "
                f"{MIN_VERSION[0]}.{MIN_VERSION[1]} or later. "
                "Upgrade it, or name no server to use planbus's own."
            )
        elif not self._client._server_info.get("jetstream"):
            problem = "runs without JetStream. Start it with -js."
        elif self._client.max_payload < MIN_PAYLOAD:
            problem = f"allows messages of {self._client.max_payload} bytes. Set max_payload to 1MB."
        if problem:
            await self.close()
            raise Unreachable(f"The nats-server at {self.address} {problem}")
        if self.address.login.way or "@" in self.address.url:
            await self._learn_rights()

    async def _learn_rights(self) -> None:
        """A server that will not say is taken to allow everything, until it refuses something."""
        for _ in range(4):
            try:
                self.rights = rights_in((await self.request(WHO_AM_I)).data)
                return
            except (NoResponders, NotGranted):
                return
            except Interrupted:
                await asyncio.sleep(_RECONNECT_PAUSE)
        raise Unreachable(f"The nats-server at {self.address} took the login, and then stopped answering.")

    def may(self, subject: str) -> bool:
        return self.rights.may(subject)

    async def require(self, subject: str, *, hearing: bool = False) -> None:
        """Before a publish that has no reply to fail in, or a subscription."""

        def allowed() -> bool:
            return self.rights.may_hear(subject) if hearing else self.may(subject)

        if not allowed():
            # The server may have been reloaded since.
            await self._learn_rights()
            if not allowed():
                raise denial(subject, hearing=hearing)

    def _diagnosis(self) -> str:
        error = self._last_error
        cause = "no answer" if isinstance(error, TimeoutError) else str(error).removeprefix("nats: ")
        return (
            f"Cannot reach a nats-server at {self.address} ({cause}). Start one there, correct "
            "--nats or NATS_URL, or leave both out to use planbus's own server."
        )

    async def _dial(self) -> bool:
        self._refusal, login = None, self.address.login
        for url in list(self._urls):
            client = MendedClient()
            self._last_error = None
            try:
                async with asyncio.timeout(_CONNECT_SECONDS):
                    await client.connect(
                        url,
                        name=self.name,
                        allow_reconnect=False,
                        max_reconnect_attempts=1,
                        reconnect_time_wait=0,
                        ping_interval=5,
                        max_outstanding_pings=3,
                        pending_size=32 << 20,
                        skip_subject_validation=True,
                        error_cb=self._on_error,
                        closed_cb=self._on_closed,
                        **{"token": self.address.token, **login.options()},
                    )
                    if clustered := bool(client._server_info.get("cluster")):
                        client.options["ping_interval"] = _CLUSTER_PING_SECONDS
                    while todo := [
                        s for s in self._subscriptions if not s.wire or s.wire._conn is not client
                    ]:
                        for each in todo:
                            each.wire = await client.subscribe(each.subject, each.group, cb=each.handler)
            except (OSError, EOFError, RuntimeError, ValueError, nats.errors.Error, TimeoutError) as error:
                self._last_error = self._last_error or error
                self._refusal = self._refusal or login.refusal(
                    Address(url), self._last_error, client._server_info, in_url="@" in url
                )
                await _discard(client)
                continue
            if self.closed:
                await _discard(client)
                return False
            self._client, self.clustered = client, clustered
            # When this one is lost, every other is tried first.
            self._urls.sort(key=url.__eq__)
            self._up.set()
            return True
        return False

    async def _on_error(self, error: Exception) -> None:
        self._last_error = error
        if (denied := _DENIED.search(str(error))) and self._deny(denied[1]):
            return
        if (
            self._up.is_set()
            and not self.closed
            and not isinstance(error, OSError | nats.errors.UnexpectedEOF)
        ):
            log.warning("NATS: %s", error)

    def _deny(self, subject: str) -> bool:
        """The server names only the subject of a publish that it refuses, and nats-py lower-cases it."""
        asked = [(reply, to) for reply, (_, to) in self._replies.items() if to.lower() == subject]
        # Subjects may differ only in case.
        refused = [(reply, to) for reply, to in asked if not self.may(to)] or asked
        for reply, to in refused:
            self._give_up(reply, denial(to))
        return bool(refused)

    async def _on_closed(self) -> None:
        self._lost()

    def _lost(self) -> None:
        if not self._up.is_set() or not self._client.is_closed:
            return
        self._up.clear()
        for subject in list(self._replies):
            self._give_up(subject)
        if not self.closed:
            log.warning("Lost the connection to %s. Reconnecting.", self.address)
            self._reconnecting = asyncio.create_task(self._reconnect())

    async def _reconnect(self) -> None:
        # The other members of a cluster take the credentials and the scheme of the one that named them.
        first = self._urls[0]
        start = match.group() if (match := re.match(r"(\w+://)?(.*@)?", first)) else ""
        found = [start + server.netloc.rpartition("@")[2] for server in self._client.discovered_servers]
        self._urls = list(dict.fromkeys([*(url for url in found if url not in self._urls), *self._urls]))
        unrefused = time.monotonic()
        while not await self._dial():
            if self.closed:
                # nats-py can swallow the cancellation that was to end this loop.
                return
            if self._revive or not self._refusal:
                unrefused = time.monotonic()
            elif time.monotonic() > unrefused + _REFUSED_SECONDS:
                self.closed = True
                self.shut_out.set_exception(Unreachable(self._refusal))
                self.shut_out.exception()  # Nobody need be waiting.
                return self._tell_waiters()
            await asyncio.sleep(_RECONNECT_PAUSE)
            if self._revive:
                with contextlib.suppress(PlanbusError):
                    self.address = await asyncio.to_thread(self._revive)
                    self._urls = [self.address.url]
        self.back_at = time.monotonic()
        log.info("Reconnected to %s.", self.address)
        self._tell_waiters()
        for callback in list(self.on_reconnect):
            callback()

    async def move_on(self, stayed: float) -> None:
        """Leave a node after that many seconds. One that is cut off from its cluster still answers pings."""
        if self.clustered and self.up and time.monotonic() > (self.back_at or 0) + stayed:
            await asyncio.shield(_discard(self._client))
            self._lost()

    @property
    def up(self) -> bool:
        return self._up.is_set()

    def next_return(self) -> asyncio.Future[None]:
        """Done when the connection next comes back, or is closed."""
        if self._return is None:
            self._return = asyncio.get_running_loop().create_future()
        return self._return

    def _tell_waiters(self) -> None:
        if self._return is not None:
            self._return.set_result(None)
            self._return = None

    def new_inbox(self) -> str:
        return f"{self._prefix}.s.{next(self._numbers)}"

    async def subscribe(self, subject: str, handler: Handler, group: str = "") -> Subscription:
        await self.require(subject, hearing=True)
        subscription = Subscription(self, subject, handler, group)
        self._subscriptions.add(subscription)
        if self.up:
            with contextlib.suppress(nats.errors.Error, OSError):
                subscription.wire = await self._client.subscribe(subject, group, cb=handler)
        return subscription

    async def publish(
        self, subject: str, data: bytes = b"", reply: str = "", headers: Headers = None
    ) -> bool:
        """At most once. False if there is no connection to send it on."""
        if self._client.publish_plainly(subject, data, reply, headers):
            return True
        try:
            await self._client.publish(subject, data, reply, headers)
        except (nats.errors.ConnectionClosedError, nats.errors.OutboundBufferLimitError, OSError):
            self._lost()
            return False
        return True

    async def begin(
        self, subject: str, data: bytes = b"", headers: Headers = None, timeout: float = 5
    ) -> asyncio.Future[Msg]:
        """Send a request, and give the future of its reply, so that many can be under way."""
        loop = asyncio.get_running_loop()
        reply = f"{self._prefix}.r.{next(self._numbers)}"
        future: asyncio.Future[Msg] = loop.create_future()
        self._replies[reply] = future, subject
        self._timeouts.set(reply, timeout)
        if not await self.publish(subject, data, reply, headers):
            self._give_up(reply)
        return future

    async def request(
        self, subject: str, data: bytes = b"", headers: Headers = None, timeout: float = 5
    ) -> Msg:
        return await (await self.begin(subject, data, headers, timeout))

    def _give_up(self, reply: str, error: Exception | None = None) -> None:
        if waiting := self._replies.pop(reply, None):
            future = waiting[0]
            self._timeouts.clear(reply)
            if not future.done():
                future.set_exception(error or Interrupted())
                future.exception()  # A batch's sender may have left before it looked at this one.

    @prompt
    async def _on_reply(self, message: Msg) -> None:
        if message.headers and message.headers.get("Status") == "503":
            self._give_up(message.subject, NoResponders())
        elif waiting := self._replies.pop(message.subject, None):
            future = waiting[0]
            self._timeouts.clear(message.subject)
            if not future.done():
                future.set_result(message)

    async def flush(self) -> None:
        """Wait until the server has seen all that was sent, if it can be reached."""
        with contextlib.suppress(nats.errors.Error, OSError, RuntimeError, TimeoutError):
            # nats-py writes the ping ahead of what it has buffered, so let the buffer go first.
            await asyncio.sleep(0)
            await self._client.flush(2)

    async def close(self) -> None:
        self.closed = True
        self._tell_waiters()
        if self._reconnecting:
            self._reconnecting.cancel()
        await _discard(self._client)
        for subject in list(self._replies):
            self._give_up(subject)


def is_inbox(reply: str) -> bool:
    """An answer elsewhere could have us write where the asker may not. `_R_` leads to another account."""
    return reply.startswith(("_INBOX", "_R_."))


async def _discard(client: Client) -> None:
    with contextlib.suppress(Exception):
        async with asyncio.timeout(1):
            await client.close()

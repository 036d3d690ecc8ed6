"""One NATS connection that outlives its sockets: it reconnects for ever, and resubscribes."""

import asyncio
import contextlib
import itertools
import logging
import re
import secrets
import time
from collections.abc import Awaitable, Callable
from dataclasses import dataclass

import nats.errors
from nats.aio.msg import Msg
from nats.aio.subscription import Subscription as NatsSubscription

from planbus_bus.access.rights import USER_INFO, Rights, parse_rights
from planbus_bus.access.roles import denial
from planbus_bus.transport.address import Address
from planbus_bus.transport.clock import Clock
from planbus_bus.transport.dialer import RAISE_LIMIT, Dialer, discard, unmet_requirement
from planbus_bus.transport.nats_patches import PatchedClient
from planbus_bus.transport.problems import Problems
from planbus_bus.transport.replies import NoReply, NoResponders, Replies
from planbus_bus.transport.window import TransferWindow
from planbus_schemas.errors import BadInput, NotGranted, PlanbusError, Unreachable

log = logging.getLogger("planbus.bus")

_RECONNECT_PAUSE = 0.2
_WARNING_SECONDS = 3
# How long a login that once worked may be refused, while servers and processes get new credentials.
_REFUSED_SECONDS = 5.0
# If the server ends a connection sooner than this, the reconnect waits this long first.
_SHORT_LIVED_SECONDS = 2.0
# A request that is no larger than this never waits for the upload window.
_SMALL_BYTES = 16 << 10
_API = "$JS.API."
_DENIED = re.compile(r'permissions violation for publish to "(\S+)"')

Headers = dict[str, str] | None
Handler = Callable[[Msg], Awaitable[None]]


@dataclass(eq=False)
class Subscription:
    _connection: "Connection"
    subject: str
    _handler: Handler
    _group: str = ""
    # The client that it was last made on, and nats-py's subscription there.
    _client: PatchedClient | None = None
    _inner: NatsSubscription | None = None

    async def _attach(self, client: PatchedClient) -> None:
        self._inner, self._client = await client.subscribe(self.subject, self._group, self._handler), client

    async def close(self, *, drain: bool = False) -> None:
        """With `drain`, what the server has already sent is still handled."""
        self._connection._subscriptions.discard(self)
        if self._inner is not None:
            with contextlib.suppress(nats.errors.Error, OSError, RuntimeError, TimeoutError):
                async with asyncio.timeout(1):
                    await (self._inner.drain() if drain else self._inner.unsubscribe())  # type: ignore[no-untyped-call]


class Connection:
    """Uses a new nats-py client for each socket, and does the reconnecting itself.

    nats-py's own reconnect gives up for good after some server errors, and resends stale writes after others.
    """

    def __init__(
        self,
        address: Address,
        name: str,
        revive: Callable[[], Address] | None = None,
        restart: Callable[[str], bool] | None = None,
        problems: Problems | None = None,
    ) -> None:
        """For the embedded server: `revive` starts it if it is down. See `ServerLease.restart` too."""
        self._revive = revive
        self.restart = restart
        self._loop = asyncio.get_running_loop()
        self.address = address
        self.name = name
        self.up = self.closed = False
        #: By the monotonic clock.
        self.reconnected_at: float | None = None
        self.on_reconnect: list[Callable[[], None]] = []
        #: Whether JetStream is a cluster. Behind a leaf node, true until a stream's info shows otherwise.
        self.clustered = False
        self.problems = problems or Problems()
        self.clock = Clock(self.problems)
        self.uploads, self.downloads = TransferWindow(), TransferWindow()
        self.rights = Rights()
        #: Fails once the server has refused this login for good. The connection is then closed.
        self.auth_failed: asyncio.Future[None] = self._loop.create_future()
        self._api = _API
        self._dialer, self._dialled_at = Dialer(address), 0.0
        self._client = PatchedClient()
        self._prefix = f"_INBOX.{secrets.token_hex(10)}"
        self._numbers = itertools.count()
        self._replies = Replies(f"{self._prefix}.r", lambda: self.receiving)
        self._subscriptions = {Subscription(self, self._replies.wildcard, self._replies.on_reply)}
        self._reconnecting: asyncio.Task[None] | None = None
        self._next_reconnect: asyncio.Future[None] = self._loop.create_future()

    async def open(self, timeout: float = 0) -> None:
        """Connect, retrying for `timeout` seconds. Raises Unreachable with the cause."""
        began = self._loop.time()

        async def pause_or_raise(problem: str) -> None:
            if self._dialer.refusal or self._loop.time() >= began + timeout:
                await self.close()
                raise Unreachable(self._dialer.refusal or problem)
            if self._loop.time() > began + _WARNING_SECONDS:
                self.problems.report(self, f"{problem} Still trying.")
            await asyncio.sleep(_RECONNECT_PAUSE)

        while not await self._dial():
            await pause_or_raise(self._dialer.explain_failure())
        if problem := unmet_requirement(self._client):
            await self.close()
            raise Unreachable(f"The nats-server at {self.address} {problem}")
        if self.address.login.method or "@" in self.address.url:
            await self._learn_rights()
        while problem := await self._missing_jetstream():
            await pause_or_raise(f"The nats-server at {self.address} {problem}")
        self.problems.clear(self)

    async def _dial(self) -> bool:
        client = await self._dialer.dial(
            self._resubscribe, name=self.name, error_cb=self._on_error, closed_cb=self._on_closed
        )
        if client and self.closed:
            await discard(client)
        elif client:
            self._client, self._dialled_at, self.up = client, time.monotonic(), True
            leaf, domain = self._is_leaf(), self.address.domain
            self.clustered = bool(client.server_info.get("cluster")) or leaf
            self._api = f"$JS.{domain}.API." if domain and leaf else _API
            return True
        return False

    async def _resubscribe(self, client: PatchedClient) -> None:
        # A loop, since other tasks may add subscriptions while this one awaits.
        while missing := [each for each in self._subscriptions if each._client is not client]:
            for each in missing:
                await each._attach(client)

    def _is_leaf(self) -> bool:
        """Whether the JetStream to use runs on another server than the one that is connected."""
        info = self._client.server_info
        return not info.get("jetstream") or self.address.domain not in (None, info.get("domain"))

    async def _missing_jetstream(self) -> str | None:
        if not self._is_leaf():
            return None
        try:
            if b'"error"' not in (await self.request(f"{_API}STREAM.NAMES", b'{"subject":"-"}')).data:
                return None
        except NoResponders:
            pass
        except (NoReply, NotGranted):
            # The first real request will report this.
            return None
        if self.address.domain:
            return (
                f"reaches no JetStream in the domain {self.address.domain!r}. "
                "Correct PLANBUS_JS_DOMAIN, or check the leaf node's link to its hub."
            )
        return (
            "runs without JetStream. Start it with -js. "
            "If it is a leaf node, set PLANBUS_JS_DOMAIN to the JetStream domain of its hub."
        )

    async def _learn_rights(self) -> None:
        """If the server does not report permissions, everything counts as allowed until it is refused."""
        for _ in range(4):
            try:
                self.rights = parse_rights((await self.request(USER_INFO)).data)
                return
            except (NoResponders, NotGranted):
                return
            except NoReply:
                await asyncio.sleep(_RECONNECT_PAUSE)
        raise Unreachable(f"The nats-server at {self.address} took the login, and then stopped answering.")

    def may_publish(self, subject: str) -> bool:
        return self.rights.may_publish(self._in_domain(subject))

    def _in_domain(self, subject: str) -> str:
        """Add the domain to a subject of the JetStream API, so that no caller need know of domains."""
        return self._api + subject[len(_API) :] if self._api != _API and subject.startswith(_API) else subject

    async def require(self, subject: str, *, subscribe: bool = False) -> None:
        """Raise NotGranted ahead of a subscription, or of a publish that has no reply to carry the error."""

        def allowed() -> bool:
            return self.rights.may_subscribe(subject) if subscribe else self.may_publish(subject)

        if not allowed():
            # The server's configuration may have been reloaded since.
            await self._learn_rights()
            if not allowed():
                raise denial(self._in_domain(subject), subscribe=subscribe)

    async def _on_error(self, error: Exception) -> None:
        self._dialer.last_error = error
        if (denied := _DENIED.search(str(error))) and self._fail_denied(denied[1]):
            return
        if not self.up or self.closed or isinstance(error, OSError | nats.errors.UnexpectedEOF):
            return
        if "permissions violation" in str(error):
            text = f"The nats-server at {self.address} reports a {str(error).removeprefix('nats: ')!r:.300}."
            self.problems.report("denied", f"{text} Give this user that permission.", seconds=10)
        else:
            log.warning("NATS: %s", error)

    def _fail_denied(self, subject: str) -> bool:
        """Fail the open requests to a subject. The server names only that, and nats-py lower-cases it."""
        asked = [(reply, to) for reply, to in self._replies.subjects().items() if to.lower() == subject]
        # Subjects may differ only in case.
        refused = [(reply, to) for reply, to in asked if not self.may_publish(to)] or asked
        for reply, to in refused:
            self._replies.fail(reply, denial(to))
        return bool(refused)

    async def _on_closed(self) -> None:
        if not self.up or not self._client.is_closed:
            return
        self.up = False
        self._replies.fail_all()
        if self.closed:
            return
        # nats-py closes its client at any error that the server sends, such as for an exceeded limit.
        error, pause = self._client.last_error, 0.0
        if type(error) is nats.errors.Error:
            cause = str(error).removeprefix("nats: ")
            fix = RAISE_LIMIT if "maximum" in cause else "See the server's log."
            text = f"The nats-server at {self.address} ended the connection ({cause}). {fix}"
            self.problems.report("ended", text, seconds=2 * _SHORT_LIVED_SECONDS)
            pause = _SHORT_LIVED_SECONDS if time.monotonic() < self._dialled_at + _SHORT_LIVED_SECONDS else 0
        else:
            log.warning("Lost the connection to %s. Reconnecting.", self.address)
        self._reconnecting = asyncio.create_task(self._reconnect(pause))

    async def _reconnect(self, pause: float) -> None:
        if pause:
            await asyncio.sleep(pause)
        self._dialer.add_discovered(self._client)
        lost_at = refused_since = time.monotonic()
        while not await self._dial():
            if self.closed:
                # nats-py can swallow the cancellation that was to end this loop.
                return
            if self._revive or not self._dialer.refusal:
                refused_since = time.monotonic()
            elif time.monotonic() > refused_since + _REFUSED_SECONDS:
                self.closed = True
                self.auth_failed.set_exception(Unreachable(self._dialer.refusal))
                self.auth_failed.exception()  # Marks it as retrieved, in case no task awaits it.
                return self._wake_waiters()
            await asyncio.sleep(_RECONNECT_PAUSE)
            problem = self._dialer.explain_failure()
            if self._revive:
                try:
                    self.address = await asyncio.to_thread(self._revive)
                    self._dialer = Dialer(self.address)
                    continue
                except PlanbusError as error:
                    problem = str(error)
            if time.monotonic() > lost_at + _WARNING_SECONDS:
                self.problems.report(self, f"{problem} Still trying.")
        self.problems.clear(self)
        self.reconnected_at = time.monotonic()
        log.info("Reconnected to %s.", self.address)
        self._wake_waiters()
        for callback in list(self.on_reconnect):
            callback()

    async def fail_over(self, min_uptime: float) -> None:
        """Go to another node. A node that is cut off from its cluster still answers pings."""
        if self.clustered and self.up and time.monotonic() > (self.reconnected_at or 0) + min_uptime:
            await asyncio.shield(discard(self._client))
            await self._on_closed()

    def next_reconnect(self) -> asyncio.Future[None]:
        """Done when the connection next comes back, or is closed."""
        return self._next_reconnect

    def _wake_waiters(self) -> None:
        self._next_reconnect.set_result(None)
        self._next_reconnect = self._loop.create_future()

    @property
    def server_name(self) -> str:
        return str(self._client.server_info.get("server_name"))

    @property
    def receiving(self) -> bool:
        """Whether a message has partly arrived, so that a reply may be queued behind it."""
        return self._client.receiving

    def _check_loop(self) -> None:
        if asyncio.get_running_loop() is not self._loop:
            raise BadInput(
                "This client was opened on another event loop, and works only there. Call planbus.connect() "
                "on this loop, or hand the call to that one with asyncio.run_coroutine_threadsafe."
            )

    def new_inbox(self) -> str:
        return f"{self._prefix}.s.{next(self._numbers)}"

    async def subscribe(self, subject: str, handler: Handler, group: str = "") -> Subscription:
        self._check_loop()
        await self.require(subject, subscribe=True)
        subscription = Subscription(self, subject, handler, group)
        self._subscriptions.add(subscription)
        if self.up:
            with contextlib.suppress(nats.errors.Error, OSError):
                await subscription._attach(self._client)
        return subscription

    async def publish(
        self, subject: str, data: bytes = b"", reply: str = "", headers: Headers = None
    ) -> bool:
        """At most once. False if there is no connection to send it on."""
        self._check_loop()
        subject = self._in_domain(subject)
        if self._client.publish_nowait(subject, data, reply, headers):
            return True
        try:
            await self._client.publish(subject, data, reply, headers)
        except (nats.errors.ConnectionClosedError, nats.errors.OutboundBufferLimitError, OSError):
            await self._on_closed()
            return False
        return True

    async def start_request(
        self, subject: str, data: bytes = b"", headers: Headers = None, timeout: float = 5, part_of: int = 0
    ) -> asyncio.Future[Msg]:
        """Send a request and return the future of its reply, so that many can be in flight.

        A large request first waits for the upload window. For `part_of`, see `TransferWindow.acquire`.
        """
        self._check_loop()
        upload = await self.uploads.acquire(len(data), part_of) if len(data) > _SMALL_BYTES else None
        reply, future = self._replies.expect(self._in_domain(subject), timeout)
        if upload:
            future.add_done_callback(lambda _: self.uploads.release(upload, len(data) if self.up else 0))
        if not await self.publish(subject, data, reply, headers):
            self._replies.fail(reply)
        return future

    async def request(
        self, subject: str, data: bytes = b"", headers: Headers = None, timeout: float = 5, part_of: int = 0
    ) -> Msg:
        return await (await self.start_request(subject, data, headers, timeout, part_of))

    async def flush(self) -> None:
        """Wait until the server has seen all that was sent, if it can be reached."""
        with contextlib.suppress(nats.errors.Error, OSError, RuntimeError, TimeoutError):
            # nats-py writes the ping ahead of what it has buffered, so let the buffer go first.
            await asyncio.sleep(0)
            await self._client.flush(2)

    async def close(self) -> None:
        self.closed = True
        self._wake_waiters()
        if self._reconnecting:
            self._reconnecting.cancel()
        await discard(self._client)
        self._replies.fail_all()


def is_inbox(reply: str) -> bool:
    """Replying to any other subject could write where the requester may not. `_R_` is another account's."""
    return reply.startswith(("_INBOX", "_R_."))

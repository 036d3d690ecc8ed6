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

import nats.errors
from nats.aio.client import Client
from nats.aio.msg import Msg
from nats.aio.subscription import Subscription as _Wire

from planbus_bus.access.rights import WHO_AM_I, Rights, rights_in
from planbus_bus.access.roles import denial
from planbus_bus.transport.address import Address, with_host, without_credentials
from planbus_bus.transport.clock import Clock
from planbus_bus.transport.nats_patches import PatchedClient
from planbus_bus.transport.problems import Problems
from planbus_bus.transport.replies import NoReply, NoResponders, Replies
from planbus_bus.transport.window import Window
from planbus_schemas.errors import BadInput, NotGranted, PlanbusError, Unreachable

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
# A connection that the server ends sooner than this is made again only after as long a pause.
_SHORT_LIVED_SECONDS = 2.0
# A request that is no larger than this never waits for the upload window.
_SMALL = 16 << 10
_API = "$JS.API."
_RAISE_LIMIT = "Raise that limit of the server or of the account."
_DENIED = re.compile(r'permissions violation for publish to "(\S+)"')

Headers = dict[str, str] | None
Handler = Callable[[Msg], Awaitable[None]]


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

    def __init__(
        self,
        address: Address,
        name: str,
        revive: Callable[[], Address] | None = None,
        restart: Callable[[str], bool] | None = None,
        problems: Problems | None = None,
    ) -> None:
        """For a server of our own: `revive` brings it back, and `restart` stops it if its disk has room."""
        self._revive = revive
        self.restart = restart
        self._loop = asyncio.get_running_loop()
        self.address = address
        self.name = name
        self.closed = False
        #: When the connection last came back, by the monotonic clock.
        self.reconnected_at: float | None = None
        self.on_reconnect: list[Callable[[], None]] = []
        self._urls = address.urls
        random.shuffle(self._urls)
        #: Whether JetStream is a cluster. Behind a leaf node it counts as one until a stream says not.
        self.clustered = False
        self.problems = problems or Problems()
        self.clock = Clock(self.problems)
        self.uploads, self.downloads = Window(), Window()
        self._api = _API
        self.rights = Rights()
        #: Fails once the server has refused this login for good. The connection is closed.
        self.auth_failed: asyncio.Future[None] = self._loop.create_future()
        self._refusal: str | None = None
        self._dialled_at, self._greeted = 0.0, False
        self._client = PatchedClient()
        self._up = asyncio.Event()
        self._prefix = f"_INBOX.{secrets.token_hex(10)}"
        self._numbers = itertools.count()
        self._replies = Replies(f"{self._prefix}.r", lambda: self.receiving)
        self._subscriptions = {Subscription(self, self._replies.wildcard, self._replies.hear)}
        self._reconnecting: asyncio.Task[None] | None = None
        self._last_error: Exception | None = None
        self._return: asyncio.Future[None] | None = None

    async def open(self, patience: float = 0) -> None:
        """Connect, trying for `patience` seconds, or say why it cannot be done."""
        began = self._loop.time()

        async def wait_out(problem: str) -> None:
            if self._refusal or self._loop.time() >= began + patience:
                await self.close()
                raise Unreachable(self._refusal or problem)
            if self._loop.time() > began + _WARNING_SECONDS:
                self.problems.report(self, f"{problem} Still trying.")
            await asyncio.sleep(_RECONNECT_PAUSE)

        while not await self._dial():
            await wait_out(self._diagnosis())
        version = self._client.connected_server_version
        problem = None
        if (version.major, version.minor) < MIN_VERSION:
            problem = (
                f"is version {version.major}.{version.minor}.{version.patch}, and planbus needs "
                f"{MIN_VERSION[0]}.{MIN_VERSION[1]} or later. "
                "Upgrade it, or name no server to use planbus's own."
            )
        elif self._client.max_payload < MIN_PAYLOAD:
            problem = f"allows messages of {self._client.max_payload} bytes. Set max_payload to 1MB."
        if problem:
            await self.close()
            raise Unreachable(f"The nats-server at {self.address} {problem}")
        if self.address.login.way or "@" in self.address.url:
            await self._learn_rights()
        while problem := await self._missing_jetstream():
            await wait_out(f"The nats-server at {self.address} {problem}")
        self.problems.clear(self)

    def _is_leaf(self, client: Client) -> bool:
        """Whether JetStream is to be had only from another server."""
        info, domain = client._server_info, self.address.domain
        return not info.get("jetstream") or domain not in (None, info.get("domain"))

    async def _missing_jetstream(self) -> str | None:
        if not self._is_leaf(self._client):
            return None
        try:
            if b'"error"' not in (await self.request(f"{_API}STREAM.NAMES", b'{"subject":"-"}')).data:
                return None
        except NoResponders:
            pass
        except (NoReply, NotGranted):
            # The first real request will name that.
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
        """A server that will not say is taken to allow everything, until it refuses something."""
        for _ in range(4):
            try:
                self.rights = rights_in((await self.request(WHO_AM_I)).data)
                return
            except (NoResponders, NotGranted):
                return
            except NoReply:
                await asyncio.sleep(_RECONNECT_PAUSE)
        raise Unreachable(f"The nats-server at {self.address} took the login, and then stopped answering.")

    def may_publish(self, subject: str) -> bool:
        return self.rights.may_publish(self._routed(subject))

    def _routed(self, subject: str) -> str:
        """The rest of planbus names the JetStream API as if there were no domains."""
        return self._api + subject[len(_API) :] if self._api != _API and subject.startswith(_API) else subject

    async def require(self, subject: str, *, hearing: bool = False) -> None:
        """Before a publish that has no reply to fail in, or a subscription."""

        def allowed() -> bool:
            return self.rights.may_subscribe(subject) if hearing else self.may_publish(subject)

        if not allowed():
            # The server may have been reloaded since.
            await self._learn_rights()
            if not allowed():
                raise denial(self._routed(subject), hearing=hearing)

    def _diagnosis(self) -> str:
        error = self._last_error
        cause = "no answer" if isinstance(error, TimeoutError) else str(error).removeprefix("nats: ")
        if "maximum" in cause.lower():
            return f"The nats-server at {self.address} refuses the connection ({cause}). {_RAISE_LIMIT}"
        if self._greeted and isinstance(error, ConnectionError):
            # Its words can be lost, since it closes the socket as we write to it.
            cause = "it hung up after its greeting, as it does at its maximum of connections"
            return f"The nats-server at {self.address} refuses the connection: {cause}. {_RAISE_LIMIT}"
        return (
            f"Cannot reach a nats-server at {self.address} ({cause}). Start one there, correct "
            "--nats or NATS_URL, or leave both out to use planbus's own server."
        )

    async def _dial(self) -> bool:
        self._refusal, login = None, self.address.login
        for url in list(self._urls):
            client = PatchedClient()
            self._last_error = None
            try:
                async with asyncio.timeout(_CONNECT_SECONDS):
                    await client.connect(
                        without_credentials(url),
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
                        **self.address.options(url),
                    )
                    if clustered := bool(client._server_info.get("cluster")):
                        client.options["ping_interval"] = _CLUSTER_PING_SECONDS
                    while todo := [
                        s for s in self._subscriptions if not s.wire or s.wire._conn is not client
                    ]:
                        for each in todo:
                            each.wire = await client.subscribe(each.subject, each.group, cb=each.handler)
            except (OSError, EOFError, RuntimeError, ValueError, nats.errors.Error, TimeoutError) as error:
                self._last_error, self._greeted = self._last_error or error, bool(client._server_info)
                self._refusal = self._refusal or login.refusal(
                    Address(url), self._last_error, client._server_info, in_url="@" in url
                )
                await _discard(client)
                continue
            if self.closed:
                await _discard(client)
                return False
            self._client, self.clustered = client, clustered or self._is_leaf(client)
            self._api = (
                f"$JS.{domain}.API." if (domain := self.address.domain) and self._is_leaf(client) else _API
            )
            self._dialled_at = time.monotonic()
            # When this one is lost, every other is tried first.
            self._urls.sort(key=url.__eq__)
            self._up.set()
            return True
        return False

    async def _on_error(self, error: Exception) -> None:
        self._last_error = error
        if (denied := _DENIED.search(str(error))) and self._deny(denied[1]):
            return
        if not self.up or self.closed or isinstance(error, OSError | nats.errors.UnexpectedEOF):
            return
        if "permissions violation" in str(error):
            text = f"The nats-server at {self.address} reports a {str(error).removeprefix('nats: ')!r:.300}."
            self.problems.report("denied", f"{text} Give this user that permission.", seconds=10)
        else:
            log.warning("NATS: %s", error)

    def _deny(self, subject: str) -> bool:
        """The server names only the subject of a publish that it refuses, and nats-py lower-cases it."""
        asked = [(reply, to) for reply, to in self._replies.subjects().items() if to.lower() == subject]
        # Subjects may differ only in case.
        refused = [(reply, to) for reply, to in asked if not self.may_publish(to)] or asked
        for reply, to in refused:
            self._replies.fail(reply, denial(to))
        return bool(refused)

    async def _on_closed(self) -> None:
        self._lost()

    def _lost(self) -> None:
        if not self._up.is_set() or not self._client.is_closed:
            return
        self._up.clear()
        self._replies.fail_all()
        if self.closed:
            return
        # nats-py closes its client at any error that the server sends, such as that of a limit.
        error, pause = self._client.last_error, 0.0
        if type(error) is nats.errors.Error:
            cause = str(error).removeprefix("nats: ")
            fix = _RAISE_LIMIT if "maximum" in cause else "See the server's log."
            text = f"The nats-server at {self.address} ended the connection ({cause}). {fix}"
            self.problems.report("ended", text, seconds=2 * _SHORT_LIVED_SECONDS)
            pause = _SHORT_LIVED_SECONDS if time.monotonic() < self._dialled_at + _SHORT_LIVED_SECONDS else 0
        else:
            log.warning("Lost the connection to %s. Reconnecting.", self.address)
        self._reconnecting = asyncio.create_task(self._reconnect(pause))

    async def _reconnect(self, pause: float) -> None:
        if pause:
            await asyncio.sleep(pause)
        # The other members of a cluster take the credentials and the scheme of the one that named them.
        hosts = (server.netloc.rpartition("@")[2] for server in self._client.discovered_servers)
        found = [with_host(self._urls[0], host) for host in hosts]
        self._urls = list(dict.fromkeys([*(url for url in found if url not in self._urls), *self._urls]))
        lost_at = unrefused = time.monotonic()
        while not await self._dial():
            if self.closed:
                # nats-py can swallow the cancellation that was to end this loop.
                return
            if self._revive or not self._refusal:
                unrefused = time.monotonic()
            elif time.monotonic() > unrefused + _REFUSED_SECONDS:
                self.closed = True
                self.auth_failed.set_exception(Unreachable(self._refusal))
                self.auth_failed.exception()  # Nobody need be waiting.
                return self._tell_waiters()
            await asyncio.sleep(_RECONNECT_PAUSE)
            problem = self._refusal or self._diagnosis()
            if self._revive:
                try:
                    self.address = await asyncio.to_thread(self._revive)
                    self._urls = self.address.urls
                    continue
                except PlanbusError as error:
                    problem = str(error)
            if time.monotonic() > lost_at + _WARNING_SECONDS:
                self.problems.report(self, f"{problem} Still trying.")
        self.problems.clear(self)
        self.reconnected_at = time.monotonic()
        log.info("Reconnected to %s.", self.address)
        self._tell_waiters()
        for callback in list(self.on_reconnect):
            callback()

    async def fail_over(self, stayed: float) -> None:
        """Leave a node after that many seconds. One that is cut off from its cluster still answers pings."""
        if self.clustered and self.up and time.monotonic() > (self.reconnected_at or 0) + stayed:
            await asyncio.shield(_discard(self._client))
            self._lost()

    @property
    def up(self) -> bool:
        return self._up.is_set()

    @property
    def server_name(self) -> str:
        return str(self._client._server_info.get("server_name"))

    @property
    def receiving(self) -> bool:
        """Whether a message is part of the way in, so that a reply may be queued behind it."""
        return self._client.receiving

    def _check_loop(self) -> None:
        if asyncio.get_running_loop() is not self._loop:
            raise BadInput(
                "This client was opened on another event loop, and works only there. Call planbus.connect() "
                "on this loop, or hand the call to that one with asyncio.run_coroutine_threadsafe."
            )

    def next_reconnect(self) -> asyncio.Future[None]:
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
        self._check_loop()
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
        self._check_loop()
        subject = self._routed(subject)
        if self._client.publish_plainly(subject, data, reply, headers):
            return True
        try:
            await self._client.publish(subject, data, reply, headers)
        except (nats.errors.ConnectionClosedError, nats.errors.OutboundBufferLimitError, OSError):
            self._lost()
            return False
        return True

    async def start_request(
        self, subject: str, data: bytes = b"", headers: Headers = None, timeout: float = 5, part_of: int = 0
    ) -> asyncio.Future[Msg]:
        """Send a request, and give the future of its reply, so that many can be under way.

        A large one first waits for room in the upload window, to which `part_of` goes.
        """
        self._check_loop()
        upload = await self.uploads.acquire(len(data), part_of) if len(data) > _SMALL else None
        reply, future = self._replies.expect(self._routed(subject), timeout)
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
        self._tell_waiters()
        if self._reconnecting:
            self._reconnecting.cancel()
        await _discard(self._client)
        self._replies.fail_all()


def is_inbox(reply: str) -> bool:
    """An answer elsewhere could have us write where the asker may not. `_R_` leads to another account."""
    return reply.startswith(("_INBOX", "_R_."))


async def _discard(client: Client) -> None:
    with contextlib.suppress(Exception):
        async with asyncio.timeout(1):
            await client.close()

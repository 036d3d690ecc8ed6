"""Opens a socket to one of the servers of an address, and explains why that fails."""

import asyncio
import contextlib
import random
from collections.abc import Awaitable, Callable
from typing import Any

import nats.errors

from planbus_bus.embedded.binary import MIN_VERSION
from planbus_bus.transport.address import Address, with_host, without_credentials
from planbus_bus.transport.nats_patches import PatchedClient

MIN_PAYLOAD = 512 << 10
RAISE_LIMIT = "Raise that limit of the server or of the account."
_CONNECT_SECONDS = 2
# Where there are other nodes to fail over to, one that misses three pings is left after 4 s rather than 20.
_PING_SECONDS, _CLUSTER_PING_SECONDS = 5, 1


class Dialer:
    def __init__(self, address: Address) -> None:
        self._address = address
        self._urls = address.urls
        random.shuffle(self._urls)
        #: Set if the last dial failed for a reason that a retry will not fix, such as a wrong password.
        self.refusal: str | None = None
        #: The owner's `error_cb` sets this too, since `connect` raises a less specific error than it reports.
        self.last_error: Exception | None = None
        self._got_info = False

    async def dial(
        self, prepare: Callable[[PatchedClient], Awaitable[None]], **options: Any
    ) -> PatchedClient | None:
        """Try each server once. `prepare` runs within the same time limit, and `options` go to nats-py."""
        self.refusal = None
        for url in list(self._urls):
            client, self.last_error = PatchedClient(), None
            try:
                async with asyncio.timeout(_CONNECT_SECONDS):
                    await client.connect(
                        without_credentials(url),
                        allow_reconnect=False,
                        max_reconnect_attempts=1,
                        reconnect_time_wait=0,
                        ping_interval=_PING_SECONDS,
                        max_outstanding_pings=3,
                        pending_size=32 << 20,
                        skip_subject_validation=True,
                        **options | self._address.options(url),
                    )
                    if client.server_info.get("cluster"):
                        client.options["ping_interval"] = _CLUSTER_PING_SECONDS
                    await prepare(client)
            except (OSError, EOFError, RuntimeError, ValueError, nats.errors.Error, TimeoutError) as error:
                self.last_error, self._got_info = self.last_error or error, bool(client.server_info)
                self.refusal = self.refusal or self._address.login.refusal(
                    Address(url), self.last_error, client.server_info, in_url="@" in url
                )
                await discard(client)
            else:
                # When this server is lost, every other is tried first.
                self._urls.sort(key=url.__eq__)
                return client
        return None

    def add_discovered(self, client: PatchedClient) -> None:
        """Add the cluster nodes that a server announced, with the scheme and credentials of a known URL."""
        hosts = (server.netloc.rpartition("@")[2] for server in client.discovered_servers)
        found = [with_host(self._urls[0], host) for host in hosts]
        self._urls = list(dict.fromkeys([*(url for url in found if url not in self._urls), *self._urls]))

    def explain_failure(self) -> str:
        if self.refusal:
            return self.refusal
        error, server = self.last_error, f"nats-server at {self._address}"
        cause = "no answer" if isinstance(error, TimeoutError) else str(error).removeprefix("nats: ")
        if "maximum" in cause.lower():
            return f"The {server} refuses the connection ({cause}). {RAISE_LIMIT}"
        if self._got_info and isinstance(error, ConnectionError):
            # The server's error message can be lost, since it closes the socket while we write to it.
            cause = "it hung up after its greeting, as it does at its maximum of connections"
            return f"The {server} refuses the connection: {cause}. {RAISE_LIMIT}"
        return (
            f"Cannot reach a {server} ({cause}). Start one there, correct "
            "--nats or NATS_URL, or leave both out to use planbus's own server."
        )


def unmet_requirement(client: PatchedClient) -> str | None:
    """Why planbus cannot use this server, worded to follow "The nats-server"."""
    version = client.connected_server_version
    if (version.major, version.minor) < MIN_VERSION:
        return (
            f"is version {version.major}.{version.minor}.{version.patch}, and planbus needs "
            f"{MIN_VERSION[0]}.{MIN_VERSION[1]} or later. Upgrade it, or name no server to use planbus's own."
        )
    if client.max_payload < MIN_PAYLOAD:
        return f"allows messages of {client.max_payload} bytes. Set max_payload to 1MB."
    return None


async def discard(client: PatchedClient) -> None:
    with contextlib.suppress(Exception):
        async with asyncio.timeout(1):
            await client.close()

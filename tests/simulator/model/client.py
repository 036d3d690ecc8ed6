"""What stands in for nats-py's client, and the connection between it and the model of the server."""

import asyncio
from collections import deque
from types import SimpleNamespace

import nats.errors
from nats.aio.msg import Msg

from simulator.model.streams import matcher

MAX_PAYLOAD = 1 << 20


class Lane:
    """One direction of a connection. It keeps order, as TCP does."""

    def __init__(self, link, arrive):
        self.link, self.kernel, self._arrive = link, link.server.kernel, arrive
        self.packets = deque()
        self.held_until = 0.0
        self._moving = False

    def send(self, packet):
        self.packets.append(packet)
        if not self._moving:
            self._moving = True
            self.kernel.after(0.0002 + 0.004 * self.link.server.chance.random() ** 3, self._move)

    def _move(self):
        while self.packets and self.link.open:
            if self.kernel.now < self.held_until:
                return self.kernel.at(self.held_until, self._move)
            self._arrive(self.packets.popleft())
        self._moving = False


class Link:
    def __init__(self, server, process, client):
        self.server, self.process, self.client = server, process, client
        self.open = True
        self.subscriptions = []
        self.up, self.down = Lane(self, self._at_server), Lane(self, self._at_client)
        server.links.append(self)
        process.links.append(self)

    def _at_server(self, packet):
        if callable(packet):
            packet()
        elif not self.server.waylay(self, packet):
            self.server.receive(*packet)

    def _at_client(self, packet):
        if not self.server.waylay_reply(self, packet):
            self.hand_over(packet)

    def hand_over(self, packet):
        if self.open:
            packet[0].take(*packet[1:])

    def cut(self):
        if self.open:
            self.open = False
            self.server.links.remove(self)
            for subscription in self.subscriptions:
                self.server.unsubscribe(subscription)
            self.process.call_later(0.001, self.client.drop)


class Subscription:
    """Its callbacks run one at a time."""

    def __init__(self, client, subject, group, callback):
        self._client, self.link = client, client.link
        self.subject, self.group, self._callback = subject, group, callback
        self.matches = matcher(subject)
        self._waiting = deque()
        self._closed = False

    def take(self, subject, data, reply, headers):
        self._waiting.append(Msg(self._client, subject, reply, data, dict(headers) if headers else None))
        if len(self._waiting) == 1:
            self.link.process.create_task(self._work())

    async def _work(self):
        while self._waiting:
            try:
                if not (self._closed or self._client.is_closed):
                    await self._callback(self._waiting[0])
            except Exception as error:
                self.link.process.call_exception_handler({"exception": error})
            self._waiting.popleft()

    async def unsubscribe(self):
        self._closed = True
        self._client.send(lambda: self.link.server.unsubscribe(self))

    async def drain(self):
        self._client.send(lambda: self.link.server.unsubscribe(self))
        await self._client.flush()
        while self._waiting:
            await asyncio.sleep(0.001)
        self._closed = True


class Client:
    """Whatever address it is given, it connects to `server`."""

    server = None
    max_payload = MAX_PAYLOAD
    connected_server_version = SimpleNamespace(major=2, minor=15, patch=1)
    discovered_servers = ()
    last_error = None
    receiving = False

    def __init__(self, *_, **__):
        self.link = None
        self.is_closed = False
        self.options = {}
        self.server_info = {"jetstream": True, "cluster": "model" if self.server.clustered else None}

    async def connect(self, *_, closed_cb=None, **__):
        await asyncio.sleep(0.002)
        if not self.server.up:
            raise ConnectionRefusedError("the server is down")
        self._on_closed = closed_cb
        self.link = Link(self.server, asyncio.get_running_loop(), self)

    def drop(self):
        if not self.is_closed:
            self.is_closed = True
            if self._on_closed:
                self.link.process.create_task(self._on_closed())

    def send(self, packet):
        if self.is_closed or not self.link:
            raise nats.errors.ConnectionClosedError
        self.link.up.send(packet)

    def publish_nowait(self, *_):
        return False

    async def publish(self, subject, payload=b"", reply="", headers=None):
        if len(payload) > MAX_PAYLOAD:
            raise nats.errors.MaxPayloadError
        self.send((subject, payload, reply, headers and dict(headers)))

    async def subscribe(self, subject, queue="", cb=None):
        subscription = Subscription(self, subject, queue, cb)
        self.send(lambda: self.server.subscribe(subscription))
        self.link.subscriptions.append(subscription)
        return subscription

    async def flush(self, timeout=10):
        pong = asyncio.Event()
        echo = SimpleNamespace(take=lambda *_: pong.set())
        self.send(lambda: self.link.down.send((echo, "PONG", b"", "", None)))
        await asyncio.wait_for(pong.wait(), timeout)

    async def close(self):
        if self.link and not self.is_closed:
            self.send(self.link.cut)
            self.drop()

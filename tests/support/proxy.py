"""A loopback proxy in front of a test's own servers, whose connections can be held up, slowed or cut."""

import asyncio
import re
import socket

from support.cluster import free_port

_NAME = re.compile(rb'"server_name":"(\w+)"')
_GREETING_BYTES = 4096
_PACKET_BYTES = 16 << 10


class _End(asyncio.Protocol):
    def __init__(self, link):
        self.link, self.transport, self.other = link, None, None
        self.held, self.waiting = False, []
        self._in_transit = None

    def connection_made(self, transport):
        self.transport = transport
        self.other.flush()

    def data_received(self, data):
        self.waiting.append(data)
        self.flush()

    def flush(self):
        target = self.other.transport
        if not (self.waiting and target) or self.held or self.link.isolated or target.is_closing():
            return
        if self._in_transit:
            return
        proxy, data = self.link.proxy, b"".join(self.waiting)
        self.waiting.clear()
        if proxy.rate is None:
            proxy.moved += len(data)
            return target.write(data)
        data, rest = data[:_PACKET_BYTES], data[_PACKET_BYTES:]
        self.waiting += [rest] if rest else []
        self._in_transit = asyncio.get_running_loop().call_at(
            proxy.arrival_time(type(self), len(data)), self._arrive, data
        )

    def _arrive(self, data):
        self._in_transit = None
        if not self.other.transport.is_closing():
            self.link.proxy.moved += len(data)
            self.other.transport.write(data)
        self.flush()

    def connection_lost(self, error):
        self.link.cut()


class _Caller(_End):
    greeting = b""

    def connection_made(self, transport):
        super().connection_made(transport)
        self.dialling = asyncio.ensure_future(self.link.dial())

    def data_received(self, data):
        if len(self.greeting) < _GREETING_BYTES:
            self.greeting += data[:_GREETING_BYTES]
            # A node that dials another gives its name, and a client does not.
            if named := _NAME.search(self.greeting):
                self.link.node = named[1].decode()
        super().data_received(data)


class Link:
    """One connection to `port`. `node` is the name of the server that made it, if one did."""

    def __init__(self, proxy, port):
        self.proxy, self.port, self.node = proxy, port, None
        self.caller, self.server = _Caller(self), _End(self)
        self.caller.other, self.server.other = self.server, self.caller
        proxy.links.append(self)

    @property
    def isolated(self):
        return (node := self.proxy.isolated) and (self.port == node.route_port or self.node == node.name)

    async def dial(self):
        try:
            await asyncio.get_running_loop().create_connection(lambda: self.server, "127.0.0.1", self.port)
        except OSError:
            self.cut()
        if self not in self.proxy.links:
            self.cut()

    def cut(self):
        """What is being held up is lost."""
        if self in self.proxy.links:
            self.proxy.links.remove(self)
        for end in self.caller, self.server:
            end.waiting.clear()
            if end.transport:
                end.transport.close()


class Proxy:
    """Give `via` to a Cluster, and then `start`."""

    def __init__(self):
        self.links = []
        self.isolated = None
        #: Bytes a second in each direction, which all connections share. None for no limit.
        self.rate = None
        #: The bytes that have crossed, either way.
        self.moved = 0
        self._free_at = {}
        self._sockets, self._servers = {}, []

    def via(self, port):
        if port not in self._sockets:
            self._sockets[port] = socket.create_server(("127.0.0.1", free_port()))
        return self._sockets[port].getsockname()[1]

    def arrival_time(self, direction, size):
        """When so many more bytes will have crossed. A timer that fires late is made up for, a little."""
        start = max(self._free_at.get(direction, 0), asyncio.get_running_loop().time() - 0.01)
        self._free_at[direction] = start + size / self.rate
        return self._free_at[direction]

    async def start(self):
        for port, listener in self._sockets.items():
            serving = asyncio.get_running_loop().create_server(
                lambda p=port: Link(self, p).caller, sock=listener
            )
            self._servers.append(await serving)

    def isolate(self, node):
        """Hold up all that passes between a node and the other nodes. Its clients still reach it."""
        self.isolated = node

    def heal(self, *, lose=False):
        """What was held up arrives late, or with `lose` never."""
        links = [link for link in self.links if link.isolated]
        self.isolated = None
        for link in links:
            if lose:
                link.cut()
            link.caller.flush()
            link.server.flush()

    def close(self):
        for server in self._servers:
            server.close()
        for link in list(self.links):
            link.cut()

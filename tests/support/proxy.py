"""A loopback proxy in front of a test's own servers, whose connections can be held up or cut."""

import asyncio
import re
import socket

from support.cluster import free_port

_NAME = re.compile(rb'"server_name":"(\w+)"')
_GREETING_BYTES = 4096


class _End(asyncio.Protocol):
    def __init__(self, link):
        self.link, self.transport, self.other = link, None, None
        self.held, self.waiting = False, []

    def connection_made(self, transport):
        self.transport = transport
        self.other.flush()

    def data_received(self, data):
        self.waiting.append(data)
        self.flush()

    def flush(self):
        target = self.other.transport
        if self.waiting and target and not (self.held or self.link.isolated or target.is_closing()):
            target.write(b"".join(self.waiting))
            self.waiting.clear()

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
        self._doors, self._servers = {}, []

    def via(self, port):
        if port not in self._doors:
            self._doors[port] = socket.create_server(("127.0.0.1", free_port()))
        return self._doors[port].getsockname()[1]

    async def start(self):
        for port, door in self._doors.items():
            serving = asyncio.get_running_loop().create_server(lambda p=port: Link(self, p).caller, sock=door)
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

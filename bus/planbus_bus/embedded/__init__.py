"""The nats-server that planbus runs for itself when it is given no other.

All of it blocks, so call it through `asyncio.to_thread`.
"""

from planbus_bus.embedded.binary import MIN_VERSION, find_server
from planbus_bus.embedded.lease import Lease, join

__all__ = ["MIN_VERSION", "Lease", "find_server", "join"]

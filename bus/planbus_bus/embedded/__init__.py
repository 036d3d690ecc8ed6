"""The nats-server that planbus runs for itself when it is given no other.

All of it blocks, so call it through `asyncio.to_thread`.
"""

from planbus_bus.embedded.binary import find_server as find_server  # SHIM
from planbus_bus.embedded.lease import join as join  # SHIM

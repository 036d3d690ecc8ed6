from planbus_bus.transport.consumer import Receiver as Receiver  # SHIM
from planbus_bus.transport.consumer_api import LEASE_SECONDS as LEASE_SECONDS  # SHIM

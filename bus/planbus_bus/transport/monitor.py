from planbus_bus.transport.api import JetStreamApi  # SHIM

monitor = JetStreamApi.monitor  # SHIM

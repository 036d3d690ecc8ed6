from planbus_bus.transport.jetstream import JetStream  # SHIM

last = JetStream.last_literal  # SHIM

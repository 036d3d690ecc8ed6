from planbus_bus.access.login import Key as Key  # SHIM

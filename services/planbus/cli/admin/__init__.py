"""Commands about the bus itself."""

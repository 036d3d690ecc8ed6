"""The connection to NATS, the JetStream API and pull consumers."""

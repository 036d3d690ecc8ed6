"""All that touches NATS. Programs import from `planbus`, not from here."""

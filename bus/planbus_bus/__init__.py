"""All the code that uses NATS. Programs import from `planbus`, not from here."""

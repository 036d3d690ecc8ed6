"""Free-standing agents: subscriptions, broadcasts, and requests by name."""

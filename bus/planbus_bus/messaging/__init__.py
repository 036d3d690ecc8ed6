"""Messages between live processes: presence, notifications, subscriptions and direct calls."""

"""Commands that host services."""

"""`planbus tokens`."""

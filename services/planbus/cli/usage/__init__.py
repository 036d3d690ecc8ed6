"""`planbus usage`."""

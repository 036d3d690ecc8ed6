"""`planbus triggers`: lists and steers run triggers."""

"""`planbus world`."""

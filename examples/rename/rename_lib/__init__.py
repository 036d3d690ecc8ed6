"""Finds and respells a name in Python source. Nothing here knows of planbus."""

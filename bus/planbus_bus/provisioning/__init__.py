"""Creates and upgrades the streams of a namespace."""

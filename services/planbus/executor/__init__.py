"""Executors take calls from the bus and run the tools, within a grant."""

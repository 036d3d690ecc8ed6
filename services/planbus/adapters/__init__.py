"""Runs an agent of another framework as a planner and tools. Only the modules named for one import it."""

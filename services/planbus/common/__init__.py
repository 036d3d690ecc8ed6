"""Helpers that know nothing of plans, runs or the bus."""

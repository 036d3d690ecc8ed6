"""Executors: each runs one call at a time per slot, within a grant."""

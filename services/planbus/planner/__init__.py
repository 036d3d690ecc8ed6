"""Planner pools: they turn a stored run into a State, and a State into an intent."""

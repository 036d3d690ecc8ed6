"""A run's state, and how each event changes it. Pure, and shared by all who read a run log."""

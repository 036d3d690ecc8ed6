"""`pause` and `resume`."""

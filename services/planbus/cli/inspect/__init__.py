"""`trace` and `explain`."""

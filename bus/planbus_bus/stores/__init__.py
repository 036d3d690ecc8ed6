"""One class for each kind of stored data."""

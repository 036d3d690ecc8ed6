"""Commands that start, follow and test runs."""

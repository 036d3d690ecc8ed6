"""Commands that serve roles until they are stopped."""

"""Commands that answer questions, and cancel or delete runs."""

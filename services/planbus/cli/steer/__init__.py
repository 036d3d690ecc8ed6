"""Commands that answer questions, and stop or delete runs."""

"""Credentials, what each role may do, and the server configuration that enforces it."""

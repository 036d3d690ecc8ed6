"""The web console: an HTTP API over the client, and a page that uses it."""

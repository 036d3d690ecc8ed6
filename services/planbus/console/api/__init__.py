"""The routes of the HTTP API, by topic. Nothing here depends on the web framework."""

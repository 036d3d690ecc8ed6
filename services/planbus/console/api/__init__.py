"""The routes of the HTTP API, by what they are about. Nothing here knows the web framework."""

"""MCP servers as tools. Only `link` and `transports` import the SDK, and only when a server starts."""

"""Serves an app to outside clients over MCP and A2A. Whatever they ask is a run, and nothing is kept here."""

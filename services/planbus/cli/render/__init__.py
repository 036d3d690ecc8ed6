"""Runs and questions as text for a terminal."""

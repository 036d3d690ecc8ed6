"""Reads runs from their logs."""

"""Converts Python values to JSON data and back, under their annotations."""

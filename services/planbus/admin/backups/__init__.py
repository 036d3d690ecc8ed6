"""Backs up a namespace's store to one file, and restores it."""

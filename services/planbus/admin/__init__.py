"""Accounts and backups."""

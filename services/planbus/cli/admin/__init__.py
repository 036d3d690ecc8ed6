"""Commands that administer a namespace: its processes, backups, accounts, policies and erasures."""

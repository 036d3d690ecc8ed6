"""Commands that administer a namespace: agents, backups, accounts and policies."""

"""The client: submit runs, follow them, and settle their questions."""

"""Commands that read runs and tools."""

"""Remote A2A agents as tools, and the parts of A2A's messages."""

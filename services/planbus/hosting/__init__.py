"""`App`, and the process that hosts its roles."""

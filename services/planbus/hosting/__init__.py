"""`App`, and what runs its roles in one process: executors, a planner and a router."""

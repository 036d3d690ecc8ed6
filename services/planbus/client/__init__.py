"""The client: submits and follows runs, answers their questions, and talks to other agents."""

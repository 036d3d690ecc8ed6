"""Policies, which the router applies, and grants, which an executor enforces."""

"""Runs, questions and tables as text for a terminal or a pipe."""

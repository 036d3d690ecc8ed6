"""A namespace's store in one file, and back."""

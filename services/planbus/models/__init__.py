"""Planning and filling with a language model."""

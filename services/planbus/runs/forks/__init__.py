"""What a fork takes over from its source."""
